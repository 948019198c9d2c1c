//! Tests of PostgreSQL's wire protocol.

use super::message::{self, encode};
use super::{DatabaseTarget, FrontendReader, StartupPacket, StatementKind, sql};
use crate::common::Refusal;

fn redact(text: &str) -> Option<String> {
    let mut out = String::new();
    sql::redact(text.as_bytes(), &mut out).then_some(out)
}

#[test]
fn literals_and_comments_are_left_out() {
    for (text, expected) in [
        ("select 'pw', 12, 1.5e3, $1", "select ?, ?, ?, $1"),
        ("select 'it''s pw' -- pw\n, \"Name\"", "select ? , \"Name\""),
        (
            r"select E'pw\'pw', U&'pw', x'1f', N'pw'",
            "select ?, ?, ?, ?",
        ),
        (
            "do $body$ pw $x$ pw $body$; select $$pw$$",
            "do ?; select ?",
        ),
        ("/* pw /* pw */ pw */ select\t1", "select ?"),
        (r"select 'C:\pw\\'", "select ?"),
        ("alter role app password 'pw'", "alter role app password ?"),
        ("select größe from t", "select größe from t"),
    ] {
        assert_eq!(redact(text).as_deref(), Some(expected), "{text}");
    }
}

#[test]
fn a_text_that_servers_split_in_different_ways_is_not_shown() {
    for text in [
        "select 'pw",
        "select $a$ pw",
        "select 1 /* pw",
        "select \"pw",
        // With `standard_conforming_strings` off, the literal goes on.
        r"select 'a\', pw, '",
        // In SJIS, the backslash is part of a character.
        r"select E'é\', pw, '",
        "select 1e'pw'",
        "select \"a\u{1b}[2J\"",
    ] {
        assert_eq!(redact(text), None, "{text}");
    }
    assert!(!sql::redact(b"select \xff", &mut String::new()));
}

fn kinds(reader: &FrontendReader) -> Vec<StatementKind> {
    reader.statements().iter().map(|it| it.kind).collect()
}

#[test]
fn parse_bind_and_execute_are_one_statement() {
    let bytes = [
        encode(b'P', b"\0select $1\0\0\0"),
        encode(b'B', b"\0\0\0\0\0\0\0\0"),
        encode(b'D', b"P\0"),
        encode(b'E', b"\0\0\0\0\0"),
        encode(b'S', b""),
        encode(b'Q', b"commit\0"),
    ]
    .concat();
    let mut reader = FrontendReader::default();
    assert_eq!(reader.read(&bytes, false), Ok(bytes.len()));
    assert_eq!(
        kinds(&reader),
        [StatementKind::Execute, StatementKind::Query]
    );
    let text = reader.statements()[0].sql.clone().unwrap();
    assert_eq!(&bytes[text], b"select $1");

    assert_eq!(reader.read(&bytes, true), Ok(bytes.len() - 12));
    assert_eq!(kinds(&reader), [StatementKind::Execute]);
}

#[test]
fn a_long_statement_streams_and_has_only_its_length() {
    let bytes = encode(b'Q', &[vec![b'a'; 100_000], vec![0]].concat());
    let mut reader = FrontendReader::default();
    assert_eq!(reader.read(&bytes[..60_000], false), Ok(0));
    assert_eq!(reader.read(&bytes[..70_000], false), Ok(70_000));
    let statement = &reader.statements()[0];
    assert_eq!((&statement.sql, statement.length), (&None, Some(100_001)));
    assert_eq!(reader.read(&bytes[70_000..], false), Ok(30_006));
    assert_eq!(kinds(&reader), []);
}

#[test]
fn malformed_and_oversized_messages_are_refused() {
    for (bytes, code) in [
        (&b"p\0\0\0\x05x"[..], "bad_request"),
        (b"Q\0\0\0\x03", "bad_request"),
        (b"Q\xff\xff\xff\xff", "bad_request"),
        (b"Q\0\0\0\x05x", "bad_request"),
        (b"Q\0\0\0\x08a\0b\0", "bad_request"),
        (b"Q\x7f\0\0\0", "too_large"),
        (b"S\0\x01\0\0", "too_large"),
    ] {
        let read = FrontendReader::default().read(bytes, false);
        assert_eq!(read.map_err(|it| it.code()), Err(code), "{bytes:?}");
    }
}

fn startup(parameters: &[(&str, &str)]) -> Result<(String, Vec<String>), Refusal> {
    let bytes = message::startup(parameters.iter().map(|(k, v)| (*k, v.as_bytes())));
    let Some((StartupPacket::Startup(startup), _)) = StartupPacket::parse(&bytes)? else {
        panic!("no startup packet");
    };
    let show = |(name, value): &(_, Vec<u8>)| format!("{name}={}", value.escape_ascii());
    Ok((
        startup.database,
        startup.settings.iter().map(show).collect(),
    ))
}

#[test]
fn a_startup_packet_names_one_database_and_no_other_identity() {
    let options = r"-c search_path=a\ b --statement-timeout=5";
    let read = startup(&[("user", "app"), ("TimeZone", "UTC"), ("options", options)]).unwrap();
    assert_eq!(read.0, "app");
    assert_eq!(
        read.1,
        ["search_path=a b", "statement_timeout=5", "TimeZone=UTC"]
    );

    let long = "a".repeat(64);
    for extra in [
        ("user", "other"),
        ("database", &long),
        ("replication", "database"),
        ("ROLE", "admin"),
        ("options", "-c session-authorization=admin"),
        ("options", "-F"),
    ] {
        assert!(startup(&[("user", "app"), extra]).is_err(), "{extra:?}");
    }
}

#[test]
fn a_url_gives_its_host_port_and_database() {
    let target = DatabaseTarget::from_url("postgresql://me@DB.test/a%20b?sslmode=require");
    assert_eq!(
        target.unwrap().unwrap().to_string(),
        "postgres://db.test:5432/a%20b"
    );
    assert!(
        DatabaseTarget::from_url("postgres://db.test")
            .unwrap()
            .is_err()
    );
    assert!(DatabaseTarget::from_url("https://db.test/a").is_none());
}
