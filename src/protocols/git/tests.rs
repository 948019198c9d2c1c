//! Tests of reading pushes, and of rules on refs.

use super::GitRequest::{BeforePush, Fetch, LfsUpload, Other};
use super::*;
use crate::common::Refusal;
use crate::protocols::BufferedBody;
use crate::protocols::testing::{JSON, gzip, headers, target};

const PUSH: &str = "POST /a.git/git-receive-pack";

fn git(request: &str, pairs: &[(&str, &str)], bytes: &[u8]) -> Result<GitRequest, Refusal> {
    let headers = headers(pairs);
    read(&target(request), &BufferedBody::new(&headers, bytes, 9999))
}

/// `A` and `Z` stand for an id and for the id of nothing.
fn packets(lines: &[&str], digits: usize) -> String {
    let packet = |line: &&str| {
        let line = line.replace('A', &"a".repeat(digits));
        let line = line.replace('Z', &"0".repeat(digits));
        format!("{:04x}{line}", line.len() + 4)
    };
    lines.iter().map(packet).collect::<String>() + "0000"
}

fn push(lines: &[&str], digits: usize) -> Option<Push> {
    Push::parse((packets(lines, digits) + "PACK").as_bytes()).ok()?
}

#[test]
fn endpoints_tell_reading_from_writing() {
    for (request, expected) in [
        ("GET /a.git/info/refs?service=git-upload-pack", Fetch),
        ("GET /a.git/info/refs", Fetch),
        ("GET /a.git/HEAD", Fetch),
        ("GET /a.git/objects/ab/cdef", Fetch),
        ("GET /a.git/info/refs?service=git-receive-pack", BeforePush),
        ("POST /a.git/info/lfs/locks/verify", BeforePush),
        ("POST /a.git/info/lfs/locks/7/unlock", LfsUpload),
        ("PUT /a.git/info/lfs/objects/abcd/12", LfsUpload),
        ("PUT /a.git/refs/heads/main", Other),
        ("GET /a.git/settings", Other),
    ] {
        assert_eq!(body_need(&target(request)), GitBodyNeed::Nothing);
        assert_eq!(git(request, &[], b""), Ok(expected), "{request}");
    }
    let typed = [("content-type", "application/x-git-upload-pack-request")];
    assert_eq!(git("POST /a.git/git-upload-pack", &typed, b""), Ok(Fetch));
    assert!(git("POST /files/git-upload-pack?content=x", &typed, b"").is_err());
    for request in [
        "POST /files/git-upload-pack",
        "GET /a.git/info/refs?service=git-upload-pack&service=git-receive-pack",
        "POST /a.git/git-upload-pack?service=git-receive-pack",
        "POST /a.git/git-receive-pack%3F/git-upload-pack",
        "POST /a.git/Git-Receive-Pack/",
    ] {
        assert!(git(request, &[], b"").is_err(), "{request}");
    }
}

#[test]
fn an_lfs_batch_is_judged_by_its_operation() {
    let request = "POST /a.git/info/lfs/objects/batch";
    let batch = |text: &str| git(request, &[JSON], text.as_bytes());
    assert_eq!(batch(r#"{"operation":"download"}"#), Ok(Fetch));
    assert_eq!(batch(r#"{"operation":"upload"}"#), Ok(LfsUpload));
    assert!(batch(r#"{"operation":"download","Operation":"upload"}"#).is_err());
}

#[test]
fn commands_are_read_plain_or_signed_with_either_hash() {
    let plain = [
        "shallow A\n",
        "Z A refs/a\0 report-status",
        "A A refs/b\n",
        "A Z refs/é",
    ];
    let signed = [
        "push-cert\0 report-status",
        "certificate version 0.1\n",
        "\n",
        "Z A refs/a\n",
        "A A refs/b\n",
        "A Z refs/é\n",
        "-----BEGIN PGP-----\n",
        "\n",
        "push-cert-end\n",
    ];
    for (lines, digits) in [(&plain[..], 40), (&plain, 64), (&signed, 40)] {
        let commands = push(lines, digits).unwrap().commands;
        let found: Vec<_> = commands.iter().map(|c| (&*c.name, c.change)).collect();
        let expected = [
            ("refs/a", RefChange::Create),
            ("refs/b", RefChange::FastForward),
            ("refs/é", RefChange::Delete),
        ];
        assert_eq!(found, expected);
    }
    let zipped = gzip(packets(&plain, 40).as_bytes());
    let read = git(PUSH, &[("content-encoding", "gzip")], &zipped);
    assert!(matches!(read, Ok(GitRequest::Push(_))));
}

#[test]
fn a_command_cannot_hide() {
    let cases: [&[&str]; 8] = [
        &["A A refs/heads/agent/../main"],
        &["A A main"],
        &["A A refs/a\nA A refs/b"],
        &["A A refs/a", "A A refs/b\0c"],
        &["A A refs/a", ""],
        &[
            "push-cert\0",
            "x\n\nA A refs/b\n",
            "\n",
            "A A refs/a\n",
            "-----BEGIN \n",
            "push-cert-end\n",
        ],
        &[
            "push-cert\0",
            "\n",
            "A A refs/a\n",
            "-----BEGIN \n",
            "A A refs/b\n",
            "push-cert-end\n",
        ],
        &["push-cert\0", "\n", "A A refs/a\n"],
    ];
    for lines in cases {
        assert_eq!(push(lines, 40), None, "{lines:?}");
    }
    assert_eq!(git(PUSH, &[], b"0000"), Ok(BeforePush));
    assert!(git(PUSH, &[], b"00000009hello").is_err());
}

#[test]
fn reading_stops_at_the_end_of_the_commands() {
    let commands = packets(&["shallow A", "Z A refs/a\0"], 40);
    let body = commands.clone() + "PACK";
    let mut progress = CommandScanner::default();
    let end = (0..body.len()).find(|&end| progress.has_all_commands(&body.as_bytes()[..end]));
    assert_eq!(end, Some(commands.len()));
    assert!(!CommandScanner::default().has_all_commands(b"0000"));
}

#[test]
fn the_refusal_uses_the_side_band_if_asked() {
    let refusal = |line| push(&[line], 40).unwrap().refusal("no\n");
    let report = "000eunpack ok\n0013ng refs/a no\\n\n0000";
    assert_eq!(refusal("A A refs/a\0 report-status"), report.as_bytes());
    let banded = format!("002a\x01{report}0000");
    assert_eq!(refusal("A A refs/a\0 side-band-64k"), banded.as_bytes());
}
