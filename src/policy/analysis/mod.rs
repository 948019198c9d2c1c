//! Static analysis over all possible requests: what a change newly allows, and which rules never
//! apply.
//!
//! Hosts, methods and paths fall into finitely many classes that no rule tells apart, and one
//! request stands for each. Any other condition is an unknown, which may or may not hold.
//!
//! The policy's types are destructured without `..` here, so that a new key does not compile until
//! the analysis handles it.

mod boundary;
mod diff;
mod model;
mod origins;
mod outcome;
mod paths;
mod settings;
mod shadowed;
#[cfg(test)]
mod tests;
mod unused;

pub use boundary::past_boundaries;
pub use diff::{ExampleVerdict, PolicyChange, diff};
pub use unused::unused_rules;

use super::{Rule, RuleLocation, Service, Team};

/// A finding, and where to report it.
pub struct RuleWarning {
    pub team: Team,
    /// 0 if it is about no line.
    pub line: u32,
    pub message: String,
}

impl RuleWarning {
    /// A preset's rule is reported at its service.
    fn on_rule(rule: &Rule, message: String) -> Self {
        let mut warning = Self::on_service(Some(&rule.service), message);
        if let RuleLocation::Line(line) = rule.location {
            warning.line = line;
        }
        warning
    }

    fn on_service(service: Option<&Service>, message: String) -> Self {
        Self {
            team: service.and_then(|service| service.team.clone()),
            line: service.map_or(0, |service| service.line),
            message,
        }
    }
}

/// Whether a secret of the old policy and one of the new have the same source.
type SameSecret<'a> = &'a dyn Fn(&str, &str) -> bool;

/// Counts steps, not time, so that every machine gives the same answer.
struct StepBudget(usize);

#[derive(Debug)]
struct BudgetExhausted;

impl StepBudget {
    fn spend(&mut self, steps: usize) -> Result<(), BudgetExhausted> {
        self.0 = self.0.checked_sub(steps).ok_or(BudgetExhausted)?;
        Ok(())
    }
}
