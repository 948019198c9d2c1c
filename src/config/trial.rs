//! A request that is judged but never sent: what `explain` asks and what the policy's `tests` hold.

use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::error::{Fault, suggest};
use super::file;
use super::judgement::{Judgement, Verdict};
use super::yaml::At;
use crate::common::body::too_large;
use crate::common::refusal::Refusal;
use crate::common::sandbox::{ANONYMOUS, Params};
use crate::common::target::{Host, Target, parse_authority};
use crate::policy::{Admission, BodyNeed, Caller, Decision, Policy};
use crate::protocols::Body;

pub enum Trial {
    Request(Box<Target>, HeaderMap, Vec<u8>),
    Tunnel(Host, u16),
    /// Refused before any rule is consulted.
    Unreadable(Refusal),
}

impl Trial {
    /// An error is a mistake in what was typed, which must not pass for a verdict of `deny`.
    pub fn parse(
        method: &str,
        url: &str,
        mut headers: HeaderMap,
        data: Vec<u8>,
    ) -> Result<Self, Refusal> {
        let method = method.to_ascii_uppercase();
        if method == "CONNECT" {
            return match parse_authority(url) {
                Ok((host, Some(port))) => Ok(Self::Tunnel(host, port)),
                _ => Err(Refusal::BadRequest("CONNECT takes `HOST:PORT`".into())),
            };
        }
        match Target::from_url(&method, url, &headers) {
            Ok(target) => {
                let data = complete(&target, &mut headers, data)?;
                Ok(Self::Request(Box::new(target), headers, data))
            }
            Err(mistake @ Refusal::BadRequest(_)) => Err(mistake),
            Err(refusal) => Ok(Self::Unreadable(refusal)),
        }
    }

    pub fn judge(&self, policy: &Policy, persona: &Persona) -> Judgement {
        let caller = Caller {
            role: &persona.role,
            params: &persona.params,
            marks: &persona.marks,
        };
        self.judge_as(policy, caller)
    }

    pub fn judge_as(&self, policy: &Policy, caller: Caller) -> Judgement {
        Judgement(match self {
            Self::Request(target, headers, data) => {
                match decide(policy, caller, target, headers, data) {
                    // Nothing is sent, so the answer can be supposed.
                    Ok(Decision::Ask(question)) => Ok(question.approved()),
                    Ok(Decision::Permit(permit)) => Ok(permit),
                    Err(refusal) => Err(refusal),
                }
            }
            Self::Unreadable(refusal) => Err(refusal.clone()),
            Self::Tunnel(host, port) => match policy.admit(caller, host, *port) {
                Admission::Tunnel(permit) => Ok(permit),
                Admission::Refuse(refusal) => Err(refusal),
                Admission::Inspect => Err(Refusal::NoRule {
                    service: None,
                    why: "this is no opaque tunnel; each request inside it is judged".into(),
                }),
            },
        })
    }
}

/// The body is cut and bounded as the gateway does it.
fn decide(
    policy: &Policy,
    caller: Caller,
    target: &Target,
    headers: &HeaderMap,
    data: &[u8],
) -> Result<Decision, Refusal> {
    let body = match policy.needs_body(caller, target, headers) {
        Some(BodyNeed::Whole { max }) if data.len() > max => return Err(too_large(max)),
        Some(BodyNeed::Whole { max } | BodyNeed::GitCommands { max }) => {
            Some(Body::new(headers, data.get(..max).unwrap_or(data), max))
        }
        None => None,
    };
    policy.judge(caller, target, headers, body.as_ref())
}

/// Supplies what a client would: a media type, and git's framing for `push REF` and `delete REF`.
fn complete(target: &Target, headers: &mut HeaderMap, data: Vec<u8>) -> Result<Vec<u8>, Refusal> {
    if target.path().ends_with("/git-upload-pack") {
        let media_type = HeaderValue::from_static("application/x-git-upload-pack-request");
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
        let (new, name) = match line.trim().split_once(' ') {
            Some(("push", name)) => ("2", name),
            Some(("delete", name)) => ("0", name),
            _ => {
                let why =
                    "a push's data is `push REF` or `delete REF`, with commas between several";
                return Err(Refusal::BadRequest(why.into()));
            }
        };
        let command = format!("{} {} {name}", "1".repeat(40), new.repeat(40));
        framed += &format!("{:04x}{command}", command.len() + 4);
    }
    Ok((framed + "0000").into_bytes())
}

/// The sandbox that a trial is judged for.
pub struct Persona {
    role: String,
    params: Params,
    marks: Vec<Arc<str>>,
}

impl Persona {
    pub fn new(
        policy: &Policy,
        role: Option<&str>,
        params: Params,
        after: &[String],
    ) -> Result<Self, String> {
        let role = choose_role(policy, role)?;
        match policy.role(role) {
            Some(role) => role.check_params(&params)?,
            None if params.is_empty() => {}
            None => return Err("parameters belong to a role, and the policy has no `roles`".into()),
        }
        let role = role.to_owned();
        let names = || policy.services().iter().map(|service| &*service.name);
        if let Some(name) = after.iter().find(|name| !names().any(|n| n == *name)) {
            return Err(format!(
                "`after` names no service; {}",
                suggest(name, names())
            ));
        }
        let marks = after.iter().map(|name| name.as_str().into()).collect();
        Ok(Self {
            role,
            params,
            marks,
        })
    }
}

/// The role that a person means: the one that they name, or else the only one.
pub fn choose_role<'a>(policy: &'a Policy, name: Option<&str>) -> Result<&'a str, String> {
    let advice = |typed| suggest(typed, policy.roles().iter().map(|role| &*role.name));
    match (name, policy.roles()) {
        (None | Some(ANONYMOUS), []) => Ok(ANONYMOUS),
        (Some(_), []) => Err("a role is named, but the policy has no `roles`".into()),
        (None, [only]) => Ok(&only.name),
        (None, _) => Err(format!(
            "the policy has several roles, so name one; {}",
            advice("")
        )),
        (Some(name), _) => (policy.role(name).map(|role| &*role.name))
            .ok_or_else(|| format!("there is no such role; {}", advice(name))),
    }
}

/// An entry of the policy's `tests`.
pub struct Test {
    pub line: u32,
    pub request: String,
    pub trial: Trial,
    pub persona: Persona,
    pub expect: Verdict,
    pub rule: Option<String>,
}

impl Test {
    pub(super) fn compile(
        At { value: test, at }: At<file::Test>,
        policy: &Policy,
    ) -> Result<Self, Fault> {
        let mut headers = HeaderMap::new();
        for (name, value) in &test.headers.0 {
            let name = name.read(|name| name.parse::<HeaderName>())?;
            let value = value.read(|value| value.0.parse::<HeaderValue>())?;
            (headers.try_append(name, value)).map_err(|_| at.fault("too many headers"))?;
        }
        let (method, url) = test.request.read(|request| {
            (request.trim().split_once(char::is_whitespace))
                .ok_or("a test's request is a method and a URL: `GET https://api.example.com/v1`")
        })?;
        let data = match test.data {
            None => String::new(),
            Some(serde_json::Value::String(text)) => text,
            Some(structure) => structure.to_string(),
        };
        let after: Vec<_> = test
            .after
            .items
            .into_iter()
            .map(|name| name.value)
            .collect();
        let trial = (test.request)
            .read(|_| Trial::parse(method, url.trim(), headers, data.into_bytes()))?;
        let params = (test.params.0.into_iter()).map(|(name, text)| (name.value, text.0));
        let role = test.role.as_ref();
        let persona = Persona::new(
            policy,
            role.map(|role| role.as_str()),
            params.collect(),
            &after,
        )
        .map_err(|why| role.map_or(at, |role| role.at).fault(why))?;
        Ok(Self {
            persona,
            line: at.line,
            request: test.request.value,
            trial,
            expect: test.expect,
            rule: test.rule,
        })
    }

    pub fn accepts(&self, judgement: &Judgement) -> bool {
        judgement.verdict() == self.expect
            && (self.rule.as_deref()).is_none_or(|rule| judgement.rule() == Some(rule))
    }
}
