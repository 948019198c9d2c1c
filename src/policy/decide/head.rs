//! The verdict on a request whose body no rule reads.

use super::tally::{NotAllowed, RunningVerdict, denied};
use super::view::Evaluation;
use crate::common::Refusal;
use crate::policy::{Decision, Rule, RuleKind};
use crate::protocols::RequestAction;

impl Evaluation<'_> {
    pub fn decide_by_head(&self) -> Result<Decision, Refusal> {
        let facts = &self.facts;
        let matches = |rule: &Rule| facts.methods().any(|method| rule.matches(method, facts));
        if let Some(rule) = self.first_rule(RuleKind::Deny, matches) {
            return Err(denied(rule, None));
        }
        let mut tally = None;
        for method in facts.methods() {
            let first = |kind, wanted: &dyn Fn(&Rule) -> bool| {
                self.first_rule(kind, |rule| wanted(rule) && rule.matches(method, facts))
            };
            let added = RunningVerdict::add(tally, facts, RequestAction::default(), first);
            tally = Some(added.map_err(|gap| self.no_rule(gap, method))?);
        }
        let tally = tally.ok_or_else(|| self.no_rule(NotAllowed::NoRule, facts.target.method()))?;
        Ok(tally.decision(tally.permit(self, |_| None), facts, |_, _| false))
    }
}
