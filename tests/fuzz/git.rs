//! Fuzzes the git parser. Input: a request.

use super::input::{request, split};
use super::model;
use crate::protocols::BufferedBody;
use crate::protocols::git::{self, CommandScanner, GitBodyNeed, GitRequest, Push, RefChange};

pub fn git(input: &[u8]) -> Option<()> {
    let (target, headers, sent) = request(input)?;
    let read = |bytes| git::read(&target, &BufferedBody::new(&headers, bytes, 1 << 16)).ok();
    let parsed = read(sent);

    // The gateway judges by no more of the body than it is told to read.
    let mut progress = CommandScanner::default();
    let mut starts = (0..=sent.len()).map(|length| &sent[..length]);
    let judged = match git::body_need(&target) {
        GitBodyNeed::Nothing => &[],
        GitBodyNeed::Commands => starts
            .find(|it| progress.has_all_commands(it))
            .unwrap_or(sent),
        GitBodyNeed::Whole => sent,
    };
    assert_eq!(read(judged), parsed);

    let parsed = parsed?;
    let paths = model::served(target.path());
    if target.method() == "POST" && paths.iter().any(|it| it.ends_with("/git-receive-pack")) {
        let body = BufferedBody::new(&headers, sent, 1 << 16);
        let expected = commands(body.content().unwrap());
        match &parsed {
            GitRequest::BeforePush => assert_eq!(expected, []),
            GitRequest::Push(push) => {
                let found = push.commands.iter().map(|it| (it.name.clone(), it.change));
                assert_eq!(expected, Vec::from_iter(found));
                check_refusal(push);
            }
            _ => panic!("a push passes for {parsed:?}"),
        }
    }
    Some(())
}

/// Every line before the flush that some server could take for a command.
fn commands(body: &[u8]) -> Vec<(String, RefChange)> {
    let packets = packets(body).0.into_iter();
    let texts = packets.map(|it| split(it, b"\0").map_or(it, |(before, _)| before));
    let lines = texts.flat_map(|text| str::from_utf8(text).unwrap().split('\n'));
    let is_id = |id: &str| matches!(id.len(), 40 | 64) && hex::decode(id).is_ok();
    let command = |line: &str| match Vec::from_iter(line.splitn(3, ' '))[..] {
        [old, new, name] if is_id(old) && is_id(new) => Some((
            name.into(),
            match [old, new].map(|id| id.trim_matches('0')) {
                [_, ""] => RefChange::Delete,
                ["", _] => RefChange::Create,
                _ if old.eq_ignore_ascii_case(new) => RefChange::FastForward,
                _ if name.to_ascii_lowercase().starts_with("refs/tags/") => RefChange::MoveTag,
                _ => RefChange::Force,
            },
        )),
        _ => None,
    };
    lines.filter_map(command).collect()
}

fn check_refusal(push: &Push) {
    let mut report = push.refusal("no\nway");
    if report[4] == 1 {
        let bands = packets(&report).0.into_iter();
        report = bands.flat_map(|band| &band[1..]).copied().collect();
    }
    let (lines, rest) = packets(&report);
    assert!(rest.is_empty() && lines.len() == push.commands.len() + 1);
    for (line, command) in lines[1..].iter().zip(&push.commands) {
        assert_eq!(*line, format!("ng {} no\\nway\n", command.name).as_bytes());
    }
}

/// The packets up to a flush, and what follows it.
fn packets(mut bytes: &[u8]) -> (Vec<&[u8]>, &[u8]) {
    let mut packets = Vec::new();
    loop {
        match usize::from_str_radix(str::from_utf8(&bytes[..4]).unwrap(), 16).unwrap() {
            0 => return (packets, &bytes[4..]),
            length => packets.push(&bytes.split_off(..length).unwrap()[4..]),
        }
    }
}
