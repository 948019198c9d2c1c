//! The pattern language: literal text, `*`, `**`, `{a,b}` and `${name}`.
//!
//! A parsed pattern is a list of alternatives, each a string of tokens. The wildcards are control
//! characters, which literal text cannot hold, so that a pattern can go through the same
//! normalisations as a path (`common::target::path`).

pub const STAR: char = '\x01';
pub const GLOBSTAR: char = '\x02';
/// Encloses a parameter's name.
pub const PARAM: char = '\x03';

const NEVER_CLOSED: &str = "a `{` is never closed; inside `[...]`, put the rule in quotes";
const MAX_NAME: usize = 64;
const MAX_LENGTH: usize = 4096;
const MAX_ALTERNATIVES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GlobSyntax {
    /// `*` stays within a segment.
    Path,
    /// `*` spans anything, and `\` makes the next character literal.
    Value,
}

pub fn parse(pattern: &str, syntax: GlobSyntax) -> Result<Vec<String>, String> {
    if pattern.len() > MAX_LENGTH {
        return Err(format!("a pattern may have at most {MAX_LENGTH} bytes"));
    }
    if pattern.contains(char::is_control) {
        return Err("a pattern cannot hold a control character".into());
    }
    let mut done = vec![String::new()];
    let mut group: Option<Vec<String>> = None;
    let mut run = String::new();
    let mut chars = pattern.chars().peekable();
    while let Some(c) = chars.next() {
        match (c, &mut group) {
            ('\\', _) if syntax == GlobSyntax::Value => {
                run.push(chars.next().ok_or("a final `\\` escapes nothing")?);
            }
            ('$', _) if chars.peek() == Some(&'{') => {
                let name: String = std::iter::from_fn(|| chars.next_if(|&c| c != '}'))
                    .skip(1)
                    .collect();
                chars.next().ok_or(NEVER_CLOSED)?;
                run.extend([PARAM].into_iter().chain(check_param_name(&name)?.chars()));
                run.push(PARAM);
            }
            ('*', _) => {
                let spans = chars.next_if_eq(&'*').is_some() || syntax == GlobSyntax::Value;
                run.push(if spans { GLOBSTAR } else { STAR });
            }
            ('{', None) => {
                done.iter_mut().for_each(|text| text.push_str(&run));
                run.clear();
                group = Some(Vec::new());
            }
            ('{', Some(_)) => return Err("`{...}` cannot be nested".into()),
            (',', Some(options)) => options.push(std::mem::take(&mut run)),
            ('}', Some(options)) => {
                options.push(std::mem::take(&mut run));
                done = product(&done, options)?;
                group = None;
            }
            ('}', None) => return Err("a `}` has no `{` before it".into()),
            _ => run.push(c),
        }
    }
    if group.is_some() {
        return Err(NEVER_CLOSED.into());
    }
    done.iter_mut().for_each(|text| text.push_str(&run));
    Ok(done)
}

/// Names are in lower case, so that folding a pattern leaves them as they are.
pub fn check_param_name(name: &str) -> Result<&str, &'static str> {
    let valid = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_';
    if name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.len() <= MAX_NAME
        && name.bytes().all(valid)
    {
        return Ok(name);
    }
    Err("a parameter's name starts with a letter and has up to 64 of `a-z`, `0-9` and `_`")
}

fn product(starts: &[String], options: &[String]) -> Result<Vec<String>, String> {
    if let [_] = options {
        return Err("`{...}` lists alternatives, as in `{a,b}`; for any value write `*`".into());
    }
    if starts.len() * options.len() > MAX_ALTERNATIVES {
        return Err(format!(
            "a pattern may spell out at most {MAX_ALTERNATIVES} alternatives; split the rule"
        ));
    }
    let joined = |start| options.iter().map(move |option| format!("{start}{option}"));
    Ok(starts.iter().flat_map(joined).collect())
}

/// Takes at most `tokens × text` steps. Common patterns take one pass and allocate nothing.
pub fn matches(tokens: &str, text: &str, syntax: GlobSyntax) -> bool {
    const ONE: u8 = STAR as u8;
    const MANY: u8 = GLOBSTAR as u8;
    let (mut tokens, mut text) = (tokens.as_bytes(), text.as_bytes());
    let path = syntax == GlobSyntax::Path;
    loop {
        match (tokens, text) {
            ([], _) => return text.is_empty(),
            ([MANY], _) => return true,
            ([b'/', MANY], _) if path => return matches!(text, [] | [b'/', ..]),
            ([ONE, rest @ ..], _) if matches!(rest, [] | [b'/', ..]) => {
                let end = memchr::memchr(b'/', text).unwrap_or(text.len());
                (tokens, text) = (rest, text.get(end..).unwrap_or_default());
            }
            ([ONE | MANY, ..] | [b'/', MANY, ..], _) => break,
            ([token, rest @ ..], [byte, after @ ..]) if token == byte => {
                (tokens, text) = (rest, after);
            }
            _ => return false,
        }
    }

    // `reach[i]`: the tokens so far can match the first `i` bytes.
    let mut reach = vec![false; text.len() + 1];
    if let Some(start) = reach.first_mut() {
        *start = true;
    }
    while let [token, rest @ ..] = tokens {
        // A whole `/**` segment may also match nothing.
        let optional = path && matches!(tokens, [b'/', MANY] | [b'/', MANY, b'/', ..]);
        tokens = rest.get(usize::from(optional)..).unwrap_or_default();
        let (mut carry, mut alive) = (false, false);
        for (here, next) in reach.iter_mut().zip(text.iter().map(Some).chain([None])) {
            let (was, slash) = (*here, next == Some(&b'/'));
            (*here, carry) = match *token {
                _ if optional => (was || carry, carry || (was && slash)),
                MANY => (was || carry, was || carry),
                ONE => (was || carry, (was || carry) && !slash),
                _ => (carry, was && next == Some(token)),
            };
            alive |= *here;
        }
        if !alive {
            return false;
        }
    }
    reach.last() == Some(&true)
}

/// Normalises what an origin may treat as equal: letter case, and `+` for a space.
pub fn fold(text: &str) -> String {
    let mut folded = String::with_capacity(text.len() + 1);
    let lower = |c: char| c.to_lowercase().next();
    for c in text.chars() {
        match c {
            '+' => folded.push(' '),
            _ if c.is_ascii() => folded.push(c.to_ascii_lowercase()),
            // Going through upper case maps `ı`, `ſ` and `ß` to ASCII.
            _ => folded.extend(lower(c).unwrap_or(c).to_uppercase().filter_map(lower)),
        }
    }
    folded
}
