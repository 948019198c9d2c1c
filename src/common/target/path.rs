//! Lists the readings of a path: every way in which an origin may normalize it.
//!
//! The path is forwarded untouched, so the policy has to hold whichever server receives it. A
//! server, or a chain of them, is modelled as a choice of steps to take from a fixed sequence.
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

const SEQUENCE: [NormalizationStep; 13] = [
    NormalizationStep::DropParams,
    NormalizationStep::Decode,
    NormalizationStep::SplitAtSlash,
    NormalizationStep::DropAuthority,
    NormalizationStep::TruncateAtQuery,
    NormalizationStep::DropParams,
    NormalizationStep::DecodeAgain,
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

/// All readings of a path. The first is the standard's: decoded once, and nothing else.
pub fn readings(path: &str) -> Result<Vec<Reading>, PathError> {
    let (text, choices) = (path.into(), ReadingChoices::default());
    let mut all = vec![Reading { text, choices }];
    if is_plain(path) {
        return Ok(all);
    }
    if !path.split('%').skip(1).all(starts_with_hex) {
        return Err("a `%` that starts no escape (write `%25`)");
    }
    for (position, step) in SEQUENCE.into_iter().enumerate() {
        let mut forks = Vec::new();
        for reading in &mut all {
            let text = step.apply(&reading.text)?;
            if *text == *reading.text {
                continue;
            }
            let text = Box::from(text);
            if step == NormalizationStep::Decode {
                reading.text = text;
                continue;
            }
            let mut choices = reading.choices;
            choices.taken |= 1 << position;
            choices.splits_at_slash |= step == NormalizationStep::SplitAtSlash;
            reading.choices.skipped |= 1 << position;
            forks.push(Reading { text, choices });
        }
        all.append(&mut forks);
        if all.len() > MAX_READINGS || all.len() * path.len() > MAX_BYTES {
            return Err("too many parts that servers read in different ways");
        }
    }
    for reading in &all {
        if reading.text.contains('\\') {
            return Err("a backslash");
        }
        if reading.text.split('/').any(is_dot_segment) {
            return Err("a `.` or `..` segment");
        }
    }
    Ok(all)
}

impl NormalizationStep {
    fn apply(self, path: &str) -> Result<Cow<'_, str>, PathError> {
        Ok(match self {
            Self::DropParams if path.contains(';') => each_segment(path, |s| before(s, &[';'])),
            Self::Decode if path.contains('%') => String::from_utf8(decode(path)?)
                .map_err(|_| "escapes that are not UTF-8")?
                .into(),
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
    // `100%25accurate` is a valid name, so only overlong UTF-8, which can hide ASCII, is refused.
    let bytes = decode(path)?;
    let overlong = |pair: &[u8]| {
        matches!(
            pair,
            [0xc0 | 0xc1, 0x80..=0xbf] | [0xe0, 0x80..=0x9f] | [0xf0, 0x80..=0x8f]
        )
    };
    if bytes.windows(2).any(overlong) {
        return Err("escapes that are not UTF-8");
    }
    let text = String::from_utf8_lossy(&bytes).into_owned();
    if has_escape(&text) {
        return Err("three layers of percent-encoding");
    }
    Ok(text)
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

fn is_space(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

fn is_dot_segment(segment: &str) -> bool {
    segment.contains('.') && segment.chars().all(|c| c == '.' || is_space(c))
}
