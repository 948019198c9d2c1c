//! A streaming JSON scanner that captures only the members that affect a call's cost.
//!
//! It follows the structure, so text that the model was made to write is never taken for a report.

/// A report is a few hundred bytes.
const MAX_REPORT: usize = 64 * 1024;
/// Longer than any key that matters.
const MAX_KEY: usize = 40;
/// No member that matters is nested deeper.
const MAX_PATH: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum ReportField {
    /// The root's `type`, which the scanner consumes itself.
    Type,
    Usage,
    /// In the `message` that opens an Anthropic stream.
    MessageUsage,
    /// In the `response` of an OpenAI event, or the `interaction` of a Gemini event.
    ResponseUsage,
    ToolUsage,
    InvocationMetrics,
    EmbeddingStatistics,
    ServiceTier,
    PerformanceConfig,
    /// Why Anthropic's model stopped, or handed over to a fallback.
    StopDetails,
    SearchQueries,
}

/// `path` has the keys of the open objects and arrays below the root, with none for an item.
fn field(path: &[&[u8]], key: &[u8]) -> Option<ReportField> {
    Some(match (path, key) {
        ([], b"type") => ReportField::Type,
        ([], b"usage" | b"usageMetadata") => ReportField::Usage,
        ([b"message"], b"usage") => ReportField::MessageUsage,
        ([b"response" | b"interaction"], b"usage") => ReportField::ResponseUsage,
        ([] | [b"response"], b"tool_usage") => ReportField::ToolUsage,
        ([], b"amazon-bedrock-invocationMetrics") => ReportField::InvocationMetrics,
        ([b"predictions", b"", b"embeddings"], b"statistics") => ReportField::EmbeddingStatistics,
        ([] | [b"response" | b"interaction"], b"service_tier" | b"serviceTier") => {
            ReportField::ServiceTier
        }
        ([], b"performanceConfig") => ReportField::PerformanceConfig,
        ([] | [b"delta"], b"stop_details") => ReportField::StopDetails,
        ([b"content", b""] | [b"content_block"], b"trigger") => ReportField::StopDetails,
        ([b"candidates", b"", b"groundingMetadata"], b"webSearchQueries") => {
            ReportField::SearchQueries
        }
        _ => return None,
    })
}

#[derive(Default)]
pub struct UsageScanner {
    /// Open objects, and the arrays inside them. An array around the root does not count.
    depth: usize,
    /// The keys of the outermost open objects and arrays, starting at the root.
    path: Vec<Vec<u8>>,
    in_string: bool,
    escaped: bool,
    /// The start of the last string.
    key: Vec<u8>,
    /// Whether the last string was a key whose value has not begun.
    after_colon: bool,
    /// Whether the root is an event of a type whose `usage` is not the call's report.
    is_other_event: bool,
    report: Option<Capture>,
}

struct Capture {
    field: ReportField,
    depth: usize,
    text: Vec<u8>,
}

impl UsageScanner {
    pub fn push(&mut self, mut bytes: &[u8], found: &mut impl FnMut(ReportField, &[u8])) {
        while let Some(&byte) = bytes.first() {
            let length = if self.in_string {
                self.string(bytes)
            } else {
                self.structure(byte);
                1
            };
            let taken;
            (taken, bytes) = bytes.split_at(length);
            if let Some(report) = &mut self.report {
                if report.text.len() + length > MAX_REPORT {
                    self.report = None;
                    continue;
                }
                report.text.extend_from_slice(taken);
                if self.depth == report.depth && !self.in_string {
                    match (report.field, report.text.as_slice()) {
                        (ReportField::Type, br#""message""# | br#""message_delta""#) => {}
                        (ReportField::Type, [b'"', ..]) => self.is_other_event = true,
                        (ReportField::Usage, _) if self.is_other_event => {}
                        (field, text) => found(field, text),
                    }
                    self.report = None;
                }
            }
        }
    }

    /// Continues inside a string, and returns how many bytes it consumed.
    fn string(&mut self, bytes: &[u8]) -> usize {
        let special = match std::mem::take(&mut self.escaped) {
            true => return 1,
            false => memchr::memchr2(b'"', b'\\', bytes),
        };
        let plain = special.unwrap_or(bytes.len());
        let room = MAX_KEY.saturating_sub(self.key.len());
        self.key.extend(bytes.iter().take(plain.min(room)));
        match bytes.get(plain) {
            Some(b'"') => self.in_string = false,
            Some(&backslash) => {
                self.escaped = true;
                self.key.extend((room > plain).then_some(backslash));
            }
            None => return plain,
        }
        plain + 1
    }

    fn structure(&mut self, byte: u8) {
        if byte.is_ascii_whitespace() {
            return;
        }
        if !std::mem::replace(&mut self.after_colon, byte == b':') && byte != b':' {
            self.key.clear();
        } else if matches!(byte, b'"' | b'{' | b'[') && self.report.is_none() {
            self.begin_value();
        }
        match byte {
            b'"' => {
                self.in_string = true;
                self.key.clear();
            }
            b'[' if self.depth == 0 => {}
            b'{' | b'[' => {
                self.depth += 1;
                if self.depth <= MAX_PATH {
                    self.path.push(std::mem::take(&mut self.key));
                }
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                self.path.truncate(self.depth);
                self.is_other_event &= self.depth > 0;
            }
            _ => {}
        }
    }

    fn begin_value(&mut self) {
        let mut path = [b"".as_slice(); MAX_PATH];
        for (slot, key) in path.iter_mut().zip(&self.path) {
            *slot = key;
        }
        let found = (path.get(1..self.depth)).and_then(|path| field(path, &self.key));
        self.report = found.map(|field| Capture {
            field,
            depth: self.depth,
            text: Vec::new(),
        });
    }
}
