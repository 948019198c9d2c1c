//! Static analysis over all possible requests: what a change newly allows, and which rules never
//! apply.
//!
//! Hosts, methods and paths fall into finitely many classes that no rule tells apart, and one
//! request stands for each. Any other condition is an unknown, which may or may not hold.
//!
//! The policy's types are destructured without `..` here, so that a new key does not compile until
//! the analysis handles it.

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

pub use diff::{ExampleVerdict, PolicyChange, diff};
pub use unused::unused_rules;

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
