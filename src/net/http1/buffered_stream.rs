//! A stream with its read buffer. It is shared, since one task may read a body while another
//! writes.

use std::io::IoSlice;
use std::mem::{self, MaybeUninit};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use super::Error;
use crate::net::stream::{BATCH, Controls, Stream, rewind};

/// Most headers and events fit in this stack buffer, and are copied to an allocation of their size.
const FIRST_READ: usize = 4096;

pub type Shared = Arc<Mutex<Wire>>;

#[derive(Default)]
pub struct Wire {
    /// `None` once the stream is closed or taken.
    stream: Option<Stream>,
    pub unread: Bytes,
    pub controls: Option<Arc<Controls>>,
    /// How many bytes of `unread` have been parsed without finding a complete item.
    tried: usize,
    /// A socket reports a reset only once, to a read or a write, and then looks cleanly closed.
    has_failed: bool,
    pub inbound: Inbound,
    /// An outgoing message is partly written.
    pub sending: bool,
    /// The unwritten part of the `100 Continue` that the peer awaits before it sends its body.
    pub invitation: Option<&'static [u8]>,
    /// The task that waits for the body to end, and the task that waits for more of its bytes.
    pub owner: Option<Waker>,
    pub reader: Option<Waker>,
}

/// The state of the latest incoming message's body.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Inbound {
    #[default]
    Read,
    Reading,
    /// The body was dropped unfinished. Holds the remaining length, if that is known.
    Abandoned(Option<u64>),
}

impl Wire {
    pub fn share(stream: Stream) -> Shared {
        Arc::new(Mutex::new(Self {
            stream: Some(stream),
            ..Self::default()
        }))
    }

    /// Reads until `parse` finds a complete item within `limit` bytes, and consumes the length that
    /// `parse` returns. `parse` is retried only after another line has ended.
    pub fn poll_parse<T>(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
        parse: impl Fn(&Bytes) -> Result<Option<(usize, T)>, Error>,
    ) -> Poll<Result<T, Error>> {
        loop {
            let new = self.unread.get(self.tried..).unwrap_or_default();
            if !new.is_empty()
                && (self.tried == 0 || new.contains(&b'\n'))
                && let Some((length, parsed)) = parse(&self.unread)?
            {
                self.tried = 0;
                self.take(length as u64);
                return Poll::Ready((length <= limit).then_some(parsed).ok_or(Error::TooLarge));
            }
            self.tried = self.unread.len();
            if self.tried >= limit {
                return Poll::Ready(Err(Error::TooLarge));
            }
            ready!(self.poll_more(cx))?;
        }
    }

    /// Consumes up to `most` buffered bytes.
    pub fn take(&mut self, most: u64) -> Bytes {
        match usize::try_from(most) {
            Ok(most) if most < self.unread.len() => self.unread.split_to(most),
            _ => mem::take(&mut self.unread),
        }
    }

    pub fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let more = ready!(self.poll_fill(cx))?;
        Poll::Ready(more.then_some(()).ok_or(Error::Closed))
    }

    /// Reads into `unread`. Returns false at a clean end of the stream.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Error>> {
        let mut stream = Pin::new(self.stream.as_mut().ok_or(Error::Closed)?);
        let mut first = [MaybeUninit::uninit(); FIRST_READ];
        let mut first = ReadBuf::uninit(&mut first);
        ready!(stream.as_mut().poll_read(cx, &mut first))
            .inspect_err(|_| self.has_failed = true)?;
        let (is_full, first) = (first.remaining() == 0, first.filled());
        if first.is_empty() {
            return Poll::Ready((!self.has_failed).then_some(false).ok_or(Error::Closed));
        }
        if self.unread.is_empty() && !is_full {
            self.unread = Bytes::copy_from_slice(first);
            return Poll::Ready(Ok(true));
        }
        let mut bytes = BytesMut::from(mem::take(&mut self.unread));
        let batch = self.controls.as_deref().map_or(BATCH, Controls::batch);
        bytes.reserve(if is_full { batch } else { first.len() });
        bytes.extend_from_slice(first);
        // TLS gives one record per read.
        while is_full && bytes.len() < batch {
            match poll_read_buf(stream.as_mut(), cx, &mut bytes) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(Ok(0)) | Poll::Pending => break,
                Poll::Ready(Err(_)) => {
                    self.has_failed = true;
                    break;
                }
            }
        }
        self.unread = bytes.freeze();
        Poll::Ready(Ok(true))
    }

    /// Writes and flushes all of `bytes`.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &mut impl Buf,
    ) -> Poll<Result<(), Error>> {
        let mut stream = Pin::new(self.stream.as_mut().ok_or(Error::Closed)?);
        while bytes.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 3];
            let count = bytes.chunks_vectored(&mut slices);
            let slices = slices.get(..count).unwrap_or_default();
            let written = ready!(stream.as_mut().poll_write_vectored(cx, slices));
            match written.inspect_err(|_| self.has_failed = true)? {
                0 => return Poll::Ready(Err(Error::Closed)),
                written => bytes.advance(written),
            }
        }
        stream.poll_flush(cx).map_err(Into::into)
    }

    pub fn poll_invite(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut invitation = self.invitation.unwrap_or_default();
        let written = self.poll_write(cx, &mut invitation);
        self.invitation = written.is_pending().then_some(invitation);
        written
    }

    /// Takes the stream, with the unread bytes put back in front. A body that is still being read
    /// fails.
    pub fn hand_over(&mut self) -> Option<Stream> {
        self.reader.take().into_iter().for_each(Waker::wake);
        let unread = mem::take(&mut self.unread);
        self.stream.take().map(|stream| rewind(&unread, stream))
    }
}
