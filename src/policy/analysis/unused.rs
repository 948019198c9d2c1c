//! Finds rules that can never decide a request, or whose conditions have no effect.

use std::collections::{HashMap, HashSet};

use super::model::{self, Case, Hit, Line};
use super::origins::{self, caller};
use super::shadowed::{self, Swallowed};
use super::{Budget, GaveUp};
use crate::policy::decide::View;
use crate::policy::{Kind, Place, Policy};

const STEPS: usize = 20_000_000;

/// Each such rule's line number, with a warning. Empty if the budget runs out.
/// Services that no role has are skipped, since the loader warns about those.
pub fn idle_rules(policy: &Policy) -> Vec<(u32, String)> {
    let mut usage = Usage::default();
    if usage.survey(policy, &mut Budget(STEPS)).is_err() {
        return Vec::new();
    }
    let roles = origins::role_names(policy);
    let services = roles.iter().flat_map(|role| policy.services_of(role));
    let in_roles: HashSet<_> = services.map(|service| service.index).collect();
    let mut reported = HashSet::new();
    let idle = policy.rules.iter().filter_map(|rule| {
        let (Place::Line(line), name) = (rule.place, &*rule.name) else {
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
        (reported.insert(name)).then(|| (line, format!("the rule `{name}` can never apply: {why}")))
    });
    let mut warnings: Vec<_> = idle.collect();
    let swallowed = usage.swallowed.values();
    for (narrow, broad) in swallowed.filter(|(narrow, _)| !reported.contains(&*narrow.name)) {
        let ((Place::Line(line), _) | (_, Place::Line(line))) = (broad.place, narrow.place) else {
            continue;
        };
        let (broad, narrow) = (&broad.name, &narrow.name);
        let why = format!(
            "the rule `{broad}` swallows `{narrow}`: it allows the same requests without that \
             rule's conditions; remove it, or give it the conditions too"
        );
        warnings.push((line, why));
    }
    warnings
}

/// Every collection is keyed by rule name.
#[derive(Default)]
struct Usage<'a> {
    swallowed: Swallowed<'a>,
    reached: HashSet<String>,
    applies: HashSet<String>,
    beaten_by: HashMap<String, String>,
}

impl<'a> Usage<'a> {
    fn survey(&mut self, policy: &'a Policy, budget: &mut Budget) -> Result<(), GaveUp> {
        let params = origins::sample_params(&[policy]);
        let (hosts, mut lines) = (origins::hosts(&[policy]), model::lines(policy, &params));
        for line in lines.iter_mut().flatten() {
            let rule = line.rule;
            if let Some(suffix) = (rule.contents()).find_map(|c| c.protocol()?.write_path_suffix())
            {
                line.tell_apart(suffix);
            }
        }
        let mut seen = HashSet::new();
        for role in origins::role_names(policy) {
            let Ok(view) = View::new(policy, caller(role, &params)) else {
                continue;
            };
            for origin in hosts
                .iter()
                .flat_map(|host| origins::origins(host, &[view]))
            {
                let rules = origins::rules_at(view, &origin).unwrap_or_default();
                budget.spend(20 + 8 * rules.len())?;
                if seen.insert(rules.clone()) {
                    let here = rules.iter().filter_map(|&rule| lines.get(rule)?.first());
                    let here: Vec<_> = here.collect();
                    self.survey_site(&here, budget)?;
                    shadowed::survey(&here, &mut self.swallowed, budget)?;
                }
            }
        }
        Ok(())
    }

    fn survey_site(&mut self, lines: &[&Line], budget: &mut Budget) -> Result<(), GaveUp> {
        let mut open = Vec::new();
        for &line in lines {
            let name = line.rule.name.to_string();
            // A redundant `deny` does no harm, and limits count whichever rule decides.
            if line.kind() == Some(Kind::Deny) || line.rule.limited.is_some() {
                self.applies.insert(name.clone());
            }
            let is_own = matches!(line.rule.place, Place::Line(_));
            open.push((line, is_own && !self.applies.contains(&name)));
            self.reached.insert(name);
        }
        model::each_case(&open, false, budget, |case, budget| {
            for hit in case.hits.iter().filter(|hit| !hit.is_always_excused()) {
                let name = &*hit.line.rule.name;
                if self.applies.contains(name) {
                    continue;
                }
                budget.spend(8 + case.hits.len())?;
                match case.hits.iter().find(|other| beats(other, hit, case)) {
                    Some(other) => {
                        let entry = self.beaten_by.entry(name.to_owned());
                        entry.or_insert_with(|| other.line.rule.name.to_string());
                    }
                    None => _ = self.applies.insert(name.to_owned()),
                }
            }
            Ok(())
        })
    }
}

fn beats(other: &Hit, hit: &Hit, case: &Case) -> bool {
    other.always_holds()
        && match (other.line.kind(), hit.line.kind()) {
            (Some(Kind::Deny), _) => true,
            // An `ask` that cannot open a WebSocket needs an `allow` that can.
            (Some(Kind::Ask), Some(Kind::Allow)) => other.grants(case.websocket, &[]),
            (theirs, ours) => theirs == ours && other.position < hit.position,
        }
}
