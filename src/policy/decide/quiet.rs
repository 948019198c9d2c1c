//! Recognises the refusals that an agent's preset expects. The verdict itself is not affected.

use http::HeaderMap;

use super::view::{CallerPolicy, Evaluation};
use crate::common::{Refusal, Target};
use crate::policy::{Caller, OptionalRequest, Policy, Rule, RuleKind, RuleLocation};

impl Policy {
    /// Whether a preset of the caller's expects this refusal. A block, or a `deny` rule from the
    /// policy file itself, is never expected.
    pub fn is_expected_refusal(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        refusal: &Refusal,
    ) -> bool {
        let origin = target.origin();
        let listed = self
            .services_of(caller.role)
            .iter()
            .flat_map(|s| &s.optional_requests);
        let is_here = |quiet: &&OptionalRequest| {
            (quiet.host.as_ref()).is_none_or(|host| *host == origin.host)
        };
        let listed: Vec<_> = listed.filter(is_here).collect();
        if listed.is_empty() || !matches!(refusal, Refusal::NoRule { .. } | Refusal::Denied { .. })
        {
            return false;
        }
        let evaluate = |view| Evaluation::at_origin(view, target, headers);
        let Ok(evaluation) = CallerPolicy::new(self, caller).and_then(evaluate) else {
            return false;
        };
        let facts = &evaluation.facts;
        let is_own = |rule: &Rule| {
            matches!(rule.location, RuleLocation::Line(_))
                && facts.methods().any(|m| rule.matches_head(m, facts))
        };
        (listed.iter()).any(|quiet| quiet.request.matches_path(facts, false))
            && (refusal.rule().is_none() || evaluation.first_rule(RuleKind::Deny, is_own).is_none())
    }
}
