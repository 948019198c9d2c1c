//! Finds keys in well-known formats: a prefix, then enough characters of some class.
//!
//! The last four bytes of each prefix, plain and in base64, give two three-byte grams. One of the
//! two falls on an even offset, so clean data costs one table look-up for every two bytes.
//! A match never depends on what follows it, so it does not matter where a stream is cut.

use std::sync::LazyLock;

use crate::scan::mask::base64_digits;

/// Padding for the start of a text. Matches that begin within this many bytes are not found.
pub const START_PADDING: [u8; 8] = [0; 8];

/// The longest match, including the context that must be seen before it.
pub const MAX_MATCH: usize = 256;

/// The most white space between a PEM header and its key.
const MAX_GAP: usize = 32;

struct KeyFormat {
    name: &'static str,
    prefixes: &'static [&'static str],
    tail: KeyAlphabet,
    /// The minimum length of the tail.
    length: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum KeyAlphabet {
    Capitals,
    Letters,
    Alphanumeric,
    /// With `-` and `_` too.
    Word,
    /// Base64 on the next line.
    Pem,
}

#[rustfmt::skip]
const KEY_FORMATS: &[KeyFormat] = {
    use KeyAlphabet::*;
    const fn key_format(name: &'static str, prefixes: &'static [&'static str], tail: KeyAlphabet, length: usize) -> KeyFormat {
        KeyFormat { name, prefixes, tail, length }
    }
    &[
        key_format("anthropic_key", &["sk-ant-"], Word, 40),
        key_format("aws_access_key", &["AKIA", "ASIA"], Capitals, 16),
        key_format("github_token", &["ghp_", "gho_", "ghu_", "ghr_"], Alphanumeric, 36),
        key_format("github_token", &["ghs_", "github_pat_"], Word, 36),
        key_format("gitlab_token", &["glpat-"], Word, 20),
        key_format("google_api_key", &["AIzaSy"], Word, 33),
        key_format("huggingface_token", &["hf_"], Letters, 34),
        key_format("npm_token", &["npm_"], Alphanumeric, 36),
        key_format("openai_key", &["sk-proj-", "sk-svcacct-", "sk-admin-"], Word, 40),
        key_format("private_key", &["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"], Pem, 40),
        key_format("pypi_token", &["pypi-AgE"], Word, 50),
        key_format("slack_token", &["xoxb-", "xoxp-", "xoxa-", "xapp-1-"], Word, 32),
        key_format("stripe_key", &["sk_live_", "rk_live_"], Alphanumeric, 24),
        key_format("vault_token", &["hvs.", "hvb."], Word, 24),
    ]
};

/// One encoding of a prefix.
struct EncodedPrefix {
    text: Vec<u8>,
    format: &'static KeyFormat,
    prefix: &'static str,
    /// In base64: how many bytes of its group of three come before the prefix.
    shift: Option<usize>,
}

struct PrefixIndex {
    anchors: Vec<EncodedPrefix>,
    /// Indexed by hash: whether `grams` may hold a gram with that hash.
    filter: Box<[bool]>,
    /// Sorted triples of a gram, its anchor's index, and its offset in that anchor's text.
    grams: Vec<(u32, usize, usize)>,
}

static INDEX: LazyLock<PrefixIndex> = LazyLock::new(PrefixIndex::new);

const HASH_BITS: u32 = 15;

/// Adds the name of each key format in `bytes` to `found`, unless it is there already.
pub fn find(bytes: &[u8], placeholders: &[String], found: &mut Vec<&'static str>) {
    let index = &*INDEX;
    let mut at = 0;
    // A tail follows each prefix, so the fourth byte is always there.
    while let Some(&word) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
        let gram = u32::from_le_bytes(word) << 8;
        if index.filter.get(hash(gram)) == Some(&true) {
            index.check(bytes, at, gram, placeholders, found);
        }
        at += 2;
    }
}

#[inline(always)]
fn hash(gram: u32) -> usize {
    (gram.wrapping_mul(0x9e37_79b1) >> (32 - HASH_BITS)) as usize
}

impl PrefixIndex {
    fn new() -> Self {
        let mut anchors = Vec::new();
        for format in KEY_FORMATS {
            for &prefix in format.prefixes {
                let encodings = encodings(prefix, format.tail).into_iter();
                anchors.extend(encodings.map(|(text, shift)| EncodedPrefix {
                    text,
                    format,
                    prefix,
                    shift,
                }));
            }
        }
        let (mut grams, mut filter) = (Vec::new(), vec![false; 1 << HASH_BITS]);
        for (number, EncodedPrefix { text, .. }) in anchors.iter().enumerate() {
            // The dashes that end a PEM header are common elsewhere.
            let end = text.len() - if text.ends_with(b"-----") { 4 } else { 0 };
            for offset in [end - 4, end - 3] {
                if let Some(&[a, b, c]) = text.get(offset..offset + 3) {
                    let gram = u32::from_le_bytes([0, a, b, c]);
                    grams.push((gram, number, offset));
                    if let Some(slot) = filter.get_mut(hash(gram)) {
                        *slot = true;
                    }
                }
            }
        }
        grams.sort_unstable();
        let filter = filter.into();
        Self {
            anchors,
            filter,
            grams,
        }
    }

    #[cold]
    fn check(
        &self,
        bytes: &[u8],
        at: usize,
        gram: u32,
        placeholders: &[String],
        found: &mut Vec<&'static str>,
    ) {
        let first = self.grams.partition_point(|entry| entry.0 < gram);
        let entries = self.grams.iter().skip(first);
        for &(_, number, offset) in entries.take_while(|entry| entry.0 == gram) {
            if let Some(anchor) = self.anchors.get(number)
                && at >= offset + START_PADDING.len()
                && let Some(key) = anchor.key(bytes, at - offset)
                && !found.contains(&anchor.format.name)
                && !(placeholders.iter())
                    .any(|text| memchr::memmem::find(text.as_bytes(), &key).is_some())
            {
                found.push(anchor.format.name);
            }
        }
    }
}

/// A prefix in plain and at each shift in base64, each at least four bytes long.
fn encodings(prefix: &str, tail: KeyAlphabet) -> Vec<(Vec<u8>, Option<usize>)> {
    let starts: Vec<Vec<u8>> = if prefix.len() < 4 {
        let next = (0..128).filter(|&byte| tail.contains(byte));
        next.map(|byte| [prefix.as_bytes(), &[byte]].concat())
            .collect()
    } else {
        vec![prefix.into()]
    };
    let mut all = Vec::new();
    for start in starts {
        for shift in 0..3 {
            all.extend(base64_digits(&start, shift).map(|text| (text.to_vec(), Some(shift))));
        }
        all.push((start, None));
    }
    all.sort_unstable();
    all.dedup();
    all
}

impl EncodedPrefix {
    /// The shortest text that matches the format, if this encoding of its prefix is at `start`.
    fn key(&self, bytes: &[u8], start: usize) -> Option<Vec<u8>> {
        if !bytes.get(start..)?.starts_with(&self.text) {
            return None;
        }
        let Some(shift) = self.shift else {
            return self.plain_key(bytes, start).map(Vec::from);
        };
        let group = start - (shift * 8).div_ceil(6);
        let mut decoded = decode(bytes.get(group - 4..group)?, 3);
        if decoded.len() < 3 {
            decoded.clear();
        }
        let start = decoded.len() + shift;
        let is_pem = self.format.tail == KeyAlphabet::Pem;
        let gap = if is_pem { MAX_GAP } else { 0 };
        let most = shift + self.prefix.len() + gap + self.format.length;
        decoded.extend(decode(bytes.get(group..)?, most));
        self.plain_key(&decoded, start).map(Vec::from)
    }

    fn plain_key<'a>(&self, bytes: &'a [u8], start: usize) -> Option<&'a [u8]> {
        let (before, key) = bytes.split_at_checked(start)?;
        let mut rest = key.strip_prefix(self.prefix.as_bytes())?;
        if self.format.tail == KeyAlphabet::Pem {
            rest = skip_space(rest, MAX_GAP);
        }
        let tail = rest.get(..self.format.length)?;
        // A short prefix turns up by chance inside any large encoded file.
        let fits = (self.prefix.len() > 5 || starts_word(before))
            && tail.iter().all(|&byte| self.format.tail.contains(byte))
            && !tail.iter().all(|byte| b"xX0-_".contains(byte));
        key.get(..key.len() - rest.len() + tail.len())
            .filter(|_| fits)
    }
}

impl KeyAlphabet {
    fn contains(self, byte: u8) -> bool {
        match self {
            Self::Capitals => byte.is_ascii_uppercase() || byte.is_ascii_digit(),
            Self::Letters => byte.is_ascii_alphabetic(),
            Self::Alphanumeric => byte.is_ascii_alphanumeric(),
            Self::Word => byte.is_ascii_alphanumeric() || b"-_".contains(&byte),
            Self::Pem => byte.is_ascii_alphanumeric() || b"+/".contains(&byte),
        }
    }
}

fn starts_word(before: &[u8]) -> bool {
    match before {
        // After an escape, or on a line that a diff removes.
        [.., b'\\', _] | [.., b'%', _, _] | [.., b'\n', b'-'] | [] => true,
        [.., last] => !KeyAlphabet::Word.contains(*last),
    }
}

/// Skips up to about `most` bytes of white space, written as it is or as in a JSON string.
fn skip_space(bytes: &[u8], most: usize) -> &[u8] {
    let mut rest = bytes;
    while let [b' ' | b'\t' | b'\r' | b'\n', after @ ..] | [b'\\', b'n' | b'r', after @ ..] = rest
        && bytes.len() - after.len() <= most
    {
        rest = after;
    }
    rest
}

/// Decodes about `most` bytes of leading base64, in either alphabet and across lines.
fn decode(text: &[u8], most: usize) -> Vec<u8> {
    let longest = MAX_MATCH - 2 * START_PADDING.len();
    let mut rest = text.get(..longest).unwrap_or(text);
    let (mut bytes, mut bits, mut count) = (Vec::new(), 0_u32, 0);
    while bytes.len() < most
        && let Some((&digit, after)) = skip_space(rest, 4).split_first()
    {
        let value = match digit {
            b'A'..=b'Z' => digit - b'A',
            b'a'..=b'z' => digit - b'a' + 26,
            b'0'..=b'9' => digit - b'0' + 52,
            b'+' | b'-' => 62,
            b'/' | b'_' => 63,
            _ => break,
        };
        (rest, bits, count) = (after, bits << 6 | u32::from(value), count + 6);
        if count >= 8 {
            count -= 8;
            bytes.push((bits >> count) as u8);
        }
    }
    bytes
}

/// A key of every format, generated here so that no file holds one.
#[cfg(test)]
pub fn samples() -> Vec<(&'static str, String)> {
    let mut samples = Vec::new();
    for key_format in KEY_FORMATS {
        let is_pem = key_format.tail == KeyAlphabet::Pem;
        let gap = if is_pem { "\\n" } else { "" };
        let tail: String = ('A'..='W').cycle().take(key_format.length).collect();
        let sample = |prefix| (key_format.name, format!("{prefix}{gap}{tail}"));
        samples.extend(key_format.prefixes.iter().map(sample));
    }
    samples
}
