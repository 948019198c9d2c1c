//! Quotes the line of an error, with a caret, and without anything that could be a secret.

use crate::common::spanned::Position;

/// Characters shown on either side of the caret.
const RADIUS: usize = 70;

/// A line that contains one of these, or is nested under such a line, is shown with masked values.
const SENSITIVE: [&str; 12] = [
    "secr",
    "vault",
    "inject",
    "placeholder",
    "headers",
    "query",
    "token",
    "pass",
    "key",
    "authoriz",
    "bearer",
    "value",
];

pub fn excerpt(text: &str, at: Position) -> Option<String> {
    let lines: Vec<_> = text.lines().take(at.line as usize).collect();
    let (line, above) = lines.split_last()?;
    if lines.len() != at.line as usize {
        return None;
    }
    let hidden = mask(line, is_sensitive(line, above));
    let column = (at.column as usize).saturating_sub(1);
    let start = column.saturating_sub(RADIUS);
    let shown: String = hidden.into_iter().skip(start).take(2 * RADIUS).collect();
    let (number, indent) = (at.line.to_string(), column - start);
    let gutter = " ".repeat(number.len());
    Some(format!(
        "\n {number} | {}\n {gutter} | {:indent$}^",
        shown.trim_end(),
        ""
    ))
}

fn is_sensitive(line: &str, above: &[&str]) -> bool {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut depth = indent(line);
    let parents = above.iter().rev().filter(|line| {
        let content = !line.trim().is_empty() && !line.trim_start().starts_with('#');
        let is_parent = content && indent(line) < depth;
        if is_parent {
            depth = indent(line);
        }
        is_parent
    });
    let has_word = |line: &&str| {
        let line = line.to_lowercase();
        SENSITIVE.iter().any(|word| line.contains(word))
    };
    // A line that is neither a key nor a list item may come from another kind of file altogether.
    let is_yaml = line.contains(": ") || line.trim_start().starts_with("- ");
    !is_yaml || line.contains(['@', '?']) || parents.chain([&line]).any(has_word)
}

/// Masks values character for character, so that the caret still lines up.
fn mask(line: &str, all_values: bool) -> Vec<char> {
    let is_syntax = |c: char| c.is_whitespace() || "{}[],:\"'".contains(c);
    let mut shown = Vec::with_capacity(line.len());
    let mut rest = line;
    for piece in line.split_inclusive(is_syntax) {
        let word = piece.trim_end_matches(is_syntax);
        let after = rest.get(word.len()..).unwrap_or_default();
        rest = rest.get(piece.len()..).unwrap_or_default();
        let is_key = matches!(
            after.as_bytes(),
            [b':'] | [b':', b' ', ..] | [b'"', b':', ..]
        );
        let hidden = looks_random(word) || (all_values && !is_key && word != "-");
        shown.extend(piece.char_indices().map(|(offset, c)| match c {
            _ if hidden && offset < word.len() => '*',
            '\t' => ' ',
            _ if c.is_ascii_graphic() || c.escape_debug().len() == 1 => c,
            _ => char::REPLACEMENT_CHARACTER,
        }));
    }
    shown
}

/// Whether the text holds a long run of mixed characters, as keys and tokens do.
fn looks_random(text: &str) -> bool {
    let runs = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-+=".contains(c));
    runs.filter(|run| run.len() >= 16).any(|run| {
        let has = |class: fn(&u8) -> bool| run.as_bytes().iter().any(class);
        has(u8::is_ascii_digit) || (has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase))
    })
}
