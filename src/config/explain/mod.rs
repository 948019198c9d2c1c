//! Dry runs: requests that are judged but never sent, for `explain` and the policy's `tests`.

mod dry_run;
mod outcome;

pub use dry_run::DryRun;
pub use outcome::{DryRunOutcome, Explanation, Verdict};

use std::sync::Arc;

use crate::common::{ANONYMOUS, Params};
use crate::config::diagnostics::suggest;
use crate::policy::{Caller, Policy, Team};

/// An entry of the policy's `tests`.
pub struct TestCase {
    /// The file that it is written in.
    pub team: Team,
    pub line: u32,
    pub request: String,
    pub dry_run: DryRun,
    pub sandbox: DryRunSandbox,
    pub expect: Verdict,
    pub rule: Option<String>,
}

impl TestCase {
    pub fn place(&self) -> String {
        let file = self.team.iter().map(|team| format!(" of {team}"));
        format!("line {}{}", self.line, String::from_iter(file))
    }

    /// The team whose role it tests.
    pub fn role_team<'a>(&self, policy: &'a Policy) -> Option<&'a Arc<str>> {
        policy.role(&self.sandbox.role)?.team.as_ref()
    }

    /// Says how, if the policy is more open than the test expects.
    pub fn too_open(&self, policy: &Policy) -> Option<String> {
        let openness = |verdict| match verdict {
            Verdict::Deny => 0,
            Verdict::Ask => 1,
            Verdict::Allow | Verdict::Observe => 2,
        };
        let outcome = self.dry_run.judge(policy, &self.sandbox);
        let (expected, verdict) = (self.expect, outcome.verdict());
        let by = String::from_iter(outcome.rule().map(|rule| format!(" by {rule}")));
        (openness(verdict) > openness(expected))
            .then(|| format!("expects {expected} and gets {verdict}{by}"))
    }
    pub fn accepts(&self, outcome: &DryRunOutcome) -> bool {
        outcome.verdict() == self.expect
            && (self.rule.as_deref()).is_none_or(|rule| outcome.rule() == Some(rule))
    }
}

pub struct DryRunSandbox {
    role: String,
    params: Params,
    marks: Vec<Arc<str>>,
    enforces_all: bool,
}

impl DryRunSandbox {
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
        let services = || policy.and_boundaries().flat_map(Policy::services);
        let names = || services().map(|service| &*service.name);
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
            enforces_all: false,
        })
    }

    pub fn enforcing_all(self) -> Self {
        Self {
            enforces_all: true,
            ..self
        }
    }

    fn caller(&self) -> Caller<'_> {
        Caller {
            marks: &self.marks,
            enforces_all: self.enforces_all,
            ..Caller::new(&self.role, &self.params)
        }
    }
}

/// Returns the named role, or else the only role of the policy.
pub fn choose_role<'a>(policy: &'a Policy, name: Option<&str>) -> Result<&'a str, String> {
    let advice = |typed| suggest(typed, policy.roles().iter().map(|role| &*role.name));
    match (name, policy.roles()) {
        (None | Some(ANONYMOUS), []) if policy.is_anonymous() => Ok(ANONYMOUS),
        (None, []) => Err("the policy has `include`, so it needs a role, and has none".into()),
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
