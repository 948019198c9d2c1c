//! The outcome of a dry run: its verdict, and the explanation that `explain` shows.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::Refusal;
use crate::policy::{Auth, Decision, Permit, Policy, RuleLocation};

pub struct DryRunOutcome(pub Result<Decision, Refusal>);

impl DryRunOutcome {
    pub fn verdict(&self) -> Verdict {
        match self.0.as_ref().map(Decision::permit) {
            Ok(permit) if permit.was_asked() => Verdict::Ask,
            Ok(permit) if permit.is_observed() => Verdict::Observe,
            Ok(_) => Verdict::Allow,
            Err(_) => Verdict::Deny,
        }
    }

    pub fn rule(&self) -> Option<&str> {
        match self.0.as_ref().map(Decision::permit) {
            Ok(permit) => permit.rule().map(|rule| &**rule),
            Err(refusal) => refusal.rule(),
        }
    }

    pub fn explain<'a>(&'a self, policy: &'a Policy, note: Option<String>) -> Explanation<'a> {
        let (permit, refusal) = (
            self.0.as_ref().ok().map(Decision::permit),
            self.0.as_ref().err(),
        );
        let service = permit.and_then(|permit| permit.service());
        let auth = permit.map(|permit| permit.auth());
        let own = self.rule().and_then(|name| policy.rule(name));
        let of_boundary = policy.boundaries().iter().find_map(|boundary| {
            Some((
                &*boundary.file,
                boundary.policy.as_ref()?.rule(self.rule()?)?,
            ))
        });
        let rule = own.or(of_boundary.map(|(_, rule)| rule));
        let (line, preset) = match rule.map(|rule| rule.location) {
            Some(RuleLocation::Line(line)) => (Some(line), None),
            Some(RuleLocation::Preset(name)) => (None, Some(name)),
            None => (None, None),
        };
        Explanation {
            verdict: self.verdict(),
            service: (service.map(|service| &*service.name)).or_else(|| refusal?.service()),
            rule: self.rule(),
            pattern: rule.map(|rule| rule.request.as_str()),
            line,
            preset,
            team: own.and_then(|rule| rule.service.team.as_deref()),
            boundary: of_boundary.map(|(file, _)| file.display().to_string()),
            deciders: (permit
                .iter()
                .flat_map(|it| it.deciders())
                .map(|it| &*it.name))
            .collect(),
            auth: auth.map(|auth| match auth {
                Auth::Inject => "inject",
                Auth::None => "none",
                Auth::Keep => "keep",
            }),
            secret: permit.and_then(Permit::credential).map(|c| &*c.label),
            status: refusal.map(|refusal| refusal.status().as_u16()),
            code: refusal.map(|refusal| refusal.code()),
            message: refusal.map(|refusal| refusal.message()),
            note,
        }
    }
}

/// The JSON of `keystile explain` and of `/v1/explain`.
#[derive(Serialize)]
pub struct Explanation<'a> {
    pub verdict: Verdict,
    pub service: Option<&'a str>,
    pub rule: Option<&'a str>,
    pub pattern: Option<&'a str>,
    pub line: Option<u32>,
    pub preset: Option<&'a str>,
    /// The included file, or the boundary, that `line` is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
    /// They must agree too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deciders: Vec<&'a str>,
    pub auth: Option<&'a str>,
    pub secret: Option<&'a str>,
    pub status: Option<u16>,
    pub code: Option<&'a str>,
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// A service lets the request out.
    Allow,
    /// The request waits for a person's approval.
    Ask,
    /// The request is refused, for whatever reason.
    Deny,
    /// No rule allows the request, and `unmatched: observe` lets it out.
    Observe,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
            Self::Observe => "observe",
        })
    }
}
