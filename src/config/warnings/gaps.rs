//! Warns of a control that another part of the policy bypasses or makes ineffective.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::common::limit::{Limit, Measure};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::settings::{PolicySyntax, UnmatchedSyntax};
use crate::policy::{Role, Rule, RuleKind, RuleLocation, Service};
use crate::protocols::BodyRule;
use crate::secrets::{SecretSpec, SecretSpecs, SourceSpec};

pub fn check(
    file: &PolicySyntax,
    services: &[Spanned<Arc<Service>>],
    rules: &[Rule],
    roles: &[Spanned<Arc<Role>>],
    service_sets: &[&[Arc<Service>]],
    secrets: &SecretSpecs,
    warnings: &mut Vec<Diagnostic>,
) {
    let mut warn = |service: &Service, why: String| {
        warnings.extend(services.get(service.index).map(|s| s.error(why)));
    };
    let all: Vec<_> = services.iter().map(|s| s.value.clone()).collect();
    for (open, narrow) in graphql_beside_paths(service_sets, rules, secrets).into_values() {
        let why = format!(
            "a GraphQL query to `{}` can read all that its secret can, whatever the paths of `{}` \
             say; narrow the secret itself",
            open.name, narrow.name
        );
        warn(open, why);
    }
    let unpriced = file.prices.0.is_empty();
    let of_services = all.iter().map(|service| (service, &service.limits));
    let of_rules = (rules.iter()).filter_map(|r| Some((&r.service, &r.terms.as_ref()?.limits)));
    for (service, limits) in of_services.chain(of_rules) {
        if let Some(why) = ineffective_limit(limits, service.meter.is_some(), unpriced) {
            warn(service, why);
        }
    }
    for role in roles {
        let metered = role.services.iter().any(|service| service.meter.is_some());
        warnings
            .extend(ineffective_limit(&role.limits, metered, unpriced).map(|why| role.error(why)));
    }

    if !file.canaries.items.is_empty() && all.iter().all(|s| s.leak_guard.is_none()) {
        let why = "no service has a `leak_guard` to look for these";
        warnings.extend(file.canaries.at.map(|at| at.error(why)));
    }
    if let Some(unmatched) = &file.unmatched
        && unmatched.value == UnmatchedSyntax::Observe
        && rules.iter().any(|rule| !rule.conditions.after.is_empty())
    {
        warnings.push(unmatched.error("`after` does not close the hosts that this lets through"));
    }
}

fn ineffective_limit(limits: &[Arc<Limit>], metered: bool, unpriced: bool) -> Option<String> {
    limits.iter().find_map(|limit| {
        let why = match limit.measure {
            measure if measure.is_metered() && !metered => "binds nothing without a `meter`",
            Measure::Spend if unpriced => "refuses every model call until there are `prices`",
            _ => return None,
        };
        Some(format!(
            "the `{}` limit of {} {why}",
            limit.measure.name(),
            limit.on
        ))
    })
}

/// Pairs each service that allows GraphQL with a service that is restricted by path on the same
/// host, for the same sandboxes.
fn graphql_beside_paths<'a>(
    service_sets: &[&'a [Arc<Service>]],
    rules: &[Rule],
    secrets: &SecretSpecs,
) -> BTreeMap<usize, (&'a Service, &'a Service)> {
    let [mut open, mut all_paths, mut some_paths, mut denied_paths] =
        [(); 4].map(|()| HashSet::new());
    for rule in rules {
        let (index, own) = (
            rule.service.index,
            matches!(rule.location, RuleLocation::Line(_)),
        );
        let body = rule.conditions.body().map(|condition| &condition.rule);
        let set = match (rule.effect.kind(), body) {
            (RuleKind::Allow, Some(BodyRule::Graphql(g))) if !g.operations.is_empty() => &mut open,
            (_, Some(_)) => continue,
            (RuleKind::Allow, _) if rule.request.as_str().ends_with("/graphql") => &mut open,
            (RuleKind::Allow, _) if rule.request.covers_every_path() => &mut all_paths,
            (RuleKind::Allow, _) if own => &mut some_paths,
            _ if own && !rule.request.covers_every_path() => &mut denied_paths,
            _ => continue,
        };
        set.insert(index);
    }
    let is_narrow = |service: &&Arc<Service>| {
        let index = &service.index;
        denied_paths.contains(index) || (some_paths.contains(index) && !all_paths.contains(index))
    };
    let is_open = |service: &&Arc<Service>| {
        let mut specs = (service.injections().iter()).filter_map(|it| secrets.resolve(&it.secret));
        open.contains(&service.index) && specs.any(|(_, spec, _)| !is_narrowed(spec))
    };
    let mut found = BTreeMap::new();
    for team in service_sets.iter().filter(|_| !open.is_empty()) {
        let narrow = team.iter().filter(is_narrow);
        let narrow: HashMap<_, _> =
            (narrow.flat_map(|s| s.hosts.iter().map(move |h| (h, s)))).collect();
        for service in team.iter().filter(is_open) {
            if let Some(&other) = service.hosts.iter().find_map(|host| narrow.get(host)) {
                found.insert(service.index, (&**service, &**other));
            }
        }
    }
    found
}

fn is_narrowed(spec: &SecretSpec) -> bool {
    matches!(&spec.source, SourceSpec::GithubApp(app) if !app.repositories.is_empty())
}
