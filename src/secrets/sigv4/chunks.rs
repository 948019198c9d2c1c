//! Re-signs an `aws-chunked` body. A signature comes before the data that it covers, so one chunk
//! is buffered at a time. Signatures are overwritten in place, so no length changes.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Frame, SizeHint};

use super::signer::ChunkSigner;
use crate::common::body::PollFrame;
use crate::common::{Body, BoxError, Refusal};

/// SDKs send 64 to 128 KiB.
const MAX_CHUNK: usize = 1024 * 1024;
const MAX_LINE: usize = 128;
const MAX_TRAILER: usize = 8 * 1024;
const SIGNATURE: usize = 64;

pub struct ResignedChunks {
    source: Body,
    signer: ChunkSigner,
    has_trailer: bool,
    stage: ChunkStage,
    unsigned: BytesMut,
    first: Option<Bytes>,
    /// The number of bytes still to be sent, if the client declared a length.
    remaining: Option<u64>,
}

#[derive(PartialEq)]
enum ChunkStage {
    Chunks,
    /// The bytes after the final, empty chunk.
    Tail,
    Done,
}

impl ResignedChunks {
    /// Waits for the first chunk, so that bad framing is refused before the origin is contacted.
    pub async fn begin(
        source: Body,
        signer: ChunkSigner,
        has_trailer: bool,
    ) -> Result<Self, Refusal> {
        let mut chunks = Self {
            remaining: http_body::Body::size_hint(&source).exact(),
            source,
            signer,
            has_trailer,
            stage: ChunkStage::Chunks,
            unsigned: BytesMut::new(),
            first: None,
        };
        chunks.first = poll_fn(|cx| chunks.poll_signed(cx)).await?;
        Ok(chunks)
    }

    fn poll_signed(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Refusal>> {
        loop {
            match self.stage {
                ChunkStage::Chunks => {
                    if let Some(chunk) = self.sign_chunk()? {
                        return Poll::Ready(Ok(Some(chunk)));
                    }
                }
                ChunkStage::Tail if self.unsigned.len() > MAX_TRAILER => {
                    let why = "its aws-chunked trailer is larger than 8 KiB";
                    return Poll::Ready(Err(Refusal::BodyTooLarge(why.into())));
                }
                ChunkStage::Tail => {}
                ChunkStage::Done => return Poll::Ready(Ok(None)),
            }
            match ready!(http_body::Body::poll_frame(Pin::new(&mut self.source), cx)) {
                Some(Ok(frame)) => {
                    if let Some(data) = frame.data_ref() {
                        self.unsigned.extend_from_slice(data);
                    }
                }
                None if self.stage == ChunkStage::Tail => {
                    return Poll::Ready(self.sign_tail().map(Some));
                }
                None | Some(Err(_)) => return Poll::Ready(Err(unreadable("breaks off"))),
            }
        }
    }

    /// Signs the next chunk once it is complete: `SIZE;chunk-signature=HEX`, CRLF, data, CRLF.
    fn sign_chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        let malformed = || unreadable("has a malformed chunk");
        let start = self.unsigned.get(..MAX_LINE).unwrap_or(&self.unsigned);
        let Some(line) = memchr::memchr(b'\n', start).map(|end| end + 1) else {
            let may_continue = start.len() < MAX_LINE;
            return may_continue.then_some(None).ok_or_else(malformed);
        };
        let size = (start.get(..line).and_then(chunk_size)).ok_or_else(malformed)?;
        if size > MAX_CHUNK {
            let why = "a signed chunk of its body is larger than 1 MiB";
            return Err(Refusal::BodyTooLarge(why.into()));
        }
        // The empty chunk's line is followed directly by the tail.
        let length = if size == 0 { line } else { line + size + 2 };
        if self.unsigned.len() < length {
            return Ok(None);
        }
        let mut chunk = self.unsigned.split_to(length);
        if !chunk.ends_with(b"\r\n") {
            return Err(malformed());
        }
        let (line, rest) = chunk.split_at_mut(line);
        let data = rest.strip_suffix(b"\r\n").unwrap_or_default();
        overwrite_signature(line, self.signer.chunk(data));
        if size == 0 {
            self.stage = ChunkStage::Tail;
        }
        Ok(Some(chunk.freeze()))
    }

    /// Clients differ in the trailer's line ends and blank lines. Neither is signed.
    fn sign_tail(&mut self) -> Result<Bytes, Refusal> {
        let malformed = || unreadable("does not end as X-Amz-Content-Sha256 says");
        self.stage = ChunkStage::Done;
        let mut tail = self.unsigned.split();
        let mut lines: Vec<_> = (tail.split_mut(|&byte| byte == b'\n'))
            .filter(|line| !line.trim_ascii().is_empty())
            .collect();
        match lines.pop() {
            None if !self.has_trailer => {}
            Some(last) if self.has_trailer && is_trailer_signature(last) => {
                let fields = lines.iter().flat_map(|line| [line.trim_ascii(), b"\n"]);
                let fields: Vec<_> = fields.flatten().copied().collect();
                overwrite_signature(last, &self.signer.trailer(&fields));
            }
            _ => return Err(malformed()),
        }
        Ok(tail.freeze())
    }
}

impl http_body::Body for ResignedChunks {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let chunks = self.get_mut();
        let signed = match chunks.first.take() {
            Some(first) => Some(first),
            None => ready!(chunks.poll_signed(cx))?,
        };
        if let (Some(left), Some(signed)) = (&mut chunks.remaining, &signed) {
            *left = left.saturating_sub(signed.len() as u64);
        }
        Poll::Ready(signed.map(|signed| Ok(Frame::data(signed))))
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}

fn chunk_size(line: &[u8]) -> Option<usize> {
    let line = str::from_utf8(line).ok()?.strip_suffix("\r\n")?;
    let (size, signature) = line.split_once(";chunk-signature=")?;
    let is_hex = size.bytes().all(|byte| byte.is_ascii_hexdigit());
    (usize::from_str_radix(size, 16).ok()).filter(|_| is_hex && is_signature(signature.as_bytes()))
}

fn is_trailer_signature(line: &[u8]) -> bool {
    (line.trim_ascii().strip_prefix(b"x-amz-trailer-signature:")).is_some_and(is_signature)
}

fn is_signature(text: &[u8]) -> bool {
    text.len() == SIGNATURE && text.iter().all(u8::is_ascii_hexdigit)
}

/// The signature is the last thing on its line.
fn overwrite_signature(line: &mut [u8], signature: &str) {
    let old = (line.iter_mut().rev()).skip_while(|byte| byte.is_ascii_whitespace());
    for (old, new) in old.zip(signature.bytes().rev()) {
        *old = new;
    }
}

fn unreadable(what: &str) -> Refusal {
    Refusal::UnreadableBody(format!("its aws-chunked body {what}").into())
}
