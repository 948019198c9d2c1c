//! A request that is judged but never sent: what `explain` asks and what the policy's `tests` hold.

use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::Fault;
use super::file;
use super::yaml::At;
use crate::policy::{Admission, Permit, Policy};
use crate::refusal::Refusal;
use crate::target::{Host, Target, parse_authority};

pub enum Trial {
    Request(Box<Target>, HeaderMap),
    Tunnel(Host, u16),
    /// Refused before any rule is consulted.
    Unreadable(Refusal),
}

impl Trial {
    /// An error is a mistake in what was typed, which must not pass for a verdict of `deny`.
    pub fn parse(method: &str, url: &str, headers: HeaderMap) -> Result<Self, Refusal> {
        let method = method.to_ascii_uppercase();
        if method == "CONNECT" {
            return match parse_authority(url) {
                Ok((host, Some(port))) => Ok(Self::Tunnel(host, port)),
                _ => Err(Refusal::BadRequest("CONNECT takes `HOST:PORT`".into())),
            };
        }
        match Target::from_url(&method, url, &headers) {
            Ok(target) => Ok(Self::Request(Box::new(target), headers)),
            Err(mistake @ Refusal::BadRequest(_)) => Err(mistake),
            Err(refusal) => Ok(Self::Unreadable(refusal)),
        }
    }

    pub fn judge(&self, policy: &Policy) -> Judgement {
        Judgement(match self {
            Self::Request(target, headers) => policy.decide(target, headers),
            Self::Unreadable(refusal) => Err(refusal.clone()),
            Self::Tunnel(host, port) => match policy.admit(host, *port) {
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

pub struct Judgement(pub Result<Permit, Refusal>);

impl Judgement {
    pub fn verdict(&self) -> Verdict {
        match &self.0 {
            Ok(permit) if permit.is_observed() => Verdict::Observe,
            Ok(_) => Verdict::Allow,
            Err(_) => Verdict::Deny,
        }
    }

    pub fn rule(&self) -> Option<&str> {
        match &self.0 {
            Ok(permit) => permit.rule().map(|rule| &**rule),
            Err(refusal) => refusal.rule(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// A service lets the request out.
    Allow,
    /// The request is refused, for whatever reason.
    Deny,
    /// No service lists the host, and `unmatched: observe` lets the request out.
    Observe,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Observe => "observe",
        })
    }
}

/// An entry of the policy's `tests`.
pub struct Test {
    pub line: u32,
    pub request: String,
    pub trial: Trial,
    pub expect: Verdict,
    pub rule: Option<String>,
}

impl Test {
    pub(super) fn compile(At { value: test, at }: At<file::Test>) -> Result<Self, Fault> {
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
        let trial = (test.request).read(|_| Trial::parse(method, url.trim(), headers))?;
        Ok(Self {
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
