//! What pasting from a chat, a web page or a word processor leaves in a file.

use super::tree::{YamlNode, YamlValue};
use crate::common::spanned::{Diagnostic, Position};
use crate::common::text::CURLY_QUOTES;
use crate::common::text_file;

/// Keys, each after its parent's, whose values are passed on as they are and never matched against.
const FREE_TEXT: [(&str, &str); 5] = [
    ("allow", "message"),
    ("ask", "message"),
    ("deny", "message"),
    ("tests", "data"),
    ("vault", "data"),
];

/// Finds the cause of an error that the YAML parser reports misleadingly, or only later in the text.
pub fn find_cause(text: &str, failed: &Diagnostic) -> Option<Diagnostic> {
    let is_syntax = failed.message.starts_with("not valid YAML");
    let mut lines = (1..=failed.at.line).zip(text_file::lines(text));
    lines.find_map(|(line, text)| {
        let is_key = |c: char| c.is_ascii_alphanumeric() || " -_:".contains(c);
        let (start, rest) = text.split_at(text.find(|c| !is_key(c))?);
        let is_layout = start.trim().is_empty() || start.ends_with([':', '-']);
        // JSON may be indented with tabs.
        let is_block = !rest.trim_start().starts_with(['"', '{', '}', '[', ']']);
        let why = match rest.chars().next()? {
            '`' if text.starts_with("```") => "this is a Markdown fence; remove the line",
            '\u{a0}' if is_layout => "this is a no-break space; type a plain one",
            '\t' if is_layout && is_block && is_syntax && line == failed.at.line => {
                "this is a tab, which YAML does not allow here; use spaces"
            }
            _ => return None,
        };
        let column = u32::try_from(start.len() + 1).ok()?;
        Some(Position::new(line, column).error(why))
    })
}

/// Trims no-break spaces as YAML does plain ones, and refuses a value that is not what it appears
/// to be. A `deny` rule with such a value would silently match nothing.
pub fn clean_values(node: &mut YamlNode, text: &str) -> Result<(), Diagnostic> {
    clean_under("", node, text)
}

fn clean_under(parent: &str, node: &mut YamlNode, text: &str) -> Result<(), Diagnostic> {
    match &mut node.kind {
        YamlValue::List(items) => {
            (items.iter_mut()).try_for_each(|item| clean_under(parent, item, text))
        }
        YamlValue::Map(entries) => entries.iter_mut().try_for_each(|(key, value)| {
            clean_values(key, text)?;
            match &key.kind {
                YamlValue::Text(name) if FREE_TEXT.contains(&(parent, name)) => Ok(()),
                YamlValue::Text(name) => clean_under(name, value, text),
                _ => clean_values(value, text),
            }
        }),
        YamlValue::Text(value) => {
            let written = text.get(node.bytes.clone()).unwrap_or_default();
            if let Some(c) = value
                .chars()
                .find(|&c| is_invisible(c) && written.contains(c))
            {
                let code = u32::from(c);
                let why = format!("this holds the invisible character U+{code:04X}; retype it");
                return Err(node.at.error(why));
            }
            if written.starts_with(CURLY_QUOTES) {
                let why = "these are curly quotes, which YAML takes for text; type straight ones";
                return Err(node.at.error(why));
            }
            if written == &**value {
                if written.contains("\u{a0}#") {
                    return Err(node
                        .at
                        .error("a no-break space stands before this comment; type a plain one"));
                }
                *value = written.trim_matches(['\u{a0}', ' ']).into();
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// The soft hyphen, zero-width spaces and marks of direction.
fn is_invisible(c: char) -> bool {
    matches!(
        c,
        '\u{ad}'
            | '\u{200b}'
            | '\u{200e}'..='\u{200f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{2069}'
            | '\u{feff}'
    )
}
