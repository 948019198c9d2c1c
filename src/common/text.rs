//! Escapes, shortens and validates untrusted text.

/// What word processors and chat programs put in place of `"` and `'`.
pub const CURLY_QUOTES: [char; 5] = ['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}', '\u{201e}'];
/// The most combining marks shown on one letter. A pile of them would cover other lines.
const MAX_MARKS: u8 = 4;

/// Escapes control characters, which a terminal would interpret, and characters that do not show.
/// A letter keeps its accents and vowel signs.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    let mut marks_left = 0_u8;
    for c in text.chars() {
        if marks_left > 0 && is_visible_mark(c) {
            shown.push(c);
            marks_left -= 1;
            continue;
        }
        let escaped = c.escape_debug();
        marks_left = match escaped.len() == 1 && c.is_alphabetic() {
            true => MAX_MARKS,
            false => 0,
        };
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(escaped),
        }
    }
    shown
}

/// Whether this is a combining mark that a reader can see, unlike a variation selector.
fn is_visible_mark(c: char) -> bool {
    let is_invisible = matches!(
        c,
        '\u{34f}'
            | '\u{17b4}'..='\u{17b5}'
            | '\u{180b}'..='\u{180f}'
            | '\u{fe00}'..='\u{fe0f}'
            | '\u{e0000}'..
    );
    // The standard library escapes a combining mark only at the start of a string.
    let follows_letters = || String::from_iter(['a', c]).escape_debug().count() == 2;
    !c.is_ascii() && !is_invisible && c.escape_debug().len() > 1 && follows_letters()
}

/// Escapes JSON to plain ASCII, since serde leaves some terminal control characters as they are.
pub fn ascii_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        if c < '\x7f' {
            text.push(c);
        } else {
            let mut units = [0; 2];
            let units = c.encode_utf16(&mut units).iter();
            text.extend(units.map(|unit| format!("\\u{unit:04x}")));
        }
    }
    text
}

/// The longest prefix of at most `limit` bytes.
pub fn truncate(text: &str, limit: usize) -> &str {
    let end = (0..=limit.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    end.and_then(|end| text.get(..end)).unwrap_or_default()
}

/// Accepts text that is not blank and has no control characters.
pub fn one_line(text: &str) -> Result<&str, &'static str> {
    if text.trim().is_empty() || text.contains(char::is_control) {
        return Err("expected one line of text");
    }
    Ok(text)
}

/// Accepts a JSON Pointer (RFC 6901), except the empty one for the whole document.
pub fn json_pointer(text: &str) -> Result<&str, &'static str> {
    let escapes = text.split('~').skip(1).all(|s| s.starts_with(['0', '1']));
    if !text.starts_with('/') || !escapes || text.contains(char::is_control) {
        return Err("expected a JSON Pointer, such as `/user/name`; `~0` is `~` and `~1` is `/`");
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_controls_become_text() {
        let shown = printable("a\x1b[2J\r\n\u{202e}\"é");
        assert_eq!(shown, "a\\u{1b}[2J\\r\\n\\u{202e}\"é");
    }

    #[test]
    fn letters_keep_their_visible_marks() {
        for text in ["हिन्दी", "Noe\u{308}", "ที่นี่", "Vie\u{323}\u{302}t"]
        {
            assert_eq!(printable(text), text);
        }
        let shown = printable("\u{308}a\u{fe0f}b\u{34f}\n\u{308}");
        assert_eq!(shown, r"\u{308}a\u{fe0f}b\u{34f}\n\u{308}");
        assert!(printable(&format!("a{}", "\u{308}".repeat(5))).ends_with(r"\u{308}"));
    }

    #[test]
    fn truncation_never_splits_a_character() {
        let cut = [2, 3, 9].map(|limit| truncate("aé", limit));
        assert_eq!(cut, ["a", "aé", "aé"]);
    }
}
