//! Fuzzes the GraphQL parser. Input: a request. The model reads a document by the specification's
//! tokens and by its brackets.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Map, Value, json};

use super::input::request;
use super::json;
use crate::protocols::BufferedBody;
use crate::protocols::graphql::{self, Operation, RootField};

type Tokens<'a> = &'a [&'a str];

pub fn graphql(input: &[u8]) -> Option<()> {
    let (target, headers, sent) = request(input)?;
    let body = BufferedBody::new(&headers, sent, 1 << 16);
    let operations = graphql::read(&target, &body).ok()?;
    let text = || str::from_utf8(body.content().unwrap()).unwrap();
    let value = if sent.is_empty() {
        let pairs = form_urlencoded::parse(target.query().unwrap().as_bytes());
        Map::from_iter(pairs.map(|(name, value)| (name.into(), value.into()))).into()
    } else if body.json().is_ok() {
        json::read(text())?
    } else {
        json!({ "query": text() })
    };
    assert_eq!(operations.len(), json::batch(&value).len());
    for (operation, request) in operations.iter().zip(json::batch(&value)) {
        let given = |key: &str| request[key].as_str().filter(|text| !text.is_empty());
        let Operation::Written { kind, fields } = operation else {
            assert_eq!(given("query"), None);
            continue;
        };
        let tokens = tokens(given("query").unwrap())?;
        let (word, expected) = root_fields(&tokens, given("operationName"))?;
        assert_eq!(format!("{kind:?}").to_lowercase(), word);
        let names = BTreeSet::from_iter(fields.iter().map(|field| &*field.name));
        assert_eq!(names, expected.iter().map(|(name, _)| *name).collect());
        for (name, arguments) in expected {
            let agrees = |field: &RootField| field.name == name && has(field, arguments, request);
            assert!(fields.iter().any(agrees), "{arguments:?} in {fields:?}");
        }
    }
    Some(())
}

/// Whether each argument that is a given variable, or is spelled as in JSON, has that value.
fn has(field: &RootField, mut arguments: Tokens, request: &Value) -> bool {
    let Some(read) = json::read(field.arguments().raw()) else {
        return true;
    };
    while let [name, ":", rest @ ..] = arguments {
        let expected;
        (expected, arguments) = match rest {
            ["$", variable, rest @ ..] => (request["variables"].get(*variable).cloned(), rest),
            ["[" | "{", ..] => (None, bracket(rest).map_or(&[][..], |(_, rest)| rest)),
            [value, rest @ ..] => (serde_json::from_str(value).ok(), rest),
            [] => break,
        };
        if expected.is_some_and(|value| read.get(*name) != Some(&value)) {
            return false;
        }
    }
    true
}

/// The picked operation's kind, and its root fields with their arguments.
fn root_fields<'a>(
    mut tokens: Tokens<'a>,
    wanted: Option<&str>,
) -> Option<(&'a str, Vec<(&'a str, Tokens<'a>)>)> {
    let (mut operations, mut fragments) = (Vec::new(), Vec::new());
    while !tokens.is_empty() {
        if tokens[0].starts_with('"') {
            tokens = &tokens[1..];
        }
        let (set, rest) = selection_set(tokens)?;
        match *tokens {
            ["fragment", name, ..] => fragments.push((name, set)),
            ["{", ..] => operations.push(("query", "", set)),
            [kind, name, ..] => operations.push((kind, name, set)),
            _ => return None,
        }
        tokens = rest;
    }
    operations.retain(|(_, name, _)| wanted.is_none_or(|wanted| wanted == *name));
    let [(kind, _, set)] = operations[..] else {
        panic!("no one operation is picked: {operations:?}");
    };

    let (mut sets, mut spread, mut fields) = (vec![set], HashSet::new(), Vec::new());
    while let Some(set) = sets.pop() {
        let rest = match set {
            [] => continue,
            ["...", "on" | "@" | "{", ..] => {
                let (inner, rest) = selection_set(set)?;
                sets.push(inner);
                rest
            }
            ["...", name, rest @ ..] => {
                let named = fragments.iter().filter(|(it, _)| it == name);
                sets.extend(named.map(|(_, set)| *set).filter(|_| spread.insert(name)));
                rest
            }
            ["@", _, rest @ ..] | [_, ":", rest @ ..] => rest,
            ["(" | "{", ..] => bracket(set)?.1,
            [name, rest @ ..] => {
                let arguments = bracket(rest).filter(|_| rest[0] == "(");
                fields.push((*name, arguments.unwrap_or_default().0));
                rest
            }
        };
        sets.push(rest);
    }
    Some((kind, fields))
}

/// The first `{...}` outside parentheses, and what follows it.
fn selection_set(mut tokens: Tokens<'_>) -> Option<(Tokens<'_>, Tokens<'_>)> {
    loop {
        tokens = match *tokens.first()? {
            "{" => return bracket(tokens),
            "(" => bracket(tokens)?.1,
            _ => &tokens[1..],
        };
    }
}

/// What lies within the bracket that starts `tokens`, and what follows it.
fn bracket(tokens: Tokens<'_>) -> Option<(Tokens<'_>, Tokens<'_>)> {
    let mut depth = 0;
    let end = tokens.iter().position(|&token| {
        depth += i32::from(matches!(token, "(" | "[" | "{"));
        depth -= i32::from(matches!(token, ")" | "]" | "}"));
        depth == 0
    })?;
    Some((tokens.get(1..end)?, &tokens[end + 1..]))
}

fn tokens(mut text: &str) -> Option<Vec<&str>> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let run = |goes_on: fn(char) -> bool| text.find(|c| !goes_on(c)).unwrap_or(text.len());
        let length = match first {
            '#' => run(|c| c != '\n' && c != '\r'),
            '"' => string(text.as_bytes())?,
            '.' => text.starts_with("...").then_some(3)?,
            '-' | '0'..='9' => run(|c| c.is_ascii_digit() || "+-.eE".contains(c)),
            '_' | 'a'..='z' | 'A'..='Z' => run(|c| c.is_ascii_alphanumeric() || c == '_'),
            _ => first.len_utf8(),
        };
        if !"#, \t\r\n\u{feff}".contains(first) {
            tokens.push(&text[..length]);
        }
        text = &text[length..];
    }
    Some(tokens)
}

/// The length of the string that starts `text`.
fn string(text: &[u8]) -> Option<usize> {
    let quotes = if text.starts_with(b"\"\"\"") { 3 } else { 1 };
    let mut at = quotes;
    loop {
        at += match (text.get(at..)?, quotes) {
            ([b'"', b'"', b'"', ..], 3) | ([b'"', ..], 1) => return Some(at + quotes),
            ([b'\\', b'"', b'"', b'"', ..], 3) => 4,
            ([b'\\', ..], 1) => 2,
            _ => 1,
        };
    }
}
