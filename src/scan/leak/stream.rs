//! Forwards a stream unchanged, releasing each byte once its decoded content is known to be clean.

use std::collections::VecDeque;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

use super::compressed::{CompressedUpload, UploadInflater};
use super::search::LeakScanner;
use super::websocket::ClientFrameDecoder;
use super::{LeakCheck, LeakFinding, Mode, UNKNOWN_CODING};
use crate::common::headers::has_token;
use crate::scan::framing::MessageFraming;
use crate::scan::inflate::{
    ContentCoding, DecoderMemory, Inflater, MAX_UNRELEASED, MessageInflater, TRUNCATED,
};
use crate::scan::mask::media_type;
use crate::scan::pack::PackReader;
use crate::scan::queue::HoldbackQueue;

/// The most plain input in one step.
const PLAIN_STEP: usize = 256 * 1024;
/// The most of a git pack in one step. It can inflate a thousandfold.
const PACK_STEP: usize = 4 * 1024;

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
    Compressed(Box<CompressedUpload>),
    Pack(Box<PackReader>),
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

    pub(super) fn body(check: LeakCheck, headers: &HeaderMap, memory: DecoderMemory) -> Self {
        let media_type = media_type(headers);
        let messages = ContentCoding::of_messages(&media_type, headers);
        let is_chunked = has_token(headers, &CONTENT_ENCODING, "aws-chunked");
        let compressed = |inflater| {
            ContentDecoder::Compressed(Box::new(CompressedUpload::new(inflater, is_chunked)))
        };
        let decoder = match (ContentCoding::of_body(headers), messages) {
            (Ok(None), None) if media_type == "application/x-git-receive-pack-request" => {
                ContentDecoder::Pack(PackReader::lenient().into())
            }
            (Ok(None), None) => ContentDecoder::Plain(MessageFraming::of(&media_type)),
            (Ok(None), Some(coding)) => compressed(UploadInflater::Messages(MessageInflater::new(
                coding, memory,
            ))),
            (Ok(Some(coding)), None) => {
                compressed(UploadInflater::Body(Inflater::new(coding, memory)))
            }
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
            Mode::Record => self.release_all(),
            Mode::Refuse => self.queue.release(clean),
        }
        if self.read - self.queue.released() > MAX_UNRELEASED {
            let why = "too much of it stands for no content";
            self.check.report_finding(LeakFinding::Unreadable(why))?;
        }
        Ok(self.content.seen() - before)
    }

    /// Releases all held bytes: at the end of the stream they cannot begin a match.
    pub(super) fn end(&mut self) -> Result<(), LeakFinding> {
        if matches!(&self.decoder, ContentDecoder::Compressed(upload) if upload.undecoded() > 0) {
            self.check.report_finding(TRUNCATED.into())?;
        }
        self.release_all();
        Ok(())
    }

    fn release_all(&mut self) {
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
        match &mut self.decoder {
            ContentDecoder::Unknown => Err(UNKNOWN_CODING),
            ContentDecoder::Plain(framing) => {
                // The client may send no more until a finished message has been answered.
                let message_end = framing.last_end(plain)?.map(|end| self.read + end as u64);
                content.push(plain, false);
                let clean = content.clean_until().max(message_end.unwrap_or(0));
                Ok((plain.len(), clean))
            }
            ContentDecoder::WebSocket(frames) => {
                let length = frames.feed(plain, content)?;
                if frames.has_partial_frame() {
                    return Ok((length, 0));
                }
                Ok((length, self.checkpoint(self.read + length as u64)))
            }
            ContentDecoder::Pack(pack) => {
                let slice = bytes.get(..PACK_STEP).unwrap_or(bytes);
                super::pack::search(pack, slice, content)?;
                self.raw.push(slice, false);
                let clean = self.checkpoint(self.read + slice.len() as u64);
                Ok((slice.len(), clean.min(self.raw.clean_until())))
            }
            ContentDecoder::Compressed(upload) => {
                let length = upload.feed(bytes, content)?;
                if length == 0 {
                    return Ok((0, 0));
                }
                self.raw.push(bytes.split_at(length).0, false);
                let mut decoded = self.raw.seen() - upload.undecoded();
                if upload.in_clear_text() {
                    decoded = decoded.min(self.raw.clean_until());
                }
                Ok((length, self.checkpoint(decoded)))
            }
        }
    }

    /// Records that the input up to `read` is decoded, and returns the last clean input position.
    fn checkpoint(&mut self, read: u64) -> u64 {
        let content = self.content.seen();
        let (checkpoints, clean) = (&mut self.checkpoints, self.content.clean_until());
        checkpoints.push_back(DecodeCheckpoint { read, content });
        let count = checkpoints.partition_point(|point| point.content <= clean);
        let last_clean = checkpoints.drain(..count).next_back();
        last_clean.map_or(0, |point| point.read)
    }
}
