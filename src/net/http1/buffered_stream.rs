//! A stream with its read buffer. It is shared, since one task may read a body while another
//! writes.

use std::io::{self, ErrorKind, IoSlice};
use std::mem::{self, MaybeUninit};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use super::Http1Error;
use super::parse::ParseResult;
use crate::net::stream::{BATCH, BoxedStream, StreamControls, rewind};

/// Most headers and events fit in this stack buffer, and are copied to an allocation of their size.
const FIRST_READ: usize = 4096;

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

pub type SharedStream = Arc<Mutex<BufferedStream>>;

#[derive(Default)]
pub struct BufferedStream {
    /// `None` once the stream is closed or taken.
    stream: Option<BoxedStream>,
    pub unread: Bytes,
    pub controls: Option<Arc<StreamControls>>,
    /// How many bytes of `unread` have been parsed without finding a complete item.
    scanned: usize,
    /// A socket reports a reset only once, to a read or a write, and then looks cleanly closed.
    has_failed: bool,
    /// The peer is an origin, so its messages are read leniently.
    pub is_origin: bool,
    /// A message was malformed, so the peer may disagree on where the next one starts.
    pub is_doubtful: bool,
    pub inbound: InboundBodyState,
    /// An outgoing message is partly written.
    pub is_sending: bool,
    /// The unwritten part of the `100 Continue` that the peer awaits before it sends its body.
    pub pending_100_continue: Option<&'static [u8]>,
    /// Interim responses that have yet to be written.
    pub pending_interim: Bytes,
    /// The task that waits for the body to end, and the task that waits for more of its bytes.
    pub connection_waker: Option<Waker>,
    pub body_waker: Option<Waker>,
}

/// The state of the latest incoming message's body.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum InboundBodyState {
    #[default]
    Complete,
    Reading,
    /// The body was dropped unfinished. Holds the remaining length, if that is known.
    Abandoned(Option<u64>),
}

impl BufferedStream {
    pub fn new_shared(stream: BoxedStream) -> SharedStream {
        Arc::new(Mutex::new(Self {
            stream: Some(stream),
            ..Self::default()
        }))
    }

    /// Reads until `parse` finds a complete item within `limit` bytes, and consumes the length that
    /// `parse` returns. `parse` is retried only after another line has ended, and for a long head
    /// only after an empty line, so that the time stays linear.
    pub fn poll_parse<T>(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
        mut parse: impl FnMut(&Bytes) -> ParseResult<T>,
    ) -> Poll<Result<T, Http1Error>> {
        loop {
            if self.may_be_complete()
                && let Some((length, parsed)) = parse(&self.unread)?
            {
                self.scanned = 0;
                self.take(length as u64);
                return Poll::Ready(
                    (length <= limit)
                        .then_some(parsed)
                        .ok_or(Http1Error::TooLarge),
                );
            }
            self.scanned = self.unread.len();
            if self.scanned >= limit {
                return Poll::Ready(Err(Http1Error::TooLarge));
            }
            ready!(self.poll_fill_or_fail(cx))?;
        }
    }

    /// As `poll_parse`, but from an origin `lenient` reads what `strict` refuses.
    pub fn poll_parse_or<T>(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
        strict: impl Fn(&Bytes) -> ParseResult<T>,
        lenient: impl Fn(&Bytes) -> ParseResult<T>,
    ) -> Poll<Result<T, Http1Error>> {
        let (is_origin, mut is_doubtful) = (self.is_origin, false);
        let parsed = self.poll_parse(cx, limit, |bytes| match strict(bytes) {
            Err(_) if is_origin => {
                is_doubtful = true;
                lenient(bytes)
            }
            parsed => parsed,
        });
        self.is_doubtful |= is_doubtful;
        parsed
    }

    fn may_be_complete(&self) -> bool {
        let mut ends = (self.scanned..).zip(self.unread.iter().skip(self.scanned));
        let is_after_empty_line = |end: usize| {
            let mut before = self.unread.iter().take(end).rev();
            before.find(|&&byte| byte != b'\r') == Some(&b'\n')
        };
        ends.any(|(at, &byte)| {
            self.scanned == 0 || byte == b'\n' && (at < FIRST_READ || is_after_empty_line(at))
        })
    }

    /// Consumes up to `max` buffered bytes.
    pub fn take(&mut self, max: u64) -> Bytes {
        match usize::try_from(max) {
            Ok(max) if max < self.unread.len() => self.unread.split_to(max),
            _ => mem::take(&mut self.unread),
        }
    }

    pub fn poll_fill_or_fail(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Http1Error>> {
        let more = ready!(self.poll_fill(cx))?;
        Poll::Ready(more.then_some(()).ok_or(Http1Error::Closed))
    }

    /// Reads into `unread`. Returns false at a clean end of the stream.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Http1Error>> {
        let mut stream = Pin::new(self.stream.as_mut().ok_or(Http1Error::Closed)?);
        let mut first = [MaybeUninit::uninit(); FIRST_READ];
        let mut first = ReadBuf::uninit(&mut first);
        // Many origins close without TLS's close_notify, and browsers accept that as an end.
        let is_end = |error: &io::Error| self.is_origin && error.kind() == ErrorKind::UnexpectedEof;
        if let Err(error) = ready!(stream.as_mut().poll_read(cx, &mut first))
            && !is_end(&error)
        {
            self.has_failed = true;
            return Poll::Ready(Err(error.into()));
        }
        let (is_full, first) = (first.remaining() == 0, first.filled());
        if first.is_empty() {
            return Poll::Ready(
                (!self.has_failed)
                    .then_some(false)
                    .ok_or(Http1Error::Closed),
            );
        }
        if self.unread.is_empty() && !is_full {
            self.unread = Bytes::copy_from_slice(first);
            return Poll::Ready(Ok(true));
        }
        let mut bytes = BytesMut::from(mem::take(&mut self.unread));
        let controls = self.controls.as_deref();
        let batch = controls.map_or(BATCH, StreamControls::batch);
        bytes.reserve(if is_full { batch } else { first.len() });
        bytes.extend_from_slice(first);
        // TLS gives one record per read.
        while is_full && bytes.len() < batch {
            match poll_read_buf(stream.as_mut(), cx, &mut bytes) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(Ok(0)) | Poll::Pending => break,
                Poll::Ready(Err(error)) => {
                    self.has_failed |= !is_end(&error);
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
    ) -> Poll<Result<(), Http1Error>> {
        let mut stream = Pin::new(self.stream.as_mut().ok_or(Http1Error::Closed)?);
        while bytes.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 3];
            let count = bytes.chunks_vectored(&mut slices);
            let slices = slices.get(..count).unwrap_or_default();
            let written = ready!(stream.as_mut().poll_write_vectored(cx, slices));
            match written.inspect_err(|_| self.has_failed = true)? {
                0 => return Poll::Ready(Err(Http1Error::Closed)),
                written => bytes.advance(written),
            }
        }
        stream.poll_flush(cx).map_err(Into::into)
    }

    /// Waits while a `100 Continue` is partly written.
    pub fn poll_write_interim(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Http1Error>> {
        if self.pending_interim.is_empty()
            || (self.pending_100_continue).is_some_and(|rest| rest != CONTINUE)
        {
            return Poll::Ready(Ok(()));
        }
        let mut pending = mem::take(&mut self.pending_interim);
        let written = self.poll_write(cx, &mut pending);
        if written.is_pending() {
            self.pending_interim = pending;
        }
        written
    }

    pub fn poll_write_100_continue(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Http1Error>> {
        ready!(self.poll_write_interim(cx))?;
        let mut pending_100_continue = self.pending_100_continue.unwrap_or_default();
        let written = self.poll_write(cx, &mut pending_100_continue);
        self.pending_100_continue = written.is_pending().then_some(pending_100_continue);
        written
    }

    /// Takes the stream, with the unread bytes put back in front. A body that is still being read
    /// fails.
    pub fn take_stream(&mut self) -> Option<BoxedStream> {
        self.body_waker.take().into_iter().for_each(Waker::wake);
        let unread = mem::take(&mut self.unread);
        self.stream.take().map(|stream| rewind(&unread, stream))
    }
}
