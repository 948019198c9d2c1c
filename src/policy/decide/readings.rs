//! Compares the verdicts on each reading of a path. The path is sent as it came, so whichever
//! reading the origin takes must have been allowed, by one service and with the same secret.

use std::sync::Arc;

use http::HeaderMap;

use super::CallerPolicy;
use crate::common::{Refusal, Target};
use crate::policy::{Decision, Permit};
use crate::protocols::BufferedBody;

impl CallerPolicy<'_> {
    pub(super) fn decide_by_rules(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
    ) -> Result<Decision, Refusal> {
        let together = self.decide_readings_together(target, headers, body);
        if target.readings().nth(1).is_none() {
            return together;
        }
        match (together, target.irregularity()) {
            (Ok(decision), Some(what)) => {
                let permit = decision.permit();
                let agrees = |reading: Target| {
                    let own = self.decide_readings_together(&reading, headers, body);
                    // A person approves the request as it is, whichever reading asked for that.
                    own.is_ok_and(|own| has_same_terms(own.permit(), permit))
                };
                match readings_for(target, permit).all(agrees) {
                    true => Ok(decision),
                    false => Err(ambiguous(what)),
                }
            }
            (Err(refusal @ Refusal::NoRule { .. }), what) => {
                let allowed = |reading: Target| self.allow_by_head(&reading, headers).is_some();
                match (self.allow_each_reading(target, headers), what) {
                    (Some(permit), _) => Ok(Decision::Permit(permit)),
                    (None, Some(what)) if target.each_reading().any(allowed) => {
                        Err(ambiguous(what))
                    }
                    (None, _) => Err(refusal),
                }
            }
            (together, _) => together,
        }
    }

    /// For a path that no one rule covers in every reading. The limits of all the rules apply.
    fn allow_each_reading(self, target: &Target, headers: &HeaderMap) -> Option<Permit> {
        let mut permit = self.allow_by_head(&target.each_reading().next()?, headers)?;
        for reading in readings_for(target, &permit).skip(1) {
            let other = self.allow_by_head(&reading, headers);
            let other = other.filter(|it| has_same_terms(it, &permit))?;
            other.deciders.iter().for_each(|it| permit.add_decider(it));
            for limit in other.limits {
                if !permit.limits.iter().any(|it| Arc::ptr_eq(it, &limit)) {
                    permit.limits.push(limit);
                }
            }
        }
        Some(permit)
    }

    /// `None` unless the request is allowed without approval, and no rule reads its body.
    fn allow_by_head(self, reading: &Target, headers: &HeaderMap) -> Option<Permit> {
        let reads_body = self.with_candidates(reading, headers, |_| Some(()));
        match self.decide_readings_together(reading, headers, None) {
            Ok(Decision::Permit(permit)) if reads_body.is_none() => Some(permit),
            _ => None,
        }
    }
}

/// Leaves out the readings that the service's `encoded_slash` rules out.
fn readings_for<'a>(target: &'a Target, permit: &Permit) -> impl Iterator<Item = Target> + use<'a> {
    let is_literal = permit.service().is_some_and(|it| it.literal_slash);
    let splits = |reading: &Target| reading.readings().all(|(_, it)| it.splits_at_slash());
    (target.each_reading()).filter(move |reading| !(is_literal && splits(reading)))
}

fn has_same_terms(one: &Permit, other: &Permit) -> bool {
    let service = |permit: &Permit| permit.service().map(|service| service.index);
    service(one) == service(other) && one.auth == other.auth
}

fn ambiguous(what: &str) -> Refusal {
    let why = format!(
        "the path holds {what}, which servers read in different ways, and the policy does not \
         treat all of those alike. Send the plain path that you mean"
    );
    Refusal::AmbiguousPath(why.into())
}
