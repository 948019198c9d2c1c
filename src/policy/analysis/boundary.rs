//! Finds the rules of a policy that allow something which a boundary refuses.

use std::collections::BTreeMap;

use super::diff::{self, Example};
use super::settings::PolicyPair;
use super::{RuleWarning, origins};
use crate::policy::Policy;

/// One warning for each such rule, tunnel and database, with an example request.
pub fn past_boundaries(policy: &Policy) -> Vec<RuleWarning> {
    let mut warnings = Vec::new();
    for boundary in policy.boundaries() {
        let Some(outer) = boundary.policy.as_deref() else {
            continue;
        };
        let pair = PolicyPair {
            old: outer,
            new: policy,
            same_secret: &|_, _| true,
            only_refusals: true,
        };
        let found = diff::search(pair, &origins::sample_params(&[policy]));
        let file = boundary.file.display();
        // Confirmed examples come first.
        let mut by_subject = BTreeMap::new();
        for example in found.changes.into_iter().filter_map(|it| it.example) {
            by_subject.entry(subject(&example)).or_insert(example);
        }
        for (subject, example) in by_subject {
            let Example { method, url, .. } = &example;
            let (verb, when) = match example.confirmed {
                true => ("goes", ""),
                false => ("may go", " under some conditions"),
            };
            let message = format!(
                "{subject} {verb} past the boundary {file}, which refuses {method} {url}{when}"
            );
            let rule = example.new.rule.and_then(|name| policy.rule(&name));
            warnings.push(match (rule, example.new.service) {
                (Some(rule), _) => RuleWarning::on_rule(rule, message),
                (None, service) => RuleWarning::on_service(service.as_deref(), message),
            });
        }
        if !found.is_complete {
            let message = format!("gave up comparing with the boundary {file}; it still holds");
            warnings.push(RuleWarning::on_service(None, message));
        }
    }
    warnings
}

fn subject(example: &Example) -> String {
    match (&example.new.rule, &example.new.service) {
        (Some(rule), _) => format!("the rule `{rule}`"),
        (None, Some(service)) => format!("the service `{}`", service.name),
        (None, None) => "what `unmatched` or `enforce: false` lets out".to_owned(),
    }
}
