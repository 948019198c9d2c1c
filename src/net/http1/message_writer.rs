//! Writes one message, headers and then body, in as few writes as possible.

use std::io::{Cursor, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::{Extensions, HeaderMap, HeaderName};
use http_body::Body;

use super::Http1Error;
use super::buffered_stream::SharedStream;
use super::framing::BodyFraming;
use super::header_writer::HeaderWriter;
use crate::common::BoxError;

/// Frames up to this size are copied into one buffer; larger ones are written without a copy.
const SMALL: usize = 8 * 1024;

/// A future that writes the whole message. On failure the message is left unfinished.
pub struct MessageWriter<B> {
    io: SharedStream,
    /// Dropped before the last write, so that its pooled connection and other guards are released
    /// before the peer can send its next request.
    body: Option<B>,
    /// `Length` holds the bytes that remain.
    framing: BodyFraming,
    trailers: Vec<HeaderName>,
    /// These three are written in this order.
    small: Cursor<Vec<u8>>,
    large: Bytes,
    after_large: &'static [u8],
    /// A write is in progress, and must finish before the body is polled again.
    is_writing: bool,
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> MessageWriter<B> {
    /// `trailers` names those that may be sent.
    pub fn new(
        io: SharedStream,
        head: Vec<u8>,
        body: B,
        framing: BodyFraming,
        trailers: Option<Vec<HeaderName>>,
    ) -> Self {
        Self {
            io,
            body: (framing != BodyFraming::Length(0)).then_some(body),
            framing,
            trailers: trailers.unwrap_or_default(),
            small: Cursor::new(head),
            large: Bytes::new(),
            after_large: b"",
            is_writing: false,
        }
    }

    /// Buffers the frames that are ready, up to one write's worth. Pending if the body is.
    fn poll_buffer(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Http1Error>> {
        while self.large.is_empty() && self.small.get_ref().len() < 2 * SMALL {
            let Some(body) = &mut self.body else { break };
            let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose();
            let is_last = body.is_end_stream();
            match frame
                .map_err(Http1Error::Body)?
                .map(|frame| frame.into_data())
            {
                Some(Ok(data)) => self.add(data, is_last)?,
                Some(Err(frame)) => self.end(frame.into_trailers().ok())?,
                None => self.end(None)?,
            }
        }
        Poll::Ready(Ok(()))
    }

    fn add(&mut self, data: Bytes, is_last: bool) -> Result<(), Http1Error> {
        if data.is_empty() {
            return Ok(());
        }
        let small = self.small.get_mut();
        let after: &[u8] = match &mut self.framing {
            BodyFraming::Length(left) => {
                *left = (left.checked_sub(data.len() as u64))
                    .ok_or_else(|| Http1Error::Body("it is longer than it said".into()))?;
                b""
            }
            BodyFraming::Chunked => {
                write!(small, "{:X}\r\n", data.len())?;
                if is_last { b"\r\n0\r\n\r\n" } else { b"\r\n" }
            }
            BodyFraming::UntilClose => b"",
        };
        if data.len() <= SMALL {
            small.extend_from_slice(&data);
            small.extend_from_slice(after);
        } else {
            (self.large, self.after_large) = (data, after);
        }
        if self.framing == BodyFraming::Length(0) || is_last && self.framing == BodyFraming::Chunked
        {
            self.body = None;
        }
        Ok(())
    }

    fn end(&mut self, trailers: Option<HeaderMap>) -> Result<(), Http1Error> {
        self.body = None;
        match self.framing {
            BodyFraming::Length(_) => Err(Http1Error::Body("it is shorter than it said".into())),
            BodyFraming::UntilClose => Ok(()),
            BodyFraming::Chunked => {
                let (small, plain) = (self.small.get_mut(), Extensions::new());
                small.extend_from_slice(b"0\r\n");
                let mut fields = HeaderWriter::new(small, &plain);
                for (name, value) in trailers.iter().flatten() {
                    if self.trailers.contains(name) {
                        fields.add(name, value.as_bytes());
                    }
                }
                fields.end();
                Ok(())
            }
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Http1Error>> {
        let mut all = Buf::chain(&mut self.small, &mut self.large).chain(&mut self.after_large);
        if self.is_writing || all.has_remaining() {
            self.is_writing = true;
            ready!(self.io.lock().poll_write(cx, &mut all))?;
            // Free the buffers, so that a quiet stream holds none.
            (self.small, self.large, self.is_writing) = (Cursor::default(), Bytes::new(), false);
        }
        Poll::Ready(Ok(()))
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Future for MessageWriter<B> {
    type Output = Result<(), Http1Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            if self.is_writing {
                ready!(self.poll_flush(cx))?;
            }
            let gathered = self.poll_buffer(cx);
            // Bytes that preceded a body error are still written, if that needs no waiting.
            let flushed = self.poll_flush(cx);
            let gathered = gathered?;
            ready!(flushed)?;
            if self.body.is_none() {
                self.io.lock().is_sending = false;
                return Poll::Ready(Ok(()));
            }
            ready!(gathered);
        }
    }
}
