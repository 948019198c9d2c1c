//! Finds rules that can never decide a request, or whose conditions have no effect.

use std::collections::{HashMap, HashSet};

use super::model::{self, RequestClass, RuleMatch, RuleModel};
use super::origins;
use super::shadowed::{self, ShadowedRules};
use super::{BudgetExhausted, RuleWarning, StepBudget};
use crate::policy::decide::CallerPolicy;
use crate::policy::{Caller, Policy, RuleKind, RuleLocation};

const STEPS: usize = 20_000_000;

/// A warning for each such rule. Empty if the budget runs out.
/// Services that no role has are skipped, since the loader warns about those.
pub fn unused_rules(policy: &Policy) -> Vec<RuleWarning> {
    let mut usage = RuleUsage::default();
    if usage.collect(policy, &mut StepBudget(STEPS)).is_err() {
        return Vec::new();
    }
    let roles = origins::role_names(policy);
    let services = roles.iter().flat_map(|role| policy.services_of(role));
    let in_roles: HashSet<_> = services.map(|service| service.index).collect();
    let mut reported = HashSet::new();
    let unused = policy.rules.iter().filter_map(|rule| {
        let (RuleLocation::Line(_), name) = (rule.location, &*rule.name) else {
            return None;
        };
        if usage.applies.contains(name) || !in_roles.contains(&rule.service.index) {
            return None;
        }
        let why = match usage.beaten_by.get(name) {
            Some(other) => format!("other rules, such as `{other}`, decide all that it matches"),
            None if usage.reached.contains(name) => "it matches no request".to_owned(),
            None => "its hosts are blocked".to_owned(),
        };
        let message = format!("the rule `{name}` can never apply: {why}");
        (reported.insert(name)).then(|| RuleWarning::on_rule(rule, message))
    });
    let mut warnings: Vec<_> = unused.collect();
    let shadowed = usage.shadowed.values();
    for (narrow, broad) in shadowed.filter(|(narrow, _)| !reported.contains(&*narrow.name)) {
        let is_written =
            |rule: &&&crate::policy::Rule| matches!(rule.location, RuleLocation::Line(_));
        let Some(written) = [broad, narrow].into_iter().find(is_written) else {
            continue;
        };
        let (broad, narrow) = (&broad.name, &narrow.name);
        let why = format!(
            "the rule `{broad}` swallows `{narrow}`: it allows the same requests without that \
             rule's conditions; remove it, or give it the conditions too"
        );
        warnings.push(RuleWarning::on_rule(written, why));
    }
    warnings
}

/// Every collection is keyed by rule name.
#[derive(Default)]
struct RuleUsage<'a> {
    shadowed: ShadowedRules<'a>,
    reached: HashSet<String>,
    applies: HashSet<String>,
    beaten_by: HashMap<String, String>,
}

impl<'a> RuleUsage<'a> {
    fn collect(
        &mut self,
        policy: &'a Policy,
        budget: &mut StepBudget,
    ) -> Result<(), BudgetExhausted> {
        let params = origins::sample_params(&[policy]);
        let (hosts, mut models) = (origins::hosts(&[policy]), model::models(policy, &params));
        for model in models.iter_mut().flatten() {
            let mut conditions = model.rule.body_conditions();
            if let Some(suffix) = conditions.find_map(|c| c.protocol()?.write_path_suffix()) {
                model.distinguish_suffix(suffix);
            }
        }
        let mut seen = HashSet::new();
        for role in origins::role_names(policy) {
            let Ok(view) = CallerPolicy::new(policy, Caller::new(role, &params)) else {
                continue;
            };
            let hosts = hosts.iter().filter(|host| !view.refuses_host(host));
            for origin in hosts.flat_map(|host| origins::origins(host, &[view])) {
                let rules = origins::rules_at(view, &origin).unwrap_or_default();
                budget.spend(20 + 8 * rules.len())?;
                if seen.insert(rules.clone()) {
                    let here = rules.iter().filter_map(|&rule| models.get(rule)?.first());
                    let here: Vec<_> = here.collect();
                    self.collect_at_origin(&here, budget)?;
                    shadowed::find(&here, &mut self.shadowed, budget)?;
                }
            }
        }
        Ok(())
    }

    fn collect_at_origin(
        &mut self,
        models: &[&RuleModel],
        budget: &mut StepBudget,
    ) -> Result<(), BudgetExhausted> {
        let mut open = Vec::new();
        for &model in models {
            let name = model.rule.name.to_string();
            // A redundant `deny` does no harm, and limits count whichever rule decides.
            if model.kind() == Some(RuleKind::Deny) || model.rule.terms.is_some() {
                self.applies.insert(name.clone());
            }
            let is_own = matches!(model.rule.location, RuleLocation::Line(_));
            open.push((model, is_own && !self.applies.contains(&name)));
            self.reached.insert(name);
        }
        model::each_case(&open, false, budget, |case, budget| {
            for hit in case.hits.iter().filter(|hit| !hit.is_always_exempt()) {
                let name = &*hit.model.rule.name;
                if self.applies.contains(name) {
                    continue;
                }
                budget.spend(8 + case.hits.len())?;
                match case.hits.iter().find(|other| beats(other, hit, case)) {
                    Some(other) => {
                        let entry = self.beaten_by.entry(name.to_owned());
                        entry.or_insert_with(|| other.model.rule.name.to_string());
                    }
                    None => _ = self.applies.insert(name.to_owned()),
                }
            }
            Ok(())
        })
    }
}

fn beats(other: &RuleMatch, hit: &RuleMatch, case: &RequestClass) -> bool {
    other.always_holds()
        && match (other.model.kind(), hit.model.kind()) {
            (Some(RuleKind::Deny), _) => true,
            // An `ask` that cannot open a WebSocket needs an `allow` that can.
            (Some(RuleKind::Ask), Some(RuleKind::Allow)) => other.grants(case.websocket, &[]),
            (theirs, ours) => theirs == ours && other.position < hit.position,
        }
}
