//! Decompresses the messages of a gRPC or Connect response, so that they can be masked. A client
//! accepts an uncompressed message in any stream.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame};

use super::ScanError;
use crate::common::body::PollFrame;
use crate::common::{BODY_LIMIT, BoxError};
use crate::scan::inflate::{
    COMPRESSED, ContentCoding, DecoderMemory, MessageInflater, OUTPUT, TRUNCATED,
};

/// How many inflate steps run before yielding to other tasks.
const STEPS_PER_POLL: usize = 64;

pub struct DecodedMessages<B> {
    body: B,
    inflater: MessageInflater,
    unread: Bytes,
    /// Whether the inflater may have output left for the input that it has had.
    is_busy: bool,
    /// A message is buffered, since its length is sent before it.
    message: Vec<u8>,
    memory: DecoderMemory,
    /// How much of a finished message has been sent.
    sent: Option<usize>,
}

impl<B> DecodedMessages<B> {
    pub fn new(body: B, coding: ContentCoding, memory: DecoderMemory) -> Self {
        Self {
            body,
            inflater: MessageInflater::new(coding, memory.another()),
            unread: Bytes::new(),
            is_busy: false,
            message: Vec::new(),
            memory,
            sent: None,
        }
    }

    /// Returns the prefix of the message, once it is finished.
    fn step(&mut self) -> Result<Option<Bytes>, ScanError> {
        let mut output = [0; OUTPUT];
        let step = self.inflater.step(&self.unread, &mut output)?;
        self.unread.advance(step.read);
        self.is_busy = step.written > 0 || !self.unread.is_empty();
        if self.message.len() + step.written > BODY_LIMIT {
            return Err(ScanError::Unreadable(
                "a message of its compressed gRPC stream is larger than 32 MiB",
            ));
        }
        (self.message).extend_from_slice(output.split_at(step.written).0);
        self.memory.cover(self.message.capacity())?;
        Ok(step.ended.map(|flags| {
            self.sent = Some(0);
            let [a, b, c, d] = (self.message.len() as u32).to_be_bytes();
            Bytes::copy_from_slice(&[flags & !COMPRESSED, a, b, c, d])
        }))
    }

    /// Copies, so that the message stays charged until the client has taken the last of it.
    fn next_piece(&mut self) -> Option<Bytes> {
        let sent = self.sent.take()?;
        let Some(piece) = self.message.split_at(sent).1.chunks(OUTPUT).next() else {
            (self.message, self.memory) = (Vec::new(), self.memory.another());
            return None;
        };
        self.sent = Some(sent + piece.len());
        Some(Bytes::copy_from_slice(piece))
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Body for DecodedMessages<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let this = self.get_mut();
        if let Some(piece) = this.next_piece() {
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        for _ in 0..STEPS_PER_POLL {
            if this.is_busy {
                match this.step()? {
                    Some(prefix) => return Poll::Ready(Some(Ok(Frame::data(prefix)))),
                    None => continue,
                }
            }
            let frame = ready!(Pin::new(&mut this.body).poll_frame(cx)).transpose()?;
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => (this.unread, this.is_busy) = (data, true),
                None if !this.inflater.is_between_messages() => {
                    return Poll::Ready(Some(Err(TRUNCATED.into())));
                }
                // Trailers say why a call failed, even in the middle of a message.
                end => return Poll::Ready(end.and_then(Result::err).map(Ok)),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        let is_idle = !self.is_busy && self.sent.is_none() && self.inflater.is_between_messages();
        is_idle && self.body.is_end_stream()
    }
}
