//! Fuzzes the PostgreSQL parsers. Input: a line that names the part (`startup`, `client`, `server`
//! or `sql`), a line of piece sizes, and the bytes.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::input::{holds, line, pieces, text_line};
use crate::common::Secret;
use crate::protocols::postgres::{BackendMasker, FrontendReader, StartupPacket, message, sql};
use crate::scan::mask::{Masker, SecretPatterns};

const PASSWORD: &str = "pg-password-1";

pub fn postgres(mut input: &[u8]) -> Option<()> {
    let (part, sizes) = (text_line(&mut input)?, line(&mut input)?);
    match part {
        "startup" => startup(input),
        "client" => client(input, sizes),
        "server" => server(input, sizes),
        "sql" => statement(input),
        _ => None,
    }
}

/// The packet that the gateway writes from a client's says the same, and names no other identity.
fn startup(bytes: &[u8]) -> Option<()> {
    let (StartupPacket::Startup(read), _) = StartupPacket::parse(bytes).ok()?? else {
        return Some(());
    };
    let own = [
        ("user", &b"own"[..]),
        ("database", read.database.as_bytes()),
    ];
    let settings = read
        .settings
        .iter()
        .map(|(name, value)| (&**name, &**value));
    let written = message::startup(own.into_iter().chain(settings));
    let strings = Vec::from_iter(written[8..].split(|&byte| byte == 0));
    assert_eq!(strings.len(), 2 * (2 + read.settings.len()) + 2);
    for name in strings[4..strings.len() - 2].iter().step_by(2) {
        let name = str::from_utf8(name).unwrap().to_lowercase();
        let reserved = ["", "user", "database", "options", "replication", "role"];
        assert!(!reserved.contains(&&*name) && name != "session_authorization");
    }
    Some(())
}

/// The whole messages at the start of `bytes`, as a server frames them.
fn messages(mut bytes: &[u8]) -> Vec<(u8, &[u8])> {
    let mut messages = Vec::new();
    while let [tag, a, b, c, d, ..] = *bytes
        && let Some(body) = bytes.get(5..1 + u32::from_be_bytes([a, b, c, d]) as usize)
    {
        messages.push((tag, body));
        bytes = &bytes[5 + body.len()..];
    }
    messages
}

/// However the bytes arrive, each text and execution that a server gets was reported before.
fn client(bytes: &[u8], sizes: &[u8]) -> Option<()> {
    (bytes.len() < 1 << 16).then_some(())?;
    let mut reader = FrontendReader::default();
    let (mut unread, mut sent, mut texts) = (Vec::new(), Vec::new(), Vec::new());
    let (mut executions, mut is_refused) = (0, false);
    'session: for piece in pieces(bytes, sizes) {
        unread.extend_from_slice(&piece);
        loop {
            let length = match reader.read(&unread, sizes.len() % 2 == 1) {
                Ok(0) => break,
                Ok(length) => length,
                Err(_) => {
                    is_refused = true;
                    break 'session;
                }
            };
            for statement in reader.statements() {
                executions += usize::from(statement.kind.executes());
                texts.extend(statement.sql.clone().map(|text| unread[text].to_vec()));
            }
            sent.extend(unread.drain(..length));
        }
    }
    let received = messages(&sent);
    let expected = received.iter().filter_map(|(tag, body)| {
        let mut strings = body.split(|&byte| byte == 0);
        strings.nth(b"QP".iter().position(|it| it == tag)?)
    });
    // Of a message that streams, the server may have only the start.
    if received.iter().map(|it| 5 + it.1.len()).sum::<usize>() == sent.len() {
        assert_eq!(texts, Vec::from_iter(expected));
        let run = received.iter().filter(|(tag, _)| b"QEF".contains(tag));
        assert_eq!(executions, run.count());
    }
    (!is_refused).then_some(())
}

/// The framing stays, only stars are written, and no message keeps the password.
fn server(bytes: &[u8], sizes: &[u8]) -> Option<()> {
    let patterns = SecretPatterns::new(&[Secret::new(PASSWORD)]);
    let masker = Masker::from_iter([Arc::new(ArcSwap::from_pointee(patterns))]);
    let mut masker = BackendMasker::new(masker, Arc::default());
    let (mut held, mut out) = (Vec::new(), Vec::new());
    for piece in pieces(bytes, sizes) {
        held.extend_from_slice(&piece);
        let length = masker.mask(&mut held).ok()?;
        out.extend(held.drain(..length));
    }
    assert!(
        out.iter()
            .zip(bytes)
            .all(|(new, old)| new == old || *new == b'*')
    );
    let (before, after) = (messages(bytes), messages(&out));
    assert_eq!(before.len(), after.len());
    for ((tag, old), (new_tag, new)) in before.into_iter().zip(after) {
        assert_eq!((tag, old.len()), (new_tag, new.len()));
        assert!(!holds(new, PASSWORD));
    }
    Some(())
}

/// What is shown has no quote or comment left, apart from those of quoted names.
fn statement(text: &[u8]) -> Option<()> {
    let mut shown = String::new();
    sql::redact(text, &mut shown).then_some(())?;
    for outside_names in shown.split('"').step_by(2) {
        assert!(
            ["'", "--", "/*"]
                .iter()
                .all(|it| !outside_names.contains(it))
        );
    }
    Some(())
}
