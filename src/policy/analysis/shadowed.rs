//! Finds rules whose conditions have no effect, because a broad rule allows the same requests
//! without them.

use std::collections::{BTreeMap, HashMap};

use http::Method;

use super::model::{self, RequestClass, RuleMatch, RuleModel};
use super::{BudgetExhausted, StepBudget};
use crate::policy::{Auth, Effect, Protocol, Rule, RuleKind};

/// Pairs of a narrow rule and the broad rule that shadows it, keyed by the narrow rule's name.
pub type ShadowedRules<'a> = BTreeMap<&'a str, (&'a Rule, &'a Rule)>;

/// `models` are the rules of one origin.
pub fn find<'a>(
    models: &[&RuleModel<'a>],
    found: &mut ShadowedRules<'a>,
    budget: &mut StepBudget,
) -> Result<(), BudgetExhausted> {
    let asks =
        |name| (models.iter()).any(|it| it.rule.name == name && it.kind() == Some(RuleKind::Ask));
    let is_narrow = |model: &RuleModel| {
        let rule = model.rule;
        model.kind() == Some(RuleKind::Allow)
            && !rule.conditions.is_empty()
            // With limits, the conditions still select which requests are counted.
            && rule.terms.is_none()
    };
    let open = Vec::from_iter(models.iter().map(|&model| (model, is_narrow(model))));
    if !open.iter().any(|(_, is_narrow)| *is_narrow) {
        return Ok(());
    }
    // For each narrow rule: a rule that shadows it in some case, and whether one does in all.
    let mut seen = HashMap::<usize, (Option<usize>, bool)>::new();
    model::each_case(&open, false, budget, |case, budget| {
        let narrow = case.hits.iter().filter(|hit| is_narrow(hit.model));
        for hit in narrow.filter(|hit| matters(hit.model.rule, case)) {
            budget.spend(8 + case.hits.len())?;
            let broad = broad_rule(hit, case);
            let (first, always) = seen.entry(hit.position).or_insert((None, true));
            (*first, *always) = (first.or(broad), *always && broad.is_some());
        }
        Ok(())
    })?;
    for (narrow, (broad, always)) in seen {
        let rule = |position: usize| Some(models.get(position)?.rule);
        // One repository that takes any push is enough, since a `git` rule often spans a host.
        if let (Some(narrow), Some(broad)) = (rule(narrow), broad.and_then(rule))
            && (always || protocol(narrow).is_some_and(|p| p.write_path_suffix().is_some()))
        {
            budget.spend(models.len())?;
            if !asks(narrow.name.clone()) {
                found.entry(&narrow.name).or_insert((narrow, broad));
            }
        }
    }
    Ok(())
}

fn protocol(rule: &Rule) -> Option<Protocol> {
    rule.conditions.body.as_ref()?.protocol()
}

/// Whether these are the requests that the rule's conditions are about.
fn matters(rule: &Rule, case: &RequestClass) -> bool {
    let suffix = protocol(rule).map(|p| p.write_path_suffix().unwrap_or_default());
    !case.websocket
        && match suffix {
            Some(suffix) => case.method == Method::POST && case.path.ends_with(suffix),
            None => rule.conditions.body.is_none() || !case.method.is_safe(),
        }
}

/// A rule that allows the same requests unconditionally, with the same credential.
fn broad_rule(narrow: &RuleMatch, case: &RequestClass) -> Option<usize> {
    let sends = |hit: &RuleMatch| match hit.model.rule.effect {
        Effect::Allow(grant) => {
            let credential = hit.model.rule.service.credential.clone();
            let credential = credential.filter(|_| grant.auth == Auth::Inject);
            Some((grant.auth, credential))
        }
        _ => None,
    };
    let mut certain = case.hits.iter().filter(|hit| hit.always_holds());
    let restricts =
        |hit: &RuleMatch| matches!(hit.model.kind(), Some(RuleKind::Deny | RuleKind::Ask));
    if certain.clone().any(restricts) {
        return None;
    }
    let broad = certain.find(|hit| hit.model.kind() == Some(RuleKind::Allow))?;
    (sends(broad) == sends(narrow)).then_some(broad.position)
}
