//! Forwards a stream unchanged, releasing each byte once its decoded content is known to be clean.

use std::collections::VecDeque;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::pack::PackDecoder;
use super::search::LeakScanner;
use super::websocket::ClientFrameDecoder;
use super::{LeakCheck, LeakFinding, Mode};
use crate::common::headers::list_items;
use crate::scan::framing::MessageFraming;
use crate::scan::inflate::{ContentCoding, Inflater};
use crate::scan::queue::HoldbackQueue;

/// The most plain input in one step.
const PLAIN_STEP: usize = 256 * 1024;
/// The most compressed input in one step. It can inflate a thousandfold.
const COMPRESSED_STEP: usize = 4 * 1024;
/// The most bytes that may be held back while a possible match is unfinished.
const MAX_HELD_BACK: u64 = 256 * 1024;

pub struct LeakCheckedStream {
    pub(super) check: LeakCheck,
    decoder: ContentDecoder,
    content: LeakScanner,
    /// Searches the raw bytes of compressed input, for text outside the compressed parts.
    raw: LeakScanner,
    queue: HoldbackQueue,
    read: u64,
    checkpoints: VecDeque<DecodeCheckpoint>,
}

enum ContentDecoder {
    Plain(MessageFraming),
    Coded(Inflater),
    Pack(PackDecoder),
    WebSocket(ClientFrameDecoder),
    Unknown,
}

/// The input up to `read` decodes to exactly the content up to `content`.
struct DecodeCheckpoint {
    read: u64,
    content: u64,
}

impl LeakCheckedStream {
    /// For the frames that a client sends after an upgrade.
    pub fn websocket(check: LeakCheck) -> Self {
        Self::new(check, ContentDecoder::WebSocket(Default::default()))
    }

    pub(super) fn body(check: LeakCheck, headers: &HeaderMap) -> Self {
        let lower = |bytes: &[u8]| String::from_utf8_lossy(bytes).to_lowercase();
        let content_type = headers.get(CONTENT_TYPE);
        let media_type = lower(content_type.map_or(&[][..], |value| value.as_bytes()));
        let codings: Vec<_> = list_items(headers, &CONTENT_ENCODING).map(lower).collect();
        let mut codings: Vec<_> = (codings.iter().map(String::as_str))
            .filter(|name| !matches!(*name, "" | "identity"))
            .collect();
        // This coding only inserts chunk lengths between the bytes.
        if codings == ["aws-chunked"] {
            codings.clear();
        }
        let decoder = match (codings.as_slice(), media_type.split(';').next()) {
            ([], Some("application/x-git-receive-pack-request")) => {
                ContentDecoder::Pack(PackDecoder::new())
            }
            // Connect's streams are framed as gRPC's are.
            ([], _) => ContentDecoder::Plain(MessageFraming::of(
                &media_type.replace("/connect+", "/grpc+"),
            )),
            (["gzip" | "x-gzip"], _) => ContentDecoder::Coded(Inflater::new(ContentCoding::Gzip)),
            (["deflate"], _) => ContentDecoder::Coded(Inflater::new(ContentCoding::Deflate)),
            _ => ContentDecoder::Unknown,
        };
        Self::new(check, decoder)
    }

    fn new(check: LeakCheck, decoder: ContentDecoder) -> Self {
        Self {
            content: LeakScanner::new(&check.guard),
            raw: LeakScanner::new(&check.guard),
            check,
            decoder,
            queue: HoldbackQueue::default(),
            read: 0,
            checkpoints: VecDeque::new(),
        }
    }

    /// Takes the next bytes, and returns those that may be sent now. After an error, send nothing.
    pub fn push(&mut self, mut bytes: Bytes) -> Result<Bytes, LeakFinding> {
        while !bytes.is_empty() {
            self.step(&mut bytes)?;
        }
        let pieces: Vec<_> = std::iter::from_fn(|| self.pop()).collect();
        Ok(pieces.concat().into())
    }

    /// Consumes a bounded prefix of `bytes`, and returns the length of its decoded content.
    pub(super) fn step(&mut self, bytes: &mut Bytes) -> Result<u64, LeakFinding> {
        let before = self.content.seen();
        let searched = self.search(bytes);
        let (length, clean) = searched.unwrap_or((bytes.len(), 0));
        self.queue.push(bytes.split_to(length));
        self.read += length as u64;

        let mut found = std::mem::take(&mut self.content.found);
        found.append(&mut self.raw.found);
        self.check.report_leaks(found)?;
        if let Err(unreadable) = searched {
            self.check.report_finding(unreadable)?;
            self.decoder = ContentDecoder::Plain(MessageFraming::of(""));
        }
        match self.check.mode {
            Mode::Record => self.end(),
            Mode::Refuse => self.queue.release(clean),
        }
        if self.read - self.queue.released() > MAX_HELD_BACK {
            let why = "too much of it stands for no content";
            self.check.report_finding(LeakFinding::Unreadable(why))?;
        }
        Ok(self.content.seen() - before)
    }

    /// Releases all held bytes: at the end of the stream they cannot begin a match.
    pub(super) fn end(&mut self) {
        self.checkpoints.clear();
        self.queue.release(self.read);
    }

    pub(super) fn pop(&mut self) -> Option<Bytes> {
        self.queue.pop().map(|(_, piece)| piece)
    }

    /// Returns how much of `bytes` was searched, and the position up to which the input is clean.
    fn search(&mut self, bytes: &[u8]) -> Result<(usize, u64), LeakFinding> {
        let content = &mut self.content;
        let plain = bytes.get(..PLAIN_STEP).unwrap_or(bytes);
        let compressed = bytes.get(..COMPRESSED_STEP).unwrap_or(bytes);
        match &mut self.decoder {
            ContentDecoder::Unknown => {
                let why = "its Content-Encoding is not gzip or deflate";
                return Err(LeakFinding::Unreadable(why));
            }
            ContentDecoder::Plain(framing) => {
                // The client may send no more until a finished message has been answered.
                let message_end = framing.last_end(plain)?.map(|end| self.read + end as u64);
                content.push(plain, false);
                let clean = content.clean_until().max(message_end.unwrap_or(0));
                return Ok((plain.len(), clean));
            }
            ContentDecoder::WebSocket(frames) => {
                let length = frames.feed(plain, content)?;
                if frames.has_partial_frame() {
                    return Ok((length, 0));
                }
                return Ok((length, self.checkpoint(length)));
            }
            ContentDecoder::Pack(pack) => pack.feed(compressed, content)?,
            ContentDecoder::Coded(inflater) => inflater.inflate_all(compressed, |inflated| {
                content.push(inflated, false);
                Ok::<_, LeakFinding>(())
            })?,
        }
        self.raw.push(compressed, false);
        let clean = self.checkpoint(compressed.len());
        Ok((compressed.len(), clean.min(self.raw.clean_until())))
    }

    /// Records that `length` more bytes were decoded, and returns the last clean input position.
    fn checkpoint(&mut self, length: usize) -> u64 {
        let (read, content) = (self.read + length as u64, self.content.seen());
        let (checkpoints, clean) = (&mut self.checkpoints, self.content.clean_until());
        checkpoints.push_back(DecodeCheckpoint { read, content });
        let count = checkpoints.partition_point(|point| point.content <= clean);
        let last_clean = checkpoints.drain(..count).next_back();
        last_clean.map_or(0, |point| point.read)
    }
}
