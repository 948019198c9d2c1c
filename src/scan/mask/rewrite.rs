//! Bodies that are changed as they stream: decoded, then passed through a [`Rewrite`].

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::header::ETAG;
use http::{HeaderValue, Response};
use http_body::{Body, Frame, SizeHint};

use super::ScanError;
use super::headers::{self, ObjectPart};
use crate::common::BoxError;
use crate::common::body::PollFrame;
use crate::scan::inflate::{DecoderMemory, Inflater, OUTPUT, TRUNCATED};

/// How many inflate steps may produce nothing before yielding to other tasks.
const STEPS_PER_POLL: usize = 64;

pub trait Rewrite {
    const KEEPS_LENGTH: bool;

    /// Takes the next bytes, and returns what may be sent now.
    fn push(&mut self, bytes: Bytes) -> Bytes;

    /// Returns the bytes that were still held back when the body ended.
    fn end(&mut self) -> Bytes {
        Bytes::new()
    }
}

pub struct RewrittenBody<B, R> {
    body: B,
    rewrite: R,
    ended: bool,
    trailers: Option<Frame<Bytes>>,
}

impl<B, R> RewrittenBody<B, R> {
    pub fn new(body: B, rewrite: R) -> Self {
        Self {
            body,
            rewrite,
            ended: false,
            trailers: None,
        }
    }
}

impl<B, R> Body for RewrittenBody<B, R>
where
    B: Body<Data = Bytes, Error = BoxError> + Unpin,
    R: Rewrite + Unpin,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let this = self.get_mut();
        while !this.ended {
            let frame = ready!(Pin::new(&mut this.body).poll_frame(cx)).transpose()?;
            let out = match frame.map(Frame::into_data) {
                Some(Ok(data)) => this.rewrite.push(data),
                end => {
                    (this.trailers, this.ended) = (end.and_then(Result::err), true);
                    this.rewrite.end()
                }
            };
            if !out.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(out))));
            }
        }
        Poll::Ready(this.trailers.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.trailers.is_none() && (self.ended || (R::KEEPS_LENGTH && self.body.is_end_stream()))
    }

    fn size_hint(&self) -> SizeHint {
        match R::KEEPS_LENGTH {
            true => self.body.size_hint(),
            false => SizeHint::new(),
        }
    }
}

pub struct DecodedBody<B> {
    body: B,
    /// `None` for a body that is not compressed.
    inflater: Option<Inflater>,
    unread: Bytes,
    /// Whether the inflater may have output left for the input that it has had.
    is_busy: bool,
    is_empty: bool,
}

/// Removes a response's content coding, and the checksums that a rewrite would break.
pub fn decode<B: Body>(
    response: Response<B>,
    memory: DecoderMemory,
) -> Result<Response<DecodedBody<B>>, ScanError> {
    let (mut head, body) = response.into_parts();
    let coding = match body.is_end_stream() {
        true => None,
        false => headers::coding(&head)?,
    };
    if coding.is_some() && headers::object_part(&head) != ObjectPart::Whole {
        let why = "it is a range of compressed data, so ask for the whole";
        return Err(ScanError::Unreadable(why));
    }
    headers::remove_checksums(&mut head.headers);
    if coding.is_some() {
        // A weak validator still serves conditional requests (RFC 9110 §8.8.1).
        let tag = head.headers.get(ETAG).map(|tag| tag.as_bytes());
        let tag = tag.map(|tag| [b"W/", tag.strip_prefix(b"W/").unwrap_or(tag)].concat());
        headers::remove_encoding_headers(&mut head.headers);
        if let Some(tag) = tag.and_then(|tag| HeaderValue::from_bytes(&tag).ok()) {
            head.headers.insert(ETAG, tag);
        }
    }
    let body = DecodedBody {
        body,
        inflater: coding.map(|coding| Inflater::new(coding, memory)),
        unread: Bytes::new(),
        is_busy: false,
        is_empty: true,
    };
    Ok(Response::from_parts(head, body))
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for DecodedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let this = self.get_mut();
        let Some(inflater) = &mut this.inflater else {
            return Pin::new(&mut this.body).poll_frame(cx).map_err(Into::into);
        };
        for _ in 0..STEPS_PER_POLL {
            if this.is_busy {
                let mut output = [0; OUTPUT];
                let (read, written) = inflater.step(&this.unread, &mut output)?;
                this.unread.advance(read);
                this.is_busy = written > 0 || !this.unread.is_empty();
                if let Some(output @ [_, ..]) = output.get(..written) {
                    return Poll::Ready(Some(Ok(Frame::data(Bytes::copy_from_slice(output)))));
                }
                continue;
            }
            let frame = ready!(Pin::new(&mut this.body).poll_frame(cx));
            match frame.transpose().map_err(Into::into)?.map(Frame::into_data) {
                Some(Ok(data)) => {
                    this.is_empty &= data.is_empty();
                    (this.unread, this.is_busy) = (data, true);
                }
                // After decoding, the client cannot detect truncation by itself.
                _ if !inflater.is_finished() && !this.is_empty => {
                    return Poll::Ready(Some(Err(TRUNCATED.into())));
                }
                end => return Poll::Ready(end.and_then(Result::err).map(Ok)),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.inflater.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match self.inflater {
            None => self.body.size_hint(),
            Some(_) => SizeHint::new(),
        }
    }
}
