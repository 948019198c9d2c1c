//! The encodings in which an origin may echo a value: raw, URL, JSON, HTML and base64.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use secrecy::zeroize::Zeroizing;

use super::char_class::{CharClass, MAX_HELD};
use crate::common::Secret;

const MIN_VALUE: usize = 4;

/// Shorter stretches of base64 turn up by chance in any large encoded file.
const MIN_SHIFTED_BASE64: usize = 8;

/// The characters that URL encoders keep besides letters, digits and `-._`: PHP, RFC 3986, HTML
/// forms and Java, .NET, JavaScript's `encodeURIComponent`, and Go's `PathEscape`.
const URL_KEPT: [&str; 6] = ["", "~", "*", "!*()", "~!*'()", "~$&+=:@"];

/// For each JSON encoder: the ASCII characters that it writes as `\uXXXX`, whether it also escapes
/// all non-ASCII characters, and the case of its hex digits.
const JSON_STYLES: [(&str, bool, HexCase); 5] = [
    ("", false, HexCase::Lower),
    ("", true, HexCase::Lower),         // Python, PHP
    ("<>&", false, HexCase::Lower),     // Go
    ("<>&='", false, HexCase::Lower),   // Gson
    ("<>&'+`\"", true, HexCase::Upper), // .NET
];

/// The entities that HTML escapers write besides `&amp;`, `&lt;` and `&gt;`.
const HTML_STYLES: [&[(char, &str)]; 7] = [
    &[],
    &[('"', "&quot;"), ('\'', "&#x27;")],               // Python
    &[('"', "&quot;"), ('\'', "&#39;")],                // Ruby, Express
    &[('"', "&quot;"), ('\'', "&#039;")],               // PHP
    &[('"', "&#34;"), ('\'', "&#39;")],                 // Jinja
    &[('"', "&#34;"), ('\'', "&#39;"), ('+', "&#43;")], // Go
    &[('"', "&quot;"), ('\'', "&#39;"), ('/', "&#47;")], // Tomcat
];

pub struct EncodedForm {
    pub bytes: Zeroizing<Vec<u8>>,
    /// Whether the base64 digit just before this form holds some of the value's bits.
    pub digit_before: bool,
    /// The same for the digit just after it.
    pub digit_after: bool,
}

#[derive(Clone, Copy)]
enum HexCase {
    Lower,
    Upper,
}

/// Why a value cannot be masked reliably, if so. The reason never quotes the value.
#[expect(clippy::disallowed_methods, reason = "checked for masking")]
pub fn why_unmaskable(value: &Secret) -> Option<&'static str> {
    let text = value.expose();
    if text.len() < MIN_VALUE {
        Some("it is shorter than 4 bytes, so masking it would garble ordinary replies")
    } else if CharClass::of(text.as_bytes()).is_none() {
        Some("it holds a line break or another control character")
    } else if text.len() >= MAX_HELD || of(value).iter().any(|form| form.bytes.len() >= MAX_HELD) {
        Some("it takes 16 KiB or more once encoded")
    } else {
        None
    }
}

/// The distinct encodings of a value. None of them is empty.
#[expect(clippy::disallowed_methods, reason = "searched for in replies")]
pub fn of(value: &Secret) -> Vec<EncodedForm> {
    let value = value.expose();
    let mut forms: Vec<EncodedForm> = Vec::new();
    let mut add = |bytes: Vec<u8>, digit_before, digit_after| {
        let bytes = Zeroizing::new(bytes);
        if !bytes.is_empty() && forms.iter().all(|form| form.bytes != bytes) {
            forms.push(EncodedForm {
                bytes,
                digit_before,
                digit_after,
            });
        }
    };

    add(value.into(), false, false);
    if !value.bytes().all(never_escaped) {
        for slash in [false, true] {
            for kept in URL_KEPT {
                for hex in [HexCase::Lower, HexCase::Upper] {
                    for plus in [false, true] {
                        add(url(value, kept, slash, plus, hex), false, false);
                    }
                }
            }
            for style in JSON_STYLES {
                add(json(value, style, slash), false, false);
            }
        }
        // A URL inside a URL, JSON inside JSON, and an HTML error page.
        let twice = |encode: &dyn Fn(&str) -> Vec<u8>| {
            encode(&String::from_utf8_lossy(&Zeroizing::new(encode(value))))
        };
        let in_url = twice(&|text| url(text, "~", false, false, HexCase::Upper));
        let in_json = [false, true]
            .map(|slash| twice(&|text| json(text, ("", false, HexCase::Lower), slash)));
        let in_html = HTML_STYLES.map(|style| html(value, style));
        for form in [in_url].into_iter().chain(in_json).chain(in_html) {
            if form.len() < MAX_HELD {
                add(form, false, false);
            }
        }
    }

    for shift in 0..3 {
        let digit_after = !(shift + value.len()).is_multiple_of(3);
        for digits in base64_digits(value.as_bytes(), shift) {
            if shift == 0 || digits.len() >= MIN_SHIFTED_BASE64 {
                add(digits.to_vec(), shift > 0, digit_after);
            }
        }
    }
    forms
}

/// Inside longer base64, a value starts `shift` bytes (0, 1 or 2) into a group of three. Returns
/// the digits that depend on the value alone, in the standard and the URL-safe alphabet.
pub fn base64_digits(value: &[u8], shift: usize) -> [Zeroizing<Vec<u8>>; 2] {
    let shifted = Zeroizing::new([&vec![0; shift], value].concat());
    let known = (shift * 8).div_ceil(6)..shifted.len() * 8 / 6;
    [&STANDARD_NO_PAD, &URL_SAFE_NO_PAD].map(|engine| {
        let encoded = Zeroizing::new(engine.encode(shifted.as_slice()).into_bytes());
        Zeroizing::new(encoded.get(known.clone()).unwrap_or_default().to_vec())
    })
}

fn never_escaped(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._".contains(&byte)
}

fn url(value: &str, kept: &str, keep_slash: bool, plus: bool, hex: HexCase) -> Vec<u8> {
    let mut out = Vec::with_capacity(value.len() * 3);
    for byte in value.bytes() {
        match byte {
            b' ' if plus => out.push(b'+'),
            b'/' if keep_slash => out.push(byte),
            _ if never_escaped(byte) || kept.as_bytes().contains(&byte) => out.push(byte),
            _ => {
                out.push(b'%');
                out.extend(hex.digits(byte));
            }
        }
    }
    out.shrink_to_fit();
    out
}

fn json(value: &str, (escaped, ascii, hex): (&str, bool, HexCase), escape_slash: bool) -> Vec<u8> {
    let mut out = Vec::with_capacity(value.len());
    for c in value.chars() {
        match c {
            _ if escaped.contains(c) || (ascii && !c.is_ascii()) => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    out.extend(b"\\u");
                    out.extend(unit.to_be_bytes().into_iter().flat_map(|b| hex.digits(b)));
                }
            }
            '"' => out.extend(b"\\\""),
            '\\' => out.extend(b"\\\\"),
            '\t' => out.extend(b"\\t"),
            '/' if escape_slash => out.extend(b"\\/"),
            _ => out.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    out
}

fn html(value: &str, style: &[(char, &str)]) -> Vec<u8> {
    let always = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;")];
    let mut out = Vec::with_capacity(value.len());
    for c in value.chars() {
        let mut entities = always.iter().chain(style);
        match entities.find(|(escaped, _)| *escaped == c) {
            Some((_, entity)) => out.extend(entity.bytes()),
            None => out.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    out
}

impl HexCase {
    fn digits(self, byte: u8) -> [u8; 2] {
        [byte >> 4, byte & 15].map(|digit| match (digit, self) {
            (0..10, _) => b'0' + digit,
            (_, Self::Lower) => b'a' + digit - 10,
            (_, Self::Upper) => b'A' + digit - 10,
        })
    }
}
