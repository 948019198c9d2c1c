//! Lists the readings of a path: every way in which an origin may normalize it.
//!
//! The path is forwarded untouched, so the policy has to hold whichever server receives it. A
//! server, or a chain of them, is modelled as a choice of steps to take from a fixed sequence.
//! Dot segments may be resolved before or after any step.
//! Only steps that change the text fork the list of readings, so most paths have just one.
//! The policy's patterns go through the same steps; their wildcards are control characters, which
//! no path can hold and no step touches.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Stands for a `%2F` that is data within its segment.
const DATA_SLASH: char = '\x1f';

/// Bounds on the work for one path. Only a crafted path reaches either.
const MAX_READINGS: usize = 256;
const MAX_BYTES: usize = 512 * 1024;

type PathError = &'static str;

#[derive(Clone, Copy, PartialEq)]
enum NormalizationStep {
    /// Servlet containers drop `;param` from each segment.
    DropParams,
    /// The only step that every server takes.
    Decode,
    /// Windows and URL parsers take `\` for `/`.
    SplitAtBackslash,
    /// `%2F` separates segments.
    SplitAtSlash,
    /// A URL parser takes the `x` of `//x/y` for a host.
    DropAuthority,
    /// A proxy passes on what it decoded, so that `%3F` or `%23` ends the path.
    TruncateAtQuery,
    /// The server behind such a proxy decodes again.
    DecodeAgain,
    TrimSpaces,
    /// Windows ignores dots and spaces at the end of a name.
    TrimDots,
    MergeSlashes,
}

const SEQUENCE: [NormalizationStep; 16] = [
    // A URL parser splits at a raw backslash, and not at `%5C`.
    NormalizationStep::SplitAtBackslash,
    NormalizationStep::DropParams,
    NormalizationStep::Decode,
    NormalizationStep::SplitAtBackslash,
    NormalizationStep::SplitAtSlash,
    NormalizationStep::DropAuthority,
    NormalizationStep::TruncateAtQuery,
    NormalizationStep::DropParams,
    NormalizationStep::DecodeAgain,
    NormalizationStep::SplitAtBackslash,
    NormalizationStep::SplitAtSlash,
    NormalizationStep::TruncateAtQuery,
    NormalizationStep::DropParams,
    NormalizationStep::TrimSpaces,
    NormalizationStep::TrimDots,
    NormalizationStep::MergeSlashes,
];

/// The steps that produced a reading, one bit each. A step that changes nothing is in neither set.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadingChoices {
    taken: u16,
    skipped: u16,
    splits_at_slash: bool,
}

impl ReadingChoices {
    /// Whether one origin could make both sets of choices.
    pub fn is_compatible_with(self, other: Self) -> bool {
        self.taken & other.skipped == 0 && self.skipped & other.taken == 0
    }

    /// Whether `%2F` was taken for a separator.
    pub fn splits_at_slash(self) -> bool {
        self.splits_at_slash
    }
}

#[derive(Clone, Debug)]
pub struct Reading {
    pub text: Box<str>,
    pub choices: ReadingChoices,
}

/// Whether all origins read the path just as it is written. False is always safe.
pub(super) fn is_plain(path: &str) -> bool {
    let plain = |b: u8| b.is_ascii_graphic() && !matches!(b, b'%' | b';' | b'\\' | b'?' | b'#');
    let mut pairs = path.bytes().zip(path.bytes().skip(1).chain([b'/']));
    path.bytes().all(plain) && !path.contains("//") && !pairs.any(|pair| pair == (b'.', b'/'))
}

/// The readings of a request's path. The first is the standard's: decoded once, and nothing else.
pub struct PathReadings {
    pub all: Vec<Reading>,
    /// What makes the path one that a rule can match only with a wildcard, if anything does.
    pub irregularity: Option<PathError>,
}

/// All readings of a path that a rule may spell out.
pub fn readings(path: &str) -> Result<Vec<Reading>, PathError> {
    let PathReadings { all, irregularity } = PathReadings::of(path)?;
    irregularity.map_or(Ok(all), Err)
}

impl PathReadings {
    /// Fails if there is no telling what a server would make of the path.
    pub fn of(path: &str) -> Result<Self, PathError> {
        let mut readings = Self {
            all: Vec::new(),
            irregularity: None,
        };
        if !path.split('%').skip(1).all(starts_with_hex) {
            if path.split('%').skip(1).any(is_iis_escape) {
                return Err("a `%u` escape (write its UTF-8 bytes as `%XX`)");
            }
            readings.irregularity = Some("a `%` that starts no escape (write `%25`)");
        }
        readings.add(path.into(), ReadingChoices::default())?;
        if is_plain(path) {
            return Ok(readings);
        }
        for (position, step) in SEQUENCE.into_iter().enumerate() {
            readings.take_step(step, 1 << position)?;
            let count = readings.all.len();
            if count > MAX_READINGS || count * path.len() > MAX_BYTES {
                return Err("too many parts that servers read in different ways");
            }
        }
        Ok(readings)
    }

    fn take_step(&mut self, step: NormalizationStep, bit: u16) -> Result<(), PathError> {
        let mut forks = Vec::new();
        if step == NormalizationStep::Decode {
            for reading in std::mem::take(&mut self.all) {
                let texts = decode_once(&reading.text)?;
                if texts.len() > 1 {
                    self.irregularity
                        .get_or_insert("escapes that are not UTF-8");
                }
                forks.extend(texts.into_iter().map(|text| (text, reading.choices)));
            }
        }
        for reading in &mut self.all {
            let text = step.apply(&reading.text)?;
            if *text != *reading.text {
                let mut choices = reading.choices;
                choices.taken |= bit;
                choices.splits_at_slash |= step == NormalizationStep::SplitAtSlash;
                forks.push((text.into_owned(), choices));
                reading.choices.skipped |= bit;
            }
        }
        (forks.into_iter()).try_for_each(|(text, choices)| self.add(text, choices))
    }

    /// Adds a reading, and what it becomes when its dot segments are resolved.
    fn add(&mut self, text: String, choices: ReadingChoices) -> Result<(), PathError> {
        if text.contains('\\') {
            self.irregularity.get_or_insert("a backslash");
        }
        let mut resolved = Vec::new();
        if text.split('/').any(is_dot_segment) {
            self.irregularity.get_or_insert("a `.` or `..` segment");
            resolved.push(resolve_dots(&text, false)?);
            resolved.push(resolve_dots(&text, true)?);
            resolved.dedup();
        }
        let text = text.into();
        self.all.push(Reading { text, choices });
        // No `encoded_slash` setting excuses a path that may climb out of its folder.
        let choices = ReadingChoices {
            splits_at_slash: false,
            ..choices
        };
        let resolved = resolved.into_iter().map(Box::from);
        (self.all).extend(resolved.map(|text| Reading { text, choices }));
        Ok(())
    }
}

/// RFC 3986 §5.2.4. Most servers merge slashes first, so that `..` removes no empty segment.
fn resolve_dots(path: &str, merges_slashes: bool) -> Result<String, PathError> {
    let (mut kept, mut is_folder) = (Vec::new(), false);
    for segment in path.split('/').skip(1) {
        is_folder = matches!(segment, "." | "..") || (merges_slashes && segment.is_empty());
        if segment == ".." {
            kept.pop()
                .ok_or("a `..` segment that leads above the root")?;
        } else if !is_folder && is_dot_segment(segment) {
            return Err("a segment of only dots and spaces");
        } else if !is_folder {
            kept.push(segment);
        }
    }
    kept.extend(is_folder.then_some(""));
    Ok(format!("/{}", kept.join("/")))
}

/// Servers replace bytes that are not UTF-8, drop them, or read them as Latin-1.
fn decode_once(path: &str) -> Result<Vec<String>, PathError> {
    let bytes = match String::from_utf8(decode(path)?) {
        Ok(text) => return Ok(vec![text]),
        Err(error) => error.into_bytes(),
    };
    let (mut dropped, mut latin1) = (String::new(), String::new());
    for chunk in bytes.utf8_chunks() {
        dropped.push_str(chunk.valid());
        latin1.push_str(chunk.valid());
        latin1.extend(chunk.invalid().iter().copied().map(char::from));
    }
    Ok(vec![lossy(&bytes)?, dropped, latin1])
}

impl NormalizationStep {
    fn apply(self, path: &str) -> Result<Cow<'_, str>, PathError> {
        Ok(match self {
            Self::DropParams if path.contains(';') => each_segment(path, |s| before(s, &[';'])),
            Self::SplitAtBackslash if path.contains('\\') => path.replace('\\', "/").into(),
            Self::SplitAtSlash if path.contains(DATA_SLASH) => path.replace(DATA_SLASH, "/").into(),
            Self::DropAuthority if path.starts_with("//") => {
                let rest = path.trim_start_matches('/');
                let rest = rest.trim_start_matches(|c| c != '/');
                if rest.is_empty() { "/" } else { rest }.into()
            }
            Self::TruncateAtQuery => before(path, &['?', '#']).into(),
            Self::DecodeAgain if has_escape(path) => decode_again(path)?.into(),
            Self::TrimSpaces if path.contains(is_space) => {
                each_segment(path, |s| s.trim_matches(is_space))
            }
            Self::TrimDots => each_segment(path, |s| s.trim_end_matches(['.', ' '])),
            Self::MergeSlashes if path.contains("//") => {
                let mut merged = String::with_capacity(path.len());
                for c in path.chars() {
                    if c != '/' || !merged.ends_with('/') {
                        merged.push(c);
                    }
                }
                merged.into()
            }
            _ => path.into(),
        })
    }
}

fn decode_again(path: &str) -> Result<String, PathError> {
    let text = lossy(&decode(path)?)?;
    if has_escape(&text) {
        return Err("three layers of percent-encoding");
    }
    Ok(text)
}

/// `100%25accurate` is a valid name, so only overlong UTF-8, which can hide ASCII, is refused.
fn lossy(bytes: &[u8]) -> Result<String, PathError> {
    let overlong = |pair: &[u8]| {
        matches!(
            pair,
            [0xc0 | 0xc1, 0x80..=0xbf] | [0xe0, 0x80..=0x9f] | [0xf0, 0x80..=0x8f]
        )
    };
    if bytes.windows(2).any(overlong) {
        return Err("overlong UTF-8");
    }
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

fn decode(path: &str) -> Result<Vec<u8>, PathError> {
    let mut pieces = path.split('%');
    let mut bytes = Vec::with_capacity(path.len());
    bytes.extend(pieces.next().unwrap_or_default().bytes());
    let mut rest = path.get(bytes.len()..).unwrap_or_default();
    for piece in pieces {
        let (escaped, after) = rest.split_at_checked(piece.len() + 1).unwrap_or_default();
        rest = after;
        let mut decoded = percent_decode_str(escaped);
        match decoded.next() {
            Some(b'/') => bytes.push(DATA_SLASH as u8),
            Some(byte) if byte.is_ascii_control() => return Err("a control character"),
            byte => bytes.extend(byte),
        }
        bytes.extend(decoded);
    }
    Ok(bytes)
}

fn each_segment(path: &str, change: impl Fn(&str) -> &str) -> Cow<'static, str> {
    let segments: Vec<_> = path.split('/').map(change).collect();
    segments.join("/").into()
}

fn before<'a>(text: &'a str, ends: &[char]) -> &'a str {
    text.split(ends).next().unwrap_or(text)
}

fn has_escape(text: &str) -> bool {
    text.split('%').skip(1).any(starts_with_hex)
}

fn starts_with_hex(text: &str) -> bool {
    matches!(text.as_bytes(), [a, b, ..] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit())
}

/// IIS reads `%u002e` as `.`.
fn is_iis_escape(text: &str) -> bool {
    let digits = text.strip_prefix(['u', 'U']).and_then(|rest| rest.get(..4));
    digits.is_some_and(|digits| digits.bytes().all(|b| b.is_ascii_hexdigit()))
}

fn is_space(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

fn is_dot_segment(segment: &str) -> bool {
    segment.contains('.') && segment.chars().all(|c| c == '.' || is_space(c))
}
