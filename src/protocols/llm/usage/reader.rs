//! Reads a provider's usage report from a reply as it passes, in constant memory.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::event_stream::EventStream;
use super::sieve::Sieve;
use super::tally::Tally;
use super::{Bill, Format};
use crate::scan::mask::{Coding, Inflater};

const DATA: &[u8] = b"data:";
const DONE: &[u8] = b"data: [DONE]";

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Final(Bill),
    /// The call cost at least this.
    Partial(Bill),
    Nothing,
}

pub struct UsageReader {
    inflater: Option<Inflater>,
    /// Set for a coding that is unknown or corrupt.
    unreadable: bool,
    framing: Framing,
    /// The start of the current line of an event stream.
    line: Vec<u8>,
    after_cr: bool,
    sieve: Sieve,
    tally: Tally,
}

enum Framing {
    Document,
    ServerSentEvents,
    Amazon(EventStream),
}

impl UsageReader {
    pub fn new(format: Format, reply_headers: &HeaderMap) -> Self {
        let header = |name| {
            let value = reply_headers.get(name).map(|value| value.as_bytes());
            value.unwrap_or_default().to_ascii_lowercase()
        };
        let (coding, unreadable) = match header(CONTENT_ENCODING).as_slice() {
            b"" | b"identity" => (None, false),
            b"gzip" | b"x-gzip" => (Some(Coding::Gzip), false),
            b"deflate" => (Some(Coding::Deflate), false),
            _ => (None, true),
        };
        Self {
            inflater: coding.map(Inflater::new),
            unreadable,
            framing: match header(CONTENT_TYPE) {
                name if name.starts_with(b"text/event-stream") => Framing::ServerSentEvents,
                name if name.starts_with(b"application/vnd.amazon.eventstream") => {
                    Framing::Amazon(EventStream::default())
                }
                _ => Framing::Document,
            },
            line: Vec::new(),
            after_cr: false,
            sieve: Sieve::default(),
            tally: Tally::new(format, reply_headers),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.unreadable {
            return;
        }
        let Some(mut inflater) = self.inflater.take() else {
            return self.content(bytes);
        };
        let inflated = inflater.each(bytes, |content| {
            self.content(content);
            Ok::<_, crate::scan::mask::Error>(())
        });
        self.unreadable = inflated.is_err();
        self.inflater = Some(inflater);
    }

    /// `ended` says that the body came to its proper end. A client may also hang up just before
    /// that, once it has seen the stream's last event.
    pub fn report(&self, ended: bool) -> Report {
        let ended = ended && !self.unreadable && self.tally.is_final_at_end();
        match self.tally.bill() {
            Some(bill) if self.tally.closed || ended => Report::Final(bill),
            Some(bill) => Report::Partial(bill),
            None => Report::Nothing,
        }
    }

    fn content(&mut self, mut bytes: &[u8]) {
        match &mut self.framing {
            Framing::ServerSentEvents => {}
            Framing::Document => return self.json(bytes),
            Framing::Amazon(stream) => {
                let tally = &mut self.tally;
                return stream.push(bytes, &mut |event| {
                    sift(&mut Sieve::default(), event, tally, true);
                });
            }
        }
        while let Some(end) = memchr::memchr2(b'\r', b'\n', bytes) {
            let (line, rest) = bytes.split_at(end);
            self.part_of_line(line);
            let ends_crlf = self.after_cr && rest.starts_with(b"\n");
            if self.line.is_empty() && !ends_crlf {
                self.sieve = Sieve::default();
            }
            self.tally.closed |= self.line == DONE;
            self.line.clear();
            self.after_cr = rest.starts_with(b"\r");
            bytes = rest.get(1..).unwrap_or_default();
        }
        self.part_of_line(bytes);
    }

    fn part_of_line(&mut self, bytes: &[u8]) {
        let before = self.line.len();
        self.line.extend(bytes.iter().take(DONE.len() - before));
        if self.line.starts_with(DATA) {
            self.json(
                bytes
                    .get(DATA.len().saturating_sub(before)..)
                    .unwrap_or_default(),
            );
        }
    }

    fn json(&mut self, bytes: &[u8]) {
        let streams = !matches!(self.framing, Framing::Document);
        sift(&mut self.sieve, bytes, &mut self.tally, streams);
    }
}

fn sift(sieve: &mut Sieve, bytes: &[u8], tally: &mut Tally, streams: bool) {
    sieve.push(bytes, &mut |field, text| {
        if let Ok(value) = serde_json::from_slice(text) {
            tally.add(field, &value, streams);
        }
    });
}
