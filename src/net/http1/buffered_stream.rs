//! A connection's bytes. A body may be read by one task while another writes, so they are shared.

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

/// Most heads and events fit in this, and are kept in an allocation of just their size.
const FIRST_READ: usize = 4096;

pub type Shared = Arc<Mutex<Wire>>;

#[derive(Default)]
pub struct Wire {
    /// `None` once it is closed or handed over.
    stream: Option<Stream>,
    pub unread: Bytes,
    pub controls: Option<Arc<Controls>>,
    /// How much of `unread` is known to hold nothing complete.
    tried: usize,
    /// A socket reports a reset only once, to a read or a write, and then looks cleanly closed.
    has_failed: bool,
    pub inbound: Inbound,
    /// A message has been begun and not wholly written.
    pub sending: bool,
    /// What is still to be written before the peer will send its body.
    pub invitation: Option<&'static [u8]>,
    /// Whoever waits for the body to be read, and whoever waits to read it.
    pub owner: Option<Waker>,
    pub reader: Option<Waker>,
}

/// How things stand with the body of the message that came last.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Inbound {
    #[default]
    Read,
    Reading,
    /// Nobody wants the rest, which has this length if that is known.
    Abandoned(Option<u64>),
}

impl Wire {
    pub fn share(stream: Stream) -> Shared {
        Arc::new(Mutex::new(Self {
            stream: Some(stream),
            ..Self::default()
        }))
    }

    /// Reads until `parse` finds something whole in at most `limit` bytes, and takes that. `parse`
    /// gives the length that it used, and is asked again only once another line has ended.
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

    /// Up to `most` of the bytes that are here.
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

    /// Adds what has arrived to `unread`. False at an orderly end of the stream.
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

    /// Ready when all of `bytes` is with the operating system.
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

    /// Writes the invitation.
    pub fn poll_invite(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut invitation = self.invitation.unwrap_or_default();
        let written = self.poll_write(cx, &mut invitation);
        self.invitation = written.is_pending().then_some(invitation);
        written
    }

    /// Takes the stream away, with what was read too early. A body that is being read then fails.
    pub fn hand_over(&mut self) -> Option<Stream> {
        self.reader.take().into_iter().for_each(Waker::wake);
        let unread = mem::take(&mut self.unread);
        self.stream.take().map(|stream| rewind(&unread, stream))
    }
}
