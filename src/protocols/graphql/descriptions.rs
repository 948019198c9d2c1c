//! Since September 2025, an operation, a fragment or a variable may have a description. It has no
//! effect on execution, and apollo-parser does not accept it yet.

use std::borrow::Cow;

use apollo_parser::{Lexer, Token, TokenKind};

const DEFINITIONS: [&str; 4] = ["query", "mutation", "subscription", "fragment"];

/// Overwrites descriptions with spaces, so that the positions in errors stay right.
pub fn blank_descriptions(text: &str, max_tokens: usize) -> Cow<'_, str> {
    let mut blanked = Cow::Borrowed(text);
    if !text.contains('"') {
        return blanked;
    }
    let is_significant = |token: &Token| {
        !matches!(
            token.kind(),
            TokenKind::Whitespace | TokenKind::Comment | TokenKind::Comma
        )
    };
    // The parser meets the same error, and reports it.
    let tokens = Lexer::new(text)
        .with_limit(max_tokens)
        .map_while(Result::ok);
    let mut tokens = tokens.filter(is_significant).peekable();
    let (mut open, mut previous) = (Vec::new(), "");
    while let Some(token) = tokens.next() {
        let next = tokens.peek().map_or("", Token::data);
        let is_description = token.kind() == TokenKind::StringValue
            && match open.as_slice() {
                [] => DEFINITIONS.contains(&next),
                ["("] => next == "$" && !matches!(previous, "=" | ":"),
                _ => false,
            };
        previous = token.data();
        match previous {
            "(" | "[" | "{" => open.push(previous),
            ")" | "]" | "}" => drop(open.pop()),
            _ if is_description => {
                let span = token.index()..token.index() + previous.len();
                (blanked.to_mut()).replace_range(span, &" ".repeat(previous.len()));
            }
            _ => {}
        }
    }
    blanked
}
