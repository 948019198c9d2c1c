//! Reads what a client sends after its login, and finds the statements in it. It changes no byte.

use std::ops::Range;

use super::message::{self, HEADER, take_string, take_u32};
use crate::common::Refusal;

/// This much of a message is read. The rest streams, so a longer statement has no text in the log.
const MAX_READ: usize = 64 * 1024;
/// The server's own limits, for messages that carry data and for the others.
const MAX_LARGE: usize = (1 << 30) - 6;
const MAX_SMALL: usize = 10_000;
/// A batch ends once it has this many statements, or this many bytes of their messages.
const MAX_STATEMENTS: usize = 128;
const MAX_STATEMENT_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub struct FrontendReader {
    /// The bytes still to come of a message that streams.
    remaining: usize,
    statements: Vec<Statement>,
    is_terminated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StatementKind {
    Query,
    Parse,
    Bind,
    Execute,
    Call { function: u32 },
}

/// One message, or a Parse, Bind and Execute that follow each other and belong together. Its kind
/// is then that of the last. The ranges are positions in the bytes that were read.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    pub kind: StatementKind,
    /// `None` for a text that is too long to read, and for a message that has none.
    pub sql: Option<Range<usize>>,
    /// The length of the text, or of its message if that is too long to read.
    pub length: Option<usize>,
    /// The prepared statement.
    pub name: Option<Range<usize>>,
    pub portal: Option<Range<usize>>,
}

impl StatementKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Query => "query",
            Self::Parse => "parse",
            Self::Bind => "bind",
            Self::Execute => "execute",
            Self::Call { .. } => "call",
        }
    }

    pub fn executes(self) -> bool {
        !matches!(self, Self::Parse | Self::Bind)
    }
}

impl FrontendReader {
    /// Reads one batch from the start of `bytes`, and returns its length: zero if more must arrive.
    /// Those bytes may be sent once `statements` are recorded. The next call gets what follows them.
    /// With `one_execution`, no statement follows the first that runs.
    pub fn read(&mut self, bytes: &[u8], one_execution: bool) -> Result<usize, Refusal> {
        self.statements.clear();
        let (mut at, mut statement_bytes) = (self.skip(bytes.len()), 0);
        while self.remaining == 0 && !self.is_terminated {
            let (tag, length, statement) = match next_message(bytes, at) {
                Ok(Some(message)) => message,
                Ok(None) => break,
                // What came before it goes out first.
                Err(_) if at > 0 => break,
                Err(refusal) => return Err(refusal),
            };
            if let Some(statement) = statement {
                let has_run = (self.statements.last()).is_some_and(|last| last.kind.executes());
                if one_execution && has_run
                    || self.statements.len() >= MAX_STATEMENTS
                    || statement_bytes >= MAX_STATEMENT_BYTES
                {
                    break;
                }
                statement_bytes += length;
                self.add(statement, bytes);
            }
            self.is_terminated = tag == b'X';
            self.remaining = HEADER + length;
            at += self.skip(bytes.len() - at);
        }
        Ok(at)
    }

    pub fn statements(&self) -> &[Statement] {
        &self.statements
    }

    /// Whether the client has sent Terminate, after which nothing more is read.
    pub fn is_terminated(&self) -> bool {
        self.is_terminated
    }

    fn skip(&mut self, available: usize) -> usize {
        let skipped = self.remaining.min(available);
        self.remaining -= skipped;
        skipped
    }

    fn add(&mut self, next: Statement, bytes: &[u8]) {
        use StatementKind::{Bind, Execute, Parse};
        let text = |range: &Option<Range<usize>>| bytes.get(range.clone()?);
        let continues = |last: &&mut Statement| match (last.kind, next.kind) {
            (Parse, Bind) => text(&last.name) == text(&next.name),
            (Bind, Execute) => text(&last.portal) == text(&next.portal),
            _ => false,
        };
        match self.statements.last_mut().filter(continues) {
            Some(last) => (last.kind, last.portal) = (next.kind, next.portal),
            None => self.statements.push(next),
        }
    }
}

/// The type, body length and statement of the message at `at`, once enough of it has arrived.
fn next_message(
    bytes: &[u8],
    at: usize,
) -> Result<Option<(u8, usize, Option<Statement>)>, Refusal> {
    let Some((tag, length)) = bytes.get(at..).and_then(message::header) else {
        return Ok(None);
    };
    let (limit, why) = match tag {
        b'Q' | b'P' | b'B' | b'F' | b'd' => (MAX_LARGE, "a message is larger than 1 GiB"),
        b'E' | b'D' | b'C' | b'S' | b'H' | b'X' | b'c' | b'f' => {
            (MAX_SMALL, "a control message is larger than 10,000 bytes")
        }
        _ => return Err(Refusal::bad_request("it sent a message of an unknown type")),
    };
    let length =
        length.ok_or_else(|| Refusal::bad_request("a message has an impossible length"))?;
    if length > limit {
        return Err(Refusal::BodyTooLarge(why.into()));
    }
    if !matches!(tag, b'Q' | b'P' | b'B' | b'E' | b'F') {
        return Ok(Some((tag, length, None)));
    }
    let (start, end) = (at + HEADER, at + HEADER + length.min(MAX_READ));
    let Some(body) = bytes.get(start..end) else {
        return Ok(None);
    };
    let statement = statement(tag, body, end, length);
    let statement = statement.ok_or_else(|| Refusal::bad_request("it sent a malformed message"))?;
    Ok(Some((tag, length, Some(statement))))
}

/// `body` is what is read of a body of `length` bytes, and ends at position `end`.
fn statement(tag: u8, mut body: &[u8], end: usize, length: usize) -> Option<Statement> {
    let string = |body: &mut &[u8]| {
        let start = end - body.len();
        take_string(body).map(|text| start..start + text.len())
    };
    let (kind, portal, name) = match tag {
        b'Q' => (StatementKind::Query, None, None),
        b'P' => (StatementKind::Parse, None, Some(string(&mut body)?)),
        b'B' => {
            let portal = string(&mut body)?;
            (StatementKind::Bind, Some(portal), Some(string(&mut body)?))
        }
        b'E' => (StatementKind::Execute, Some(string(&mut body)?), None),
        _ => {
            let function = take_u32(&mut body)?;
            (StatementKind::Call { function }, None, None)
        }
    };
    let (sql, length) = match tag {
        b'Q' | b'P' => match string(&mut body) {
            Some(sql) if tag == b'Q' && sql.len() + 1 != length => return None,
            Some(sql) => (Some(sql.clone()), Some(sql.len())),
            None if length > MAX_READ => (None, Some(length)),
            None => return None,
        },
        _ => (None, None),
    };
    Some(Statement {
        kind,
        sql,
        length,
        name,
        portal,
    })
}
