//! Judges one logged request again, as far as the log tells what it was.

use std::collections::HashMap;
use std::sync::Arc;

use http::HeaderMap;
use serde::Deserialize;

use crate::common::{ANONYMOUS, Host, Params, Refusal, Target};
use crate::config::{DryRun, DryRunOutcome, Verdict};
use crate::policy::{Caller, ConnectDecision, LoggedVerdict, Policy, RuleKind};
use crate::protocols::postgres;
use crate::proxy::INTERNAL_HOST;
use crate::telemetry::audit::MAX_PATH;
use crate::telemetry::audit::reader::ParsedRecord;

/// The refusals that come from the rules.
const BY_RULES: [&str; 4] = ["no_rule", "denied", "http_only", "ambiguous_path"];
/// What a masked secret leaves in a path.
const MASKED: &str = "********";

pub enum Replayed {
    /// It was refused before any rule was read, or for a reason that no rule changes.
    NotByRules,
    Same,
    Changed {
        old: Verdict,
        new: Verdict,
        rule: Option<String>,
    },
    Unknown(&'static str),
}

pub struct Replayer<'a> {
    policy: &'a Policy,
    /// By id. Only those that have parameters or ancestors.
    sandboxes: HashMap<String, LoggedSandbox>,
    roles: HashMap<String, Arc<str>>,
}

#[derive(Default)]
struct LoggedSandbox {
    params: Params,
    /// `None` if the log lacks one of them.
    ancestors: Option<Vec<Arc<str>>>,
}

#[derive(Deserialize)]
struct SandboxEvent {
    params: Params,
}

impl<'a> Replayer<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        Self {
            policy,
            sandboxes: HashMap::new(),
            roles: HashMap::new(),
        }
    }

    pub fn note_sandbox(&mut self, record: &ParsedRecord) {
        let event = serde_json::from_slice::<SandboxEvent>(&record.line);
        let (Some(id), Some(role), Ok(event)) = (&record.sandbox_id, &record.role, event) else {
            return;
        };
        let ancestors = self.ancestors(record);
        if self
            .policy
            .role(role)
            .is_none_or(|role| !role.children.is_empty())
        {
            self.roles.insert(id.clone(), role.as_str().into());
        }
        if !event.params.is_empty() || record.parent_id.is_some() {
            self.sandboxes.insert(
                id.clone(),
                LoggedSandbox {
                    params: event.params,
                    ancestors,
                },
            );
        }
    }

    pub fn judge(&self, record: &ParsedRecord) -> Replayed {
        let Some(old) = old_verdict(record) else {
            return Replayed::NotByRules;
        };
        let outcome = match self.judge_again(record) {
            LoggedVerdict::Known(verdict) => DryRunOutcome(verdict),
            LoggedVerdict::Unknown(why) => return Replayed::Unknown(why),
        };
        let new = outcome.verdict();
        match (old == new, self.other_cause(record)) {
            (true, _) => Replayed::Same,
            (false, Some(why)) => Replayed::Unknown(why),
            (false, None) => {
                let rule = outcome.rule().or(record.rule.as_deref()).map(str::to_owned);
                Replayed::Changed { old, new, rule }
            }
        }
    }

    fn ancestors(&self, record: &ParsedRecord) -> Option<Vec<Arc<str>>> {
        let Some(parent) = &record.parent_id else {
            return Some(Vec::new());
        };
        let further = self
            .sandboxes
            .get(parent)
            .map_or(Some(&[][..]), |it| it.ancestors.as_deref());
        Some([std::slice::from_ref(self.roles.get(parent)?), further?].concat())
    }

    fn judge_again(&self, record: &ParsedRecord) -> LoggedVerdict {
        let role = record.role.as_deref().unwrap_or(ANONYMOUS);
        let known = (record.sandbox_id.as_ref()).and_then(|id| self.sandboxes.get(id));
        let Some(ancestors) = self.ancestors(record) else {
            return LoggedVerdict::Unknown("the log lacks the sandbox's ancestors");
        };
        let roles = ancestors.iter().map(|it| &**it).chain([role]);
        let needed = roles
            .filter_map(|it| self.policy.role(it))
            .flat_map(|it| &it.params);
        let made_up = Params::from_iter(needed.map(|name| (name.clone(), "unknown".into())));
        let caller = Caller {
            ancestors: &ancestors,
            ..Caller::new(role, known.map_or(&made_up, |it| &it.params))
        };
        match request(record) {
            Ok(DryRun::Request(target, ..)) => {
                self.policy.judge_logged(caller, known.is_some(), &target)
            }
            Ok(DryRun::Tunnel(host, port))
                if record.code.is_some()
                    && matches!(
                        self.policy.admit(caller, &host, port),
                        ConnectDecision::Inspect | ConnectDecision::Postgres
                    ) =>
            {
                LoggedVerdict::Unknown(
                    "the connection would open, and the log lacks what it would carry",
                )
            }
            Ok(other) => LoggedVerdict::Known(other.judge_as(self.policy, caller).0),
            Err(why) => LoggedVerdict::Unknown(why),
        }
    }

    /// Why a logged refusal may come again although the rules would not give it.
    fn other_cause(&self, record: &ParsedRecord) -> Option<&'static str> {
        let rule = record.rule.as_deref().unwrap_or_default();
        let grants = |policy: &Policy| {
            policy
                .rule(rule)
                .is_some_and(|it| it.effect.kind() != RuleKind::Deny)
        };
        let is_check = rule.ends_with(".vendor_fetch") || rule.ends_with(".mask_fields");
        match record.code.as_deref()? {
            "blocked" => Some("it was blocked, perhaps by `keystile block`"),
            "ambiguous_path" => Some("a header may have given it a second path"),
            "denied" if is_check => Some("a service's check refused its body"),
            // A name such as `deny[0]` cannot have passed to a rule that grants.
            "denied" if self.policy.and_boundaries().any(grants) => {
                Some("a budget may have refused its body")
            }
            _ => None,
        }
    }
}

fn old_verdict(record: &ParsedRecord) -> Option<Verdict> {
    let code = record.code.as_deref().unwrap_or_default();
    match record.verdict.as_deref()? {
        _ if record.host.as_deref() == Some(INTERNAL_HOST) || record.push_id.is_some() => None,
        "allow" => Some(Verdict::Allow),
        "observe" => Some(Verdict::Observe),
        "ask" => Some(Verdict::Ask),
        _ => (code == "blocked" || BY_RULES.contains(&code)).then_some(Verdict::Deny),
    }
}

fn request(record: &ParsedRecord) -> Result<DryRun, &'static str> {
    let incomplete = "the log lacks its host or path, or holds them masked or cut short";
    let (host, port) = record.host.as_deref().zip(record.port).ok_or(incomplete)?;
    let host = Host::parse(host).map_err(|_| incomplete)?;
    let Some(scheme) = record.scheme.as_deref() else {
        return Ok(DryRun::Tunnel(host, port));
    };
    // A cut falls before a character, of up to four bytes.
    let path =
        (record.path.as_deref()).filter(|it| it.len() + 4 <= MAX_PATH && !it.contains(MASKED));
    let (method, path) = record.method.as_deref().zip(path).ok_or(incomplete)?;
    let status = record
        .response
        .as_ref()
        .and_then(|response| response.status);
    let is_websocket = status == Some(101) || record.code.as_deref() == Some("http_only");
    let scheme = if is_websocket {
        &scheme.replacen("http", "ws", 1)
    } else {
        scheme
    };
    let url = format!("{scheme}://{host}:{port}{path}");
    if scheme == postgres::SCHEME {
        return DryRun::parse("CONNECT", &url, HeaderMap::new(), Vec::new())
            .map_err(|_| incomplete);
    }
    match Target::from_url(method, &url, &HeaderMap::new()) {
        Ok(target) => Ok(DryRun::Request(target.into(), HeaderMap::new(), Vec::new())),
        Err(Refusal::BadRequest(_)) => Err(incomplete),
        Err(refusal) => Ok(DryRun::Unreadable(refusal)),
    }
}
