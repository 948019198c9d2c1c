//! Quotes the line of an error, with a caret, and without anything that could be a secret.

use std::collections::HashSet;

use crate::common::spanned::Position;
use crate::common::text_file;

/// Characters shown on either side of the caret.
const RADIUS: usize = 70;

/// On a line that contains one of these, or is nested under such a line, a value is masked unless
/// it is known to be harmless.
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

/// Keys whose values are rules, hosts or prose.
const TEXT_KEYS: &str = "allow also_allow ask deny request hosts block message services expect";
/// Keys whose values are one word each: a name, a path or an amount.
const WORD_KEYS: &str = "prefix header headers query body form json segment service region preset \
    file path field fields ttl per tokens requests concurrent upload spend secret_in profile \
    ca_file token_file client_cert client_key jwks_file may_set";
/// Keys under which the user chooses the keys, so that those say nothing about their values.
const OPEN_MAPS: &str = "secrets headers query data json form params claims";
const KEYWORDS: &str = "true false bearer basic inject keep none";

pub fn excerpt(text: &str, at: Position) -> Option<String> {
    let lines: Vec<_> = text_file::lines(text).take(at.line as usize).collect();
    let (line, above) = lines.split_last()?;
    if lines.len() != at.line as usize {
        return None;
    }
    let hidden = mask(line, &parents(line, above), &keys(text));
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

/// The lines that this one is nested under, outermost first.
fn parents<'a>(line: &str, above: &[&'a str]) -> Vec<&'a str> {
    // A list's items may have the indentation of their key.
    let indent = |line: &str| {
        let content = line.trim_start();
        line.len() - content.len() + usize::from(content.starts_with("- "))
    };
    let (mut depth, mut parents) = (indent(line), Vec::new());
    for &line in above.iter().rev() {
        let content = !line.trim().is_empty() && !line.trim_start().starts_with('#');
        if content && indent(line) < depth {
            depth = indent(line);
            parents.push(line);
        }
    }
    parents.reverse();
    parents
}

/// Every key in the file. Keys are always shown, so a value that repeats one hides nothing.
fn keys(text: &str) -> HashSet<&str> {
    let words = text.split(|c: char| c.is_whitespace() || "{,".contains(c));
    words.filter_map(|word| word.strip_suffix(':')).collect()
}

/// Masks values character for character, so that the caret still lines up.
fn mask(line: &str, parents: &[&str], keys: &HashSet<&str>) -> Vec<char> {
    let has_word = |line: &&str| {
        let line = line.to_lowercase();
        SENSITIVE.iter().any(|word| line.contains(word))
    };
    // A line that is neither a key nor a list item may come from another kind of file altogether.
    let is_yaml = line.contains(": ") || line.trim_start().starts_with("- ");
    let may_hold_login = line.contains('@');
    let is_sensitive = !is_yaml
        || may_hold_login
        || line.contains('?')
        || parents.iter().chain([&line]).any(has_word);
    let mut path = KeyPath::of_block(parents);
    let mut shows_harmless = is_yaml && !may_hold_login;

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
        shows_harmless &= !word.starts_with('#');
        let is_harmless = shows_harmless
            && (path.expects(word) || keys.contains(word) || is_among(KEYWORDS, word));
        let shown_bytes = match word.find('?') {
            _ if looks_random(word) => 0,
            _ if !is_sensitive || is_key || word == "-" => word.len(),
            _ if !is_harmless => 0,
            // What follows is a query.
            Some(at) => at + 1,
            None => word.len(),
        };
        shows_harmless &= !word.contains('?');
        path.advance(word, is_key, after.chars().next());
        shown.extend(piece.char_indices().map(|(offset, c)| match c {
            _ if (shown_bytes..word.len()).contains(&offset) => '*',
            '\t' => ' ',
            _ if c.is_ascii_graphic() || c.escape_debug().len() == 1 => c,
            _ => char::REPLACEMENT_CHARACTER,
        }));
    }
    shown
}

/// The keys that lead to a word of the line. It is a guess, since the line may not be valid YAML.
#[derive(Default)]
struct KeyPath<'a> {
    outer: Vec<&'a str>,
    key: &'a str,
    /// Words of this value, or of this item of a list.
    words: usize,
    in_list: bool,
}

impl<'a> KeyPath<'a> {
    fn of_block(parents: &[&'a str]) -> Self {
        // Only a line that ends in its key has the lines below for its value.
        let key = |line: &&'a str| {
            let content = line.trim().trim_start_matches("- ");
            content.strip_suffix(':').unwrap_or_default()
        };
        let outer = Vec::from_iter(parents.iter().map(key));
        Self {
            key: outer.last().copied().unwrap_or_default(),
            outer,
            ..Self::default()
        }
    }

    fn advance(&mut self, word: &'a str, is_key: bool, next: Option<char>) {
        match is_key {
            true => (self.key, self.words) = (word, 0),
            false => self.words += usize::from(!word.is_empty() && word != "-"),
        }
        match next {
            Some('{') => self.outer.push(std::mem::take(&mut self.key)),
            Some('}') => self.key = self.outer.pop().unwrap_or_default(),
            Some(c @ ('[' | ']')) => self.in_list = c == '[',
            Some(',') if self.in_list => self.words = 0,
            _ => {}
        }
    }

    /// Whether the word has the form of what its key takes, and that is no secret.
    fn expects(&self, word: &str) -> bool {
        let is_ordinary = |run: &str| {
            let all = |class: fn(&u8) -> bool| run.as_bytes().iter().all(class);
            run.len() <= 4
                || run.len() < 16 && (all(u8::is_ascii_alphabetic) || all(u8::is_ascii_digit))
        };
        let is_word = self.words == 0 && word.split(['-', '_', '.', '/', '~']).all(is_ordinary);
        let is_open_map = self.outer.last().is_some_and(|it| is_among(OPEN_MAPS, it));
        !is_open_map
            && (is_among(TEXT_KEYS, self.key)
                || is_word && is_among(WORD_KEYS, self.key)
                || is_word && self.key == "env" && word == word.to_ascii_uppercase())
    }
}

fn is_among(list: &str, word: &str) -> bool {
    (list.split(' ')).any(|listed| listed.eq_ignore_ascii_case(word))
}

/// Whether the text holds a long run of mixed characters, as keys and tokens do.
fn looks_random(text: &str) -> bool {
    let runs = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-+=".contains(c));
    runs.filter(|run| run.len() >= 16).any(|run| {
        let has = |class: fn(&u8) -> bool| run.as_bytes().iter().any(class);
        has(u8::is_ascii_digit) || (has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase))
    })
}
