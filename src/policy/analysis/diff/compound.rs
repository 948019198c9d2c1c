//! Requests with several parts or readings. One can newly pass though each part passed before:
//! a single rule must allow every reading of a path, and a single service every method of an
//! override and every call of a batch.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::{DiffSearch, PolicySide, RoleAtOrigin, Widening, assignments};
use crate::policy::Auth;
use crate::policy::analysis::model::{self, RequestClass, RuleMatch, RuleModel};
use crate::policy::analysis::outcome::{AccessLevel, PolicyOutcome};
use crate::policy::analysis::settings::{WideningReason, maybe};
use crate::policy::analysis::{BudgetExhausted, StepBudget};

const READINGS: WideningReason = maybe(
    "a path like this one that origins read in several ways, as with `%2F` or `;`, may newly pass",
);
const PARTS: WideningReason =
    maybe("a method override or a batch that includes this request may newly pass as a whole");

/// What one side does with one method, or one call of a batch.
struct PartOutcome {
    alone: PolicyOutcome,
    /// The outcome under each service that could grant this part, once another part has chosen it.
    joined: Vec<PolicyOutcome>,
}

impl DiffSearch<'_> {
    pub(super) fn compare_compound(
        &mut self,
        scope: &RoleAtOrigin,
        models: &[(&RuleModel, bool)],
        unchanged: &HashSet<&str>,
        budget: &mut StepBudget,
    ) -> Result<(), BudgetExhausted> {
        let (mut parts, mut known) = (Vec::new(), HashSet::new());
        let first_new = scope.old.models.len();
        model::each_mixed_case(models, first_new, budget, |case, budget| {
            if case.is_first {
                (parts, known) = Default::default();
            }
            let mut found: Option<Widening> = None;
            if let Some((_, old, new)) = self.findings(scope, case, unchanged, budget)?.pop() {
                found = Some((READINGS, old, new));
            }
            let is_old = |hit: &RuleMatch| hit.position < first_new;
            let (old_hits, new_hits) = case.hits.split_at(case.hits.partition_point(is_old));
            for truths in assignments(case, budget)?.unwrap_or_default() {
                let old = PartOutcome::of(&scope.old, case, old_hits, &truths);
                let new = PartOutcome::of(&scope.new, case, new_hits, &truths);
                if new.alone.level == AccessLevel::Deny || !known.insert([old.key(), new.key()]) {
                    continue;
                }
                budget.spend(100 * parts.len())?;
                let own = [old, new];
                let pairs = (parts.iter()).flat_map(|other| [[&own, other], [other, &own]]);
                for [[old_first, new_first], [old_second, new_second]] in pairs {
                    let (old, new) = (old_first.with(old_second), new_first.with(new_second));
                    if found.is_none() && !self.pair.of_request(&old, &new).is_empty() {
                        found = Some((PARTS, old, new));
                    }
                }
                parts.push(own);
            }
            found.map_or(Ok(()), |found| self.record(scope, case, found, budget))
        })
    }
}

impl PartOutcome {
    fn of(side: &PolicySide, case: &RequestClass, hits: &[RuleMatch], truths: &[&str]) -> Self {
        let services = BTreeSet::from_iter(hits.iter().map(|hit| hit.model.rule.service.index));
        let view = side.view.filter(|_| side.fixed.is_none());
        let joined = services.into_iter().filter_map(|service| {
            let outcome = PolicyOutcome::of_request_class(view?, case, hits, truths, Some(service));
            (outcome.level != AccessLevel::Deny).then_some(outcome)
        });
        Self {
            joined: joined.collect(),
            alone: side.outcome(case, hits, truths),
        }
    }

    fn key(&self) -> Vec<(Option<Arc<str>>, usize)> {
        let all = [&self.alone].into_iter().chain(&self.joined);
        Vec::from_iter(all.map(|one| (one.rule.clone(), one.limits.len())))
    }

    /// It mirrors `RunningVerdict::add`.
    fn with(&self, second: &Self) -> PolicyOutcome {
        let first = &self.alone;
        let Some(service) = first.service.as_ref().filter(|_| !first.is_observed) else {
            return first.clone();
        };
        let is_ours = |one: &&PolicyOutcome| one.service.iter().any(|s| s.index == service.index);
        let Some(second) = second.joined.iter().find(is_ours) else {
            return PolicyOutcome::denied(None);
        };
        let mut whole = match (first.level, second.level) {
            (AccessLevel::Ask, AccessLevel::Ask) if first.rule != second.rule => {
                return PolicyOutcome::denied(None);
            }
            (_, AccessLevel::Ask) => second.clone(),
            _ => first.clone(),
        };
        whole.limits = [&first.limits[..], &second.limits].concat();
        whole.deciders = [&first.deciders[..], &second.deciders].concat();
        if first.auth != second.auth {
            whole.auth = Auth::None;
        }
        whole
    }
}
