//! Policies are written as users write them, so these tests load them through `config`.

mod actions;
mod asking;
mod limits;
mod lookups;
mod properties;
mod remedies;
mod roles;
mod verdicts;

use http::HeaderMap;

use super::*;
use crate::common::{Params, Target};
use crate::config::{DryRun, PolicySource};
use crate::protocols::{BufferedBody, testing};

fn policy(yaml: &str) -> Policy {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, yaml).unwrap();
    let source = PolicySource::of_file(file.path());
    source.load().unwrap_or_else(|e| panic!("{e}")).policy
}

/// One service, `a`, on `a.test`, with a secret and the given keys.
fn service(keys: &str) -> Policy {
    policy(&format!(
        "secrets: {{ k: {{ env: K }} }}\nservices:\n  a: {{ hosts: a.test, secret: k, {keys} }}"
    ))
}

/// `request` is `METHOD URL` or `METHOD /path`, with each header after a ` | ` and the body after
/// ` << `. It may start with a role, its parameters and marks: `coder repo=app +billing > GET /x`.
fn decide(policy: &Policy, request: &str) -> Result<Permit, Refusal> {
    let (who, request) = request.split_once(" > ").unwrap_or(("", request));
    let (request, data) = request.split_once(" << ").unwrap_or((request, ""));
    let role = who.split(' ').next().unwrap();
    let params = who.split(' ').filter_map(|word| word.split_once('='));
    let params: &Params = &params.map(|(k, v)| (k.into(), v.into())).collect();
    let marks = who.split(' ').filter_map(|word| word.strip_prefix('+'));
    let marks: &Vec<_> = &marks.map(Arc::from).collect();
    let mut parts = request.split(" | ");
    let (method, url) = parts.next().unwrap().split_once(' ').unwrap();
    let pairs = parts.map(|header| header.split_once(": ").unwrap());
    let headers = testing::headers(&Vec::from_iter(pairs));
    let url = match url.starts_with('/') {
        true => format!("https://a.test{url}"),
        false => url.to_owned(),
    };
    let caller = Caller {
        marks,
        ..Caller::new(role, params)
    };
    let decision = if data.is_empty() {
        let target = Target::from_url(method, &url, &headers)?;
        let empty = BufferedBody::new(&headers, &[], 0);
        policy.judge(caller, &target, &headers, Some(&empty))?
    } else {
        let dry_run = DryRun::parse(method, &url, headers, data.into())?;
        dry_run.judge_as(policy, caller).0?
    };
    Ok(match decision {
        Decision::Permit(permit) => permit,
        Decision::Ask(ask) => ask.permit,
    })
}

/// Each line is a request, ` => `, and the allowing rule, `ask` and its rule, `observe` or the
/// refusal's code.
#[track_caller]
fn assert_verdicts(policy: &Policy, table: &str) {
    for line in table.trim().lines() {
        let (request, expected) = line.trim().split_once(" => ").unwrap();
        let verdict = match decide(policy, request) {
            Ok(permit) if permit.was_asked() => format!("ask {}", permit.rule().map_or("-", |r| r)),
            Ok(permit) => permit.rule().map_or("observe", |rule| rule).to_owned(),
            Err(refusal) => refusal.code().to_owned(),
        };
        assert_eq!(verdict, expected, "{request}");
    }
}
