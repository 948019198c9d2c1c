//! Forwards a stream unchanged, releasing each byte once its decoded content is known to be clean.

use std::collections::VecDeque;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::pack::Pack;
use super::search::Search;
use super::websocket::WebSocket;
use super::{Finding, Mode, Watch};
use crate::common::message::items;
use crate::scan::framing::Framing;
use crate::scan::inflate::{Coding, Inflater};
use crate::scan::queue::Queue;

/// The most plain input in one step.
const PLAIN_STEP: usize = 256 * 1024;
/// The most compressed input in one step. It can inflate a thousandfold.
const COMPRESSED_STEP: usize = 4 * 1024;
/// The most bytes that may be held back while a possible match is unfinished.
const MAX_WAITING: u64 = 256 * 1024;

pub struct Stream {
    pub(super) watch: Watch,
    wrapping: Wrapping,
    content: Search,
    /// Searches the raw bytes of compressed input, for text outside the compressed parts.
    outside: Search,
    queue: Queue,
    read: u64,
    marks: VecDeque<Mark>,
}

enum Wrapping {
    Plain(Framing),
    Coded(Inflater),
    Pack(Pack),
    WebSocket(WebSocket),
    Unknown,
}

/// The input up to `read` decodes to exactly the content up to `content`.
struct Mark {
    read: u64,
    content: u64,
}

impl Stream {
    /// For the frames that a client sends after an upgrade.
    pub fn websocket(watch: Watch) -> Self {
        Self::new(watch, Wrapping::WebSocket(WebSocket::default()))
    }

    pub(super) fn body(watch: Watch, headers: &HeaderMap) -> Self {
        let lower = |bytes: &[u8]| String::from_utf8_lossy(bytes).to_lowercase();
        let media_type = headers
            .get(CONTENT_TYPE)
            .map(|value| lower(value.as_bytes()))
            .unwrap_or_default();
        let codings: Vec<_> = items(headers, &CONTENT_ENCODING).map(lower).collect();
        let mut codings: Vec<_> = (codings.iter().map(String::as_str))
            .filter(|name| !matches!(*name, "" | "identity"))
            .collect();
        // This coding only inserts chunk lengths between the bytes.
        if codings == ["aws-chunked"] {
            codings.clear();
        }
        let wrapping = match (codings.as_slice(), media_type.split(';').next()) {
            ([], Some("application/x-git-receive-pack-request")) => Wrapping::Pack(Pack::new()),
            // Connect's streams are framed as gRPC's are.
            ([], _) => Wrapping::Plain(Framing::of(&media_type.replace("/connect+", "/grpc+"))),
            (["gzip" | "x-gzip"], _) => Wrapping::Coded(Inflater::new(Coding::Gzip)),
            (["deflate"], _) => Wrapping::Coded(Inflater::new(Coding::Deflate)),
            _ => Wrapping::Unknown,
        };
        Self::new(watch, wrapping)
    }

    fn new(watch: Watch, wrapping: Wrapping) -> Self {
        Self {
            content: Search::new(&watch.guard),
            outside: Search::new(&watch.guard),
            watch,
            wrapping,
            queue: Queue::default(),
            read: 0,
            marks: VecDeque::new(),
        }
    }

    /// Takes the next bytes, and returns those that may be sent now. After an error, send nothing.
    pub fn push(&mut self, mut bytes: Bytes) -> Result<Bytes, Finding> {
        while !bytes.is_empty() {
            self.step(&mut bytes)?;
        }
        let pieces: Vec<_> = std::iter::from_fn(|| self.pop()).collect();
        Ok(pieces.concat().into())
    }

    /// Consumes a bounded prefix of `bytes`, and returns the length of its decoded content.
    pub(super) fn step(&mut self, bytes: &mut Bytes) -> Result<u64, Finding> {
        let before = self.content.seen();
        let searched = self.search(bytes);
        let (length, clean) = searched.unwrap_or((bytes.len(), 0));
        self.queue.push(bytes.split_to(length));
        self.read += length as u64;

        let mut found = std::mem::take(&mut self.content.found);
        found.append(&mut self.outside.found);
        self.watch.leaks(found)?;
        if let Err(unreadable) = searched {
            self.watch.note(unreadable)?;
            self.wrapping = Wrapping::Plain(Framing::of(""));
        }
        match self.watch.mode {
            Mode::Record => self.end(),
            Mode::Refuse => self.queue.release(clean),
        }
        if self.read - self.queue.released() > MAX_WAITING {
            let why = "too much of it stands for no content";
            self.watch.note(Finding::Unreadable(why))?;
        }
        Ok(self.content.seen() - before)
    }

    /// Releases all held bytes: at the end of the stream they cannot begin a match.
    pub(super) fn end(&mut self) {
        self.marks.clear();
        self.queue.release(self.read);
    }

    pub(super) fn pop(&mut self) -> Option<Bytes> {
        self.queue.pop().map(|(_, piece)| piece)
    }

    /// Returns how much of `bytes` was searched, and the position up to which the input is clean.
    fn search(&mut self, bytes: &[u8]) -> Result<(usize, u64), Finding> {
        let content = &mut self.content;
        let plain = bytes.get(..PLAIN_STEP).unwrap_or(bytes);
        let compressed = bytes.get(..COMPRESSED_STEP).unwrap_or(bytes);
        match &mut self.wrapping {
            Wrapping::Unknown => {
                return Err(Finding::Unreadable(
                    "its Content-Encoding is not gzip or deflate",
                ));
            }
            Wrapping::Plain(framing) => {
                // The client may send no more until a finished message has been answered.
                let message_end = framing.last_end(plain)?.map(|end| self.read + end as u64);
                content.push(plain, false);
                return Ok((plain.len(), content.settled().max(message_end.unwrap_or(0))));
            }
            Wrapping::WebSocket(frames) => {
                let length = frames.feed(plain, content)?;
                let clean = if frames.is_midway() {
                    0
                } else {
                    self.mark(length)
                };
                return Ok((length, clean));
            }
            Wrapping::Pack(pack) => pack.feed(compressed, content)?,
            Wrapping::Coded(inflater) => inflater.each(compressed, |inflated| {
                content.push(inflated, false);
                Ok::<_, Finding>(())
            })?,
        }
        self.outside.push(compressed, false);
        let clean = self.mark(compressed.len()).min(self.outside.settled());
        Ok((compressed.len(), clean))
    }

    /// Records that `length` more bytes were decoded, and returns the last clean input position.
    fn mark(&mut self, length: usize) -> u64 {
        let (read, content) = (self.read + length as u64, self.content.seen());
        self.marks.push_back(Mark { read, content });
        let settled = self.content.settled();
        let count = self.marks.partition_point(|mark| mark.content <= settled);
        self.marks
            .drain(..count)
            .next_back()
            .map_or(0, |mark| mark.read)
    }
}
