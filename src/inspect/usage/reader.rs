//! Reads a provider's usage report from a reply as it passes, in constant memory.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde_json::Value;

use super::sieve::{Place, Sieve};
use super::{Meter, Usage};
use crate::mask::{Coding, Inflater};

const DATA: &[u8] = b"data:";
const DONE: &[u8] = b"data: [DONE]";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    Final(Usage),
    /// The call cost at least this.
    Partial(Usage),
    Nothing,
}

pub struct UsageReader {
    inflater: Option<Inflater>,
    /// Set for a coding that is unknown or corrupt.
    unreadable: bool,
    events: bool,
    /// The start of the current line of an event stream.
    line: Vec<u8>,
    after_cr: bool,
    sieve: Sieve,
    tally: Tally,
}

struct Tally {
    meter: Meter,
    usage: Option<Usage>,
    /// Whether the provider has said its last word on the cost.
    closed: bool,
}

impl UsageReader {
    pub fn new(meter: Meter, reply_headers: &HeaderMap) -> Self {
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
            events: header(CONTENT_TYPE).starts_with(b"text/event-stream"),
            line: Vec::new(),
            after_cr: false,
            sieve: Sieve::default(),
            tally: Tally {
                meter,
                usage: None,
                closed: false,
            },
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
            Ok::<_, crate::mask::Error>(())
        });
        self.unreadable = inflated.is_err();
        self.inflater = Some(inflater);
    }

    /// `ended` says that the body came to its proper end. A client may also hang up just before
    /// that, once it has seen the stream's last event.
    pub fn report(&self, ended: bool) -> Report {
        // An Anthropic stream that fails after its first count still ends properly.
        let ended = ended && !self.unreadable && self.tally.meter != Meter::Anthropic;
        match self.tally.usage {
            Some(usage) if self.tally.closed || ended => Report::Final(usage),
            Some(usage) => Report::Partial(usage),
            None => Report::Nothing,
        }
    }

    fn content(&mut self, mut bytes: &[u8]) {
        if !self.events {
            return self.json(bytes);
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
        let Self {
            sieve,
            tally,
            events,
            ..
        } = self;
        sieve.push(bytes, &mut |place, text| {
            if let Ok(report) = serde_json::from_slice(text) {
                tally.add(&report, place, *events);
            }
        });
    }
}

impl Tally {
    /// Every provider's counts are running totals, so a report replaces the one before.
    fn add(&mut self, report: &Value, place: Place, events: bool) {
        let (usage, closes) = match self.meter {
            Meter::Anthropic => (anthropic(report, self.usage), place == Place::Root),
            Meter::OpenAi => (openai(report), !events || place == Place::Response),
            Meter::Gemini => (gemini(report), false),
        };
        if usage.is_some() {
            (self.usage, self.closed) = (usage, closes);
        }
    }
}

fn anthropic(report: &Value, earlier: Option<Usage>) -> Option<Usage> {
    // The steps of a compaction are left out of the counts beside them.
    let steps = report.get("iterations").and_then(Value::as_array);
    let count = |pointer| {
        let steps = steps.into_iter().flatten();
        let sum = (steps.filter_map(|step| count(step, pointer))).reduce(u64::saturating_add);
        count(report, pointer).max(sum)
    };
    let before = earlier.unwrap_or_default();
    Some(Usage {
        input: count("/input_tokens").unwrap_or(before.input),
        output: count("/output_tokens")?,
        cache_read: count("/cache_read_input_tokens").unwrap_or(before.cache_read),
        cache_write: count("/cache_creation_input_tokens").unwrap_or(before.cache_write),
    })
}

fn openai(report: &Value) -> Option<Usage> {
    let either = |chat, responses| count(report, chat).or(count(report, responses));
    let detail = |name| {
        let chat = count(report, &format!("/prompt_tokens_details/{name}"));
        chat.or(count(report, &format!("/input_tokens_details/{name}")))
            .unwrap_or(0)
    };
    let prompt = either("/prompt_tokens", "/input_tokens")?;
    let (cache_read, cache_write) = (detail("cached_tokens"), detail("cache_write_tokens"));
    // Some compatible services count reasoning in the total alone.
    let rest = count(report, "/total_tokens").map(|total| total.saturating_sub(prompt));
    Some(Usage {
        input: prompt
            .saturating_sub(cache_read)
            .saturating_sub(cache_write),
        output: either("/completion_tokens", "/output_tokens")
            .max(rest)
            .unwrap_or(0),
        cache_read,
        cache_write,
    })
}

fn gemini(report: &Value) -> Option<Usage> {
    let prompt = count(report, "/promptTokenCount")?;
    let count = |pointer| count(report, pointer).unwrap_or(0);
    let cache_read = count("/cachedContentTokenCount");
    Some(Usage {
        input: (prompt.saturating_sub(cache_read))
            .saturating_add(count("/toolUsePromptTokenCount")),
        output: count("/candidatesTokenCount").saturating_add(count("/thoughtsTokenCount")),
        cache_read,
        cache_write: 0,
    })
}

fn count(report: &Value, pointer: &str) -> Option<u64> {
    report.pointer(pointer)?.as_u64()
}
