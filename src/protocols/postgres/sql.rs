//! A statement as the audit log shows it: without its literals and comments.
//!
//! Where a literal ends depends on `standard_conforming_strings` and `client_encoding`. A statement
//! can change either, and the server reports that only after the next one may have been sent. So
//! they are not tracked: a text is read only if it splits the same way under all their values.

use squawk_lexer::{LiteralKind, TokenKind, tokenize};

/// Appends `sql` to `out`, with `?` for each literal and one space for comments and white space.
/// Returns false, and appends nothing, if it cannot be read with certainty.
pub fn redact(sql: &[u8], out: &mut String) -> bool {
    let start = out.len();
    let read = str::from_utf8(sql).ok().and_then(|sql| append(sql, out));
    if read.is_none() {
        out.truncate(start);
    }
    read.is_some()
}

fn append(mut rest: &str, out: &mut String) -> Option<()> {
    let (start, mut is_spaced) = (out.len(), false);
    // The lexer skips a byte order mark, which to the server is part of a name.
    (!rest.starts_with(squawk_lexer::BOM)).then_some(())?;
    for token in tokenize(rest) {
        let text;
        (text, rest) = rest.split_at_checked(token.len as usize)?;
        let shown = match token.kind {
            TokenKind::Whitespace
            | TokenKind::LineComment
            | TokenKind::BlockComment { terminated: true } => {
                is_spaced = out.len() > start;
                continue;
            }
            TokenKind::Literal { kind } if is_certain(kind, text) => "?",
            TokenKind::Ident if !may_absorb_next(text, rest) => text,
            TokenKind::QuotedIdent {
                terminated: true, ..
            } if !text.contains(char::is_control) => text,
            TokenKind::PositionalParam {
                trailing_junk_start,
            } if token.len > 1 && trailing_junk_start == token.len => text,
            TokenKind::Literal { .. }
            | TokenKind::Ident
            | TokenKind::QuotedIdent { .. }
            | TokenKind::PositionalParam { .. }
            | TokenKind::BlockComment { .. }
            | TokenKind::Unknown => return None,
            _ => text,
        };
        if std::mem::take(&mut is_spaced) {
            out.push(' ');
        }
        out.push_str(shown);
    }
    Some(())
}

fn is_certain(kind: LiteralKind, text: &str) -> bool {
    match kind {
        // Before version 15, the server reads letters after a number as the next token.
        LiteralKind::Int {
            empty_int,
            trailing_junk_start,
            ..
        } => !empty_int && trailing_junk_start as usize == text.len(),
        LiteralKind::Numeric {
            empty_exponent_start,
            trailing_junk_start,
        } => empty_exponent_start.is_none() && trailing_junk_start as usize == text.len(),
        LiteralKind::DollarQuotedString { terminated } => terminated,
        LiteralKind::EscStr { terminated } => terminated && !may_absorb_backslash(text),
        LiteralKind::Str { terminated }
        | LiteralKind::NationalStr { terminated }
        | LiteralKind::ByteStr { terminated }
        | LiteralKind::BitStr { terminated }
        | LiteralKind::UnicodeEscStr { terminated } => {
            terminated && !may_absorb_backslash(text) && !may_escape_quote(text)
        }
    }
}

/// Whether a quote would be escaped with `standard_conforming_strings` off.
fn may_escape_quote(literal: &str) -> bool {
    let mut bytes = literal.bytes();
    while bytes.any(|byte| byte == b'\\') {
        if bytes.next() == Some(b'\'') {
            return true;
        }
    }
    false
}

/// In SJIS, BIG5 and GBK, a character's second byte may be an ASCII backslash.
fn may_absorb_backslash(literal: &str) -> bool {
    let mut before = literal.split('\\');
    before.next_back();
    before.any(ends_outside_ascii)
}

/// Or any other byte from 0x40 on, and the name would then go on past it.
fn may_absorb_next(name: &str, rest: &str) -> bool {
    ends_outside_ascii(name) && rest.bytes().next().is_some_and(|next| next >= 0x40)
}

fn ends_outside_ascii(text: &str) -> bool {
    text.as_bytes().last().is_some_and(|last| !last.is_ascii())
}
