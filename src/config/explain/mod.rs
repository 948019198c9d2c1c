//! Dry runs: requests that are judged but never sent, for `explain` and the policy's `tests`.

mod dry_run;
mod outcome;
mod sandbox;

pub use dry_run::DryRun;
pub use outcome::{DryRunOutcome, Explanation, Verdict};
pub use sandbox::{DryRunSandbox, choose_role};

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
