//! The verdict on a request whose body no rule reads.

use super::tally::{Gap, Tally, denied};
use super::view::Evaluation;
use crate::common::refusal::Refusal;
use crate::policy::{Decision, Kind, Rule};
use crate::protocols::Action;

impl Evaluation<'_> {
    pub fn decide_by_head(&self) -> Result<Decision, Refusal> {
        let facts = &self.facts;
        let matches = |rule: &Rule| facts.methods().any(|method| rule.matches(method, facts));
        if let Some(rule) = self.first_rule(Kind::Deny, matches) {
            return Err(denied(rule, None));
        }
        let mut tally = None;
        for method in facts.methods() {
            let first = |kind, wanted: &dyn Fn(&Rule) -> bool| {
                self.first_rule(kind, |rule| wanted(rule) && rule.matches(method, facts))
            };
            let added = Tally::add(tally, facts, Action::default(), first);
            tally = Some(added.map_err(|gap| self.no_rule(gap, method))?);
        }
        let tally = tally.ok_or_else(|| self.no_rule(Gap::NoRule, facts.target.method()))?;
        Ok(tally.decision(tally.permit(self, |_| None), facts, |_, _| false))
    }
}
