//! Reading and verifying the audit log. Input: a log. Only `fuzz/inputs/audit/genuine` was ever
//! signed with the key that the verifier trusts.

use std::fs;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use serde::de::IgnoredAny;

use super::input::{file, split, with_bom_and_crlf};
use crate::telemetry::audit::PublicKey;
use crate::telemetry::audit::reader::container_log::{is_only_diagnostic, without_prefix};
use crate::telemetry::audit::reader::verify::{LineLocation, Verifier};
use crate::telemetry::audit::reader::{LogReader, ParsedRecord};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz");

pub fn audit(input: &[u8]) -> Option<()> {
    let lines = lines(input);
    let forged = rechained(&lines);
    for partial in [false, true] {
        verify(&lines, partial);
        verify(&Vec::from_iter(forged.iter().map(Vec::as_slice)), partial);
    }

    let (records, skipped) = read(input)?;
    let mut unread = Vec::from_iter(lines.iter().map(|line| bare(line)));
    unread.retain(|line| !line.is_empty() && !is_only_diagnostic(line));
    for record in &records {
        if let Some(response) = &record.response {
            assert!(record.was_forwarded() && response.event == "response");
            assert_eq!(record.id, response.id);
        }
    }
    let responses = records.iter().filter_map(|it| it.response.as_deref());
    for record in records.iter().chain(responses) {
        serde_json::from_slice::<IgnoredAny>(&record.line).unwrap();
        let position = unread.iter().position(|line| *line == record.line);
        unread.remove(position.expect("a record came out twice"));
    }
    assert_eq!(unread.len() as u64, skipped, "a line was lost in silence");

    if input.is_ascii() {
        let (again, _) = read(&with_bom_and_crlf(input)).unwrap();
        let text = |record: ParsedRecord| (record.line, record.response.map(|it| it.line));
        let again = again.into_iter().map(text);
        assert!(again.eq(records.into_iter().map(text)));
    }
    Some(())
}

fn read(log: &[u8]) -> Option<(Vec<ParsedRecord>, u64)> {
    let (file, mut records) = (file(log), Vec::new());
    let mut logs = LogReader::open(&[file.path().into()]).unwrap();
    logs.hide_progress();
    let skipped = logs.read(|record| {
        records.push(record);
        Ok(())
    });
    Some((records, skipped.ok()?))
}

/// Whatever is said to be signed is an unbroken stretch of the genuine log.
fn verify(log: &[&[u8]], partial: bool) {
    let folder = Path::new(FOLDER);
    let genuine = fs::read(folder.join("inputs/audit/genuine")).unwrap();
    let genuine = lines(&genuine);
    let key = PublicKey::read(&folder.join("audit.pub")).unwrap();
    let mut verifier = Verifier::new(vec![key], partial);
    let mut records = Vec::new();
    let outcome = log.iter().try_for_each(|&line| {
        verifier.line(line, LineLocation { file: "", line: 0 })?;
        if verifier.summary.records > records.len() as u64 {
            records.push(signed_part(line));
        }
        Ok(())
    });
    if outcome.and_then(|()| verifier.finish()).is_err() {
        assert!(log != genuine, "the genuine log fails");
        return;
    }
    let signed = records.len() - verifier.summary.unsigned as usize;
    let genuine = Vec::from_iter(genuine.into_iter().map(signed_part));
    if !partial {
        assert_eq!(records[..signed], genuine[..signed]);
    } else if signed > 0 {
        let is_genuine = |run| genuine.windows(signed).any(|it| it == run);
        assert!(records.windows(signed).take(2).any(is_genuine));
    }
}

/// The lines with their hashes put right, as a forger who has read `docs/audit.md` would do.
fn rechained(lines: &[&[u8]]) -> Vec<Vec<u8>> {
    const HASH: &[u8] = br#","hash":""#;
    let mut hash = vec![0; 32];
    let link = |&line: &&[u8]| {
        let Some((hashed, _)) = split(line, HASH) else {
            return line.to_vec();
        };
        hash = digest(&SHA256, &[&hash, hashed].concat()).as_ref().into();
        [hashed, HASH, hex::encode(&hash).as_bytes(), b"\"}"].concat()
    };
    lines.iter().map(link).collect()
}

fn signed_part(line: &[u8]) -> &[u8] {
    split(line, br#","signature":""#).map_or(line, |(before, _)| before)
}

fn lines(log: &[u8]) -> Vec<&[u8]> {
    let log = log.strip_suffix(b"\n").unwrap_or(log);
    log.split(|&byte| byte == b'\n').collect()
}

fn bare(line: &[u8]) -> &[u8] {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    without_prefix(line).trim_ascii()
}
