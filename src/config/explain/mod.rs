//! Dry runs: requests that are judged but never sent, for `explain` and the policy's `tests`.

mod dry_run;
mod outcome;

pub use dry_run::DryRun;
pub use outcome::{DryRunOutcome, Explanation, Verdict};

use std::sync::Arc;

use crate::common::{ANONYMOUS, Params};
use crate::config::diagnostics::suggest;
use crate::policy::{Caller, Policy};

/// An entry of the policy's `tests`.
pub struct TestCase {
    pub line: u32,
    pub request: String,
    pub dry_run: DryRun,
    pub sandbox: DryRunSandbox,
    pub expect: Verdict,
    pub rule: Option<String>,
}

impl TestCase {
    pub fn accepts(&self, outcome: &DryRunOutcome) -> bool {
        outcome.verdict() == self.expect
            && (self.rule.as_deref()).is_none_or(|rule| outcome.rule() == Some(rule))
    }
}

pub struct DryRunSandbox {
    role: String,
    params: Params,
    marks: Vec<Arc<str>>,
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

    fn caller(&self) -> Caller<'_> {
        Caller {
            role: &self.role,
            params: &self.params,
            marks: &self.marks,
        }
    }
}

/// Returns the named role, or else the only role of the policy.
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
