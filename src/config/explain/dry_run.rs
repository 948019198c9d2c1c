//! Judges a request without sending it, and fills in what a real client would add.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};

use super::DryRunSandbox;
use super::outcome::DryRunOutcome;
use crate::common::body::too_large;
use crate::common::{Host, Refusal, Target, parse_authority};
use crate::policy::{BodyNeed, Caller, ConnectDecision, Decision, Policy};
use crate::protocols::BufferedBody;
use crate::protocols::postgres::DatabaseTarget;

pub enum DryRun {
    Request(Box<Target>, HeaderMap, Vec<u8>),
    Tunnel(Host, u16),
    Database(DatabaseTarget),
    /// Refused before any rule is consulted.
    Unreadable(Refusal),
}

impl DryRun {
    /// An error means a mistyped request, which must not be reported as a verdict of `deny`.
    pub fn parse(
        method: &str,
        url: &str,
        mut headers: HeaderMap,
        data: Vec<u8>,
    ) -> Result<Self, Refusal> {
        let method = method.to_ascii_uppercase();
        if method == "CONNECT" {
            if let Some(target) = DatabaseTarget::from_url(url) {
                return target.map(Self::Database);
            }
            return match parse_authority(url) {
                Ok((host, Some(port))) => Ok(Self::Tunnel(host, port)),
                _ => Err(Refusal::BadRequest("CONNECT takes `HOST:PORT`".into())),
            };
        }
        match Target::from_url(&method, url, &headers) {
            Ok(target) => {
                let data = add_client_defaults(&target, &mut headers, data)?;
                Ok(Self::Request(Box::new(target), headers, data))
            }
            Err(mistake @ Refusal::BadRequest(_)) => Err(mistake),
            Err(refusal) => Ok(Self::Unreadable(refusal)),
        }
    }

    pub fn judge(&self, policy: &Policy, sandbox: &DryRunSandbox) -> DryRunOutcome {
        self.judge_as(policy, sandbox.caller())
    }

    /// What the agent's refusal cannot say, since it names other roles' services.
    pub fn note(&self, policy: &Policy, sandbox: &DryRunSandbox) -> Option<String> {
        let (host, port) = match self {
            Self::Request(target, ..) => (&target.origin().host, target.origin().port),
            Self::Tunnel(host, port) => (host, *port),
            Self::Database(_) | Self::Unreadable(_) => return None,
        };
        policy.explain_catch_all(sandbox.caller().role, host, port)
    }

    pub fn judge_as(&self, policy: &Policy, caller: Caller) -> DryRunOutcome {
        DryRunOutcome(match self {
            Self::Request(target, headers, data) => decide(policy, caller, target, headers, data),
            Self::Unreadable(refusal) => Err(refusal.clone()),
            Self::Database(target) => policy.judge_database(caller, target).map(Decision::Permit),
            Self::Tunnel(host, port) => match policy.admit(caller, host, *port) {
                ConnectDecision::Tunnel(permit) => Ok(Decision::Permit(permit)),
                ConnectDecision::Refuse(refusal) => Err(refusal),
                ConnectDecision::Postgres => Err(Refusal::NoRule {
                    service: None,
                    why: "this is no opaque tunnel; name a database, as in \
                          `CONNECT postgres://HOST:PORT/DATABASE`"
                        .into(),
                }),
                ConnectDecision::Inspect => Err(Refusal::NoRule {
                    service: None,
                    why: "this is no opaque tunnel; each request inside it is judged".into(),
                }),
            },
        })
    }
}

/// Truncates and limits the body as the gateway does.
fn decide(
    policy: &Policy,
    caller: Caller,
    target: &Target,
    headers: &HeaderMap,
    data: &[u8],
) -> Result<Decision, Refusal> {
    let body =
        match policy.needs_body(caller, target, headers) {
            Some(BodyNeed::Whole { max }) if data.len() > max => return Err(too_large(max)),
            Some(BodyNeed::Whole { max } | BodyNeed::GitCommands { max }) => Some(
                BufferedBody::new(headers, data.get(..max).unwrap_or(data), max),
            ),
            None => None,
        };
    policy.judge(caller, target, headers, body.as_ref())
}

/// Adds what a client would: a media type, and git's framing for `push REF` and the like.
fn add_client_defaults(
    target: &Target,
    headers: &mut HeaderMap,
    data: Vec<u8>,
) -> Result<Vec<u8>, Refusal> {
    let fetch_type = match target.path().rsplit('/').next() {
        Some("git-upload-pack") => Some("application/x-git-upload-pack-request"),
        Some("git-upload-archive") => Some("application/x-git-upload-archive-request"),
        _ => None,
    };
    if let Some(media_type) = fetch_type.map(HeaderValue::from_static) {
        headers.entry(CONTENT_TYPE).or_insert(media_type);
    }
    let Some(first) = data.trim_ascii_start().first() else {
        return Ok(data);
    };
    let is_push = target.path().ends_with("/git-receive-pack");
    let media_type = match first {
        _ if is_push => "application/x-git-receive-pack-request",
        b'{' | b'[' => "application/json",
        _ => "application/x-www-form-urlencoded",
    };
    (headers.entry(CONTENT_TYPE)).or_insert(HeaderValue::from_static(media_type));
    if !is_push || first.is_ascii_digit() {
        return Ok(data);
    }
    let mut framed = String::new();
    for line in String::from_utf8_lossy(&data).trim().split([',', '\n']) {
        // Rules treat a fast-forward as they do a new ref, which needs no proof.
        let (old, new, name) = match line.trim().split_once(' ') {
            Some(("push", name)) => ("0", "2", name),
            Some(("force", name)) => ("1", "2", name),
            Some(("delete", name)) => ("1", "0", name),
            _ => {
                let why = "a push's data is `push REF`, `force REF` or `delete REF`, with commas between several";
                return Err(Refusal::BadRequest(why.into()));
            }
        };
        let command = format!("{} {} {name}", old.repeat(40), new.repeat(40));
        framed += &format!("{:04x}{command}", command.len() + 4);
    }
    Ok((framed + "0000").into_bytes())
}
