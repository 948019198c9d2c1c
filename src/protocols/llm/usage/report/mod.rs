//! Reads a provider's usage report from a response as it streams, in constant memory.

mod event_stream;
mod scanner;
mod totals;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::{Bill, UsageFormat};
use crate::scan::inflate::{ContentCoding, DecoderMemory, Inflater};
use event_stream::EventStream;
use scanner::UsageScanner;
use totals::UsageTotals;

const DATA: &[u8] = b"data:";
const DONE: &[u8] = b"data: [DONE]";

#[derive(Clone, Debug, PartialEq)]
pub enum UsageReport {
    Final(Bill),
    /// The call cost at least this.
    Partial(Bill),
    Nothing,
}

pub struct UsageReader {
    inflater: Option<Inflater>,
    /// Set for a coding that is unknown or corrupt.
    unreadable: bool,
    framing: ReportFraming,
    /// The start of the current line of an event stream.
    line: Vec<u8>,
    after_cr: bool,
    scanner: UsageScanner,
    totals: UsageTotals,
}

enum ReportFraming {
    Document,
    ServerSentEvents,
    Amazon(EventStream),
}

impl UsageReader {
    /// The pipeline decodes brotli and zstd first, since `push` can neither yield nor be charged.
    pub fn new(format: UsageFormat, response_headers: &HeaderMap) -> Self {
        let header = |name| {
            let value = response_headers.get(name).map(|value| value.as_bytes());
            value.unwrap_or_default().to_ascii_lowercase()
        };
        let coding = ContentCoding::of_body(response_headers);
        let inflater = |coding| Inflater::new(coding, DecoderMemory::default());
        Self {
            unreadable: coding.is_err(),
            inflater: coding.ok().flatten().map(inflater),
            framing: match header(CONTENT_TYPE) {
                name if name.starts_with(b"text/event-stream") => ReportFraming::ServerSentEvents,
                name if name.starts_with(b"application/vnd.amazon.eventstream") => {
                    ReportFraming::Amazon(EventStream::default())
                }
                _ => ReportFraming::Document,
            },
            line: Vec::new(),
            after_cr: false,
            scanner: UsageScanner::default(),
            totals: UsageTotals::new(format, response_headers),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.unreadable {
            return;
        }
        let Some(mut inflater) = self.inflater.take() else {
            return self.content(bytes);
        };
        let inflated = inflater.inflate_all(bytes, |content| {
            self.content(content);
            Ok::<_, crate::scan::ScanError>(())
        });
        self.unreadable = inflated.is_err();
        self.inflater = Some(inflater);
    }

    /// `ended` says that the body was complete. A client may also disconnect just before
    /// that, once it has seen the stream's last event.
    pub fn report(&self, ended: bool) -> UsageReport {
        let ended = ended && !self.unreadable && self.totals.is_final_at_end();
        match self.totals.bill() {
            Some(bill) if self.totals.is_final || ended => UsageReport::Final(bill),
            Some(bill) => UsageReport::Partial(bill),
            None => UsageReport::Nothing,
        }
    }

    fn content(&mut self, mut bytes: &[u8]) {
        match &mut self.framing {
            ReportFraming::ServerSentEvents => {}
            ReportFraming::Document => return self.json(bytes),
            ReportFraming::Amazon(stream) => {
                let totals = &mut self.totals;
                return stream.push(bytes, &mut |event| {
                    scan(&mut UsageScanner::default(), event, totals, true);
                });
            }
        }
        while let Some(end) = memchr::memchr2(b'\r', b'\n', bytes) {
            let (line, rest) = bytes.split_at(end);
            self.part_of_line(line);
            let ends_crlf = self.after_cr && rest.starts_with(b"\n");
            if self.line.is_empty() && !ends_crlf {
                self.scanner = UsageScanner::default();
            }
            self.totals.is_final |= self.line == DONE;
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
            let after_prefix = bytes.get(DATA.len().saturating_sub(before)..);
            self.json(after_prefix.unwrap_or_default());
        }
    }

    fn json(&mut self, bytes: &[u8]) {
        let streams = !matches!(self.framing, ReportFraming::Document);
        scan(&mut self.scanner, bytes, &mut self.totals, streams);
    }
}

fn scan(scanner: &mut UsageScanner, bytes: &[u8], totals: &mut UsageTotals, streams: bool) {
    scanner.push(bytes, &mut |field, text| {
        if let Ok(value) = serde_json::from_slice(text) {
            totals.add(field, &value, streams);
        }
    });
}
