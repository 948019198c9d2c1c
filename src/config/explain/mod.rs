//! Dry runs: requests that are judged but never sent, for `explain` and the policy's `tests`.

mod dry_run;
mod outcome;
mod sandbox;

pub use dry_run::Trial;
pub use outcome::{Explanation, Judgement, Verdict};
pub use sandbox::{Persona, choose_role};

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
    pub fn accepts(&self, judgement: &Judgement) -> bool {
        judgement.verdict() == self.expect
            && (self.rule.as_deref()).is_none_or(|rule| judgement.rule() == Some(rule))
    }
}
