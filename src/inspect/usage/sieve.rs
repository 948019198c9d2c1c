//! Picks usage objects out of JSON of any size, keeping nothing else.
//!
//! It follows the structure, so text that the model was made to write never passes for a report.

/// A report is a few hundred bytes.
const MAX_REPORT: usize = 64 * 1024;
/// Longer than any key that matters.
const MAX_KEY: usize = 16;

/// Where a usage object stands.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Root,
    /// In the `message` that opens an Anthropic stream.
    Message,
    /// In the `response` of an OpenAI event.
    Response,
}

#[derive(Default)]
pub struct Sieve {
    /// Open objects, and the arrays inside them. An array around the root does not count.
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the last string. Before a `{`, that is its key.
    key: Vec<u8>,
    /// What the open member of the root is.
    parent: Option<Place>,
    report: Option<Capture>,
}

struct Capture {
    place: Place,
    depth: usize,
    text: Vec<u8>,
}

impl Sieve {
    pub fn push(&mut self, mut bytes: &[u8], found: &mut impl FnMut(Place, &[u8])) {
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
                if self.depth == report.depth {
                    found(report.place, &report.text);
                    self.report = None;
                }
            }
        }
    }

    /// Reads on in a string, and says how far.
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
                self.key.extend((room > 0).then_some(backslash));
            }
            None => return plain,
        }
        plain + 1
    }

    fn structure(&mut self, byte: u8) {
        match byte {
            b'"' => {
                self.in_string = true;
                self.key.clear();
            }
            b'[' if self.depth == 0 => {}
            b'{' | b'[' => {
                let key = if byte == b'{' {
                    self.key.as_slice()
                } else {
                    b""
                };
                if self.depth == 1 {
                    self.parent = match key {
                        b"message" => Some(Place::Message),
                        b"response" => Some(Place::Response),
                        _ => None,
                    };
                }
                let place = match (self.depth, key) {
                    (1, b"usage" | b"usageMetadata") => Some(Place::Root),
                    (2, b"usage") => self.parent,
                    _ => None,
                };
                if let Some(place) = place {
                    let (depth, text) = (self.depth, Vec::new());
                    self.report = Some(Capture { place, depth, text });
                }
                self.depth += 1;
            }
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
