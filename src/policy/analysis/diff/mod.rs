//! What a new policy allows that the old one did not.
//!
//! The model proposes requests. One counts as proof only if the real decision code, under both
//! policies, shows the same widening; if not, the policy "may widen".

mod compound;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

use super::model::{self, BODY, Case, Hit, Line};
use super::origins::{self, caller};
use super::outcome::{Level, Outcome};
use super::settings::{Pair, Reason, is_looser, maybe};
use super::{Budget, GaveUp, SameSecret};
use crate::common::sandbox::Params;
use crate::common::target::Origin;
use crate::policy::decide::View;
use crate::policy::{Auth, Kind, Policy};

const STEPS: usize = 100_000_000;
/// Every combination of up to this many unknowns is tried.
const MAX_UNKNOWNS: usize = 10;
const ESCAPED: &AsciiSet = &(NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.'))
    .remove(b'_')
    .remove(b'~')
    .remove(b':')
    .remove(b'@')
    .remove(b'+')
    .remove(b'=');

pub struct Diff {
    pub changes: Vec<Change>,
    /// False if the budget ran out, so that there may be more changes.
    pub is_complete: bool,
}

#[derive(Debug, Serialize)]
pub struct Change {
    /// False for "may widen".
    pub certain: bool,
    pub reason: String,
    pub role: Option<String>,
    pub example: Option<Example>,
}

#[derive(Debug, Serialize)]
pub struct Example {
    pub method: String,
    pub url: String,
    pub params: Params,
    /// Whether the decision code gave these verdicts. If not, they depend on further conditions.
    pub confirmed: bool,
    pub old: Verdict,
    pub new: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub verdict: &'static str,
    pub rule: Option<Arc<str>>,
    pub secret: Option<Arc<str>>,
}

pub fn diff(old: &Policy, new: &Policy, same_secret: SameSecret) -> Diff {
    let pair = Pair {
        old,
        new,
        same_secret,
    };
    let params = origins::sample_params(&[old, new]);
    let mut search = Search {
        pair,
        params: &params,
        changes: Vec::new(),
        known: HashMap::new(),
    };
    let is_complete = search.run(&mut Budget(STEPS)).is_ok();
    let mut changes = search.changes;
    changes.sort_by_key(|change| !change.certain);
    Diff {
        changes,
        is_complete,
    }
}

/// Changes with the same role, host, reason and old and new rule are reported once.
type Key = (String, String, Reason, [Option<Arc<str>>; 2]);

struct Search<'a> {
    pair: Pair<'a>,
    params: &'a Params,
    changes: Vec<Change>,
    known: HashMap<Key, usize>,
}

/// One role at one origin, under both policies.
struct Spot<'a> {
    role: &'a str,
    origin: &'a Origin,
    old: Side<'a>,
    new: Side<'a>,
}

struct Side<'a> {
    view: Option<View<'a>>,
    lines: Vec<&'a Line<'a>>,
    /// The outcome of every request, at an origin where no rules apply.
    fixed: Option<Outcome>,
}

type Finding = (Reason, Outcome, Outcome);

impl Search<'_> {
    fn run(&mut self, budget: &mut Budget) -> Result<(), GaveUp> {
        let (pair @ Pair { old, new, .. }, params) = (self.pair, self.params);
        self.note(None, pair.of_policy());
        let hosts = origins::hosts(&[old, new]);
        let (old_lines, new_lines) = (model::lines(old, params), model::lines(new, params));
        for role in origins::role_names(new) {
            self.note(Some(role), pair.of_role(role));
            let views = [old, new].map(|policy| View::new(policy, caller(role, params)).ok());
            let [old_view, new_view] = views;
            let views: Vec<_> = views.into_iter().flatten().collect();
            for origin in hosts.iter().flat_map(|host| origins::origins(host, &views)) {
                budget.spend(200)?;
                let new = Side::new(new_view, &origin, &new_lines);
                if new.fixed.as_ref().is_some_and(|o| o.level == Level::Deny) {
                    continue;
                }
                let spot = Spot {
                    role,
                    origin: &origin,
                    old: Side::new(old_view, &origin, &old_lines),
                    new,
                };
                self.compare(&spot, budget)?;
            }
        }
        Ok(())
    }

    fn note(&mut self, role: Option<&str>, reasons: Vec<Reason>) {
        let role = role.filter(|_| !self.pair.new.roles.is_empty());
        self.changes.extend(reasons.iter().map(|reason| Change {
            certain: reason.is_sure,
            reason: reason.text.to_owned(),
            role: role.map(str::to_owned),
            example: None,
        }));
    }

    fn compare(&mut self, spot: &Spot, budget: &mut Budget) -> Result<(), GaveUp> {
        let all = spot.old.lines.iter().chain(&spot.new.lines);
        budget.spend(all.clone().map(|line| 16 + line.meaning.len() / 8).sum())?;
        let unchanged = self.unchanged(spot);
        let lines = all.map(|&line| (line, !unchanged.contains(&*line.meaning)));
        let lines: Vec<_> = lines.collect();
        let mut is_same = true;
        model::each_case(&lines, spot.new.fixed.is_some(), budget, |case, budget| {
            for finding in self.findings(spot, case, &unchanged, budget)? {
                budget.spend(100)?;
                is_same = false;
                self.record(spot, case, finding, budget)?;
            }
            Ok(())
        })?;
        match is_same && lines.iter().any(|(_, is_changed)| *is_changed) {
            true => self.compare_compound(spot, &lines, &unchanged, budget),
            false => Ok(()),
        }
    }

    /// The rules that both sides have, in the same order and with no looser settings. A request that
    /// matches no others cannot have gained anything.
    fn unchanged<'s>(&self, spot: &Spot<'s>) -> HashSet<&'s str> {
        let (old, new) = (&spot.old, &spot.new);
        let (Some(old_view), Some(new_view)) = (old.view, new.view) else {
            return HashSet::new();
        };
        let meanings = |side: &Side<'s>| -> Vec<&'s str> {
            side.lines.iter().map(|&line| &*line.meaning).collect()
        };
        let (mut before, mut after) = (meanings(old), meanings(new));
        let sets = [&before, &after].map(|list| list.iter().copied().collect::<HashSet<_>>());
        let is_common = |meaning: &&str| sets.iter().all(|set| set.contains(*meaning));
        before.retain(is_common);
        after.retain(is_common);
        let services = |side: &Side<'s>| -> HashMap<&'s str, _> {
            let services = side.lines.iter().map(|&line| &line.rule.service);
            services.map(|service| (&*service.name, service)).collect()
        };
        let old_services = services(old);
        let is_loosened = services(new).into_iter().any(|(name, new)| {
            old_services.get(name).is_some_and(|&old| {
                let limits = old_view.permit_for(Some(old)).limits;
                is_looser(&limits, &new_view.permit_for(Some(new)).limits)
                    || !self.pair.of_service(old, new, true).is_empty()
            })
        });
        match before == after && !is_loosened {
            true => before.into_iter().collect(),
            false => HashSet::new(),
        }
    }

    fn findings(
        &self,
        spot: &Spot,
        case: &Case,
        unchanged: &HashSet<&str>,
        budget: &mut Budget,
    ) -> Result<Vec<Finding>, GaveUp> {
        let is_old = |hit: &Hit| hit.position < spot.old.lines.len();
        let (old_hits, new_hits) = case.hits.split_at(case.hits.partition_point(is_old));
        let grants = |hit: &&Hit| matches!(hit.line.kind(), Some(Kind::Allow | Kind::Ask));
        let refuses = |hit: &Hit| hit.line.kind() == Some(Kind::Deny) && hit.always_holds();
        let can_pass = new_hits.iter().any(|hit| grants(&hit)) && !new_hits.iter().any(refuses);
        let is_same = |hit: &Hit| unchanged.contains(&*hit.line.meaning);
        if spot.new.fixed.is_none() && (!can_pass || case.hits.iter().all(is_same)) {
            return Ok(Vec::new());
        }
        let assignments = assignments(case, budget)?;
        let is_too_many = assignments.is_none();
        let outcomes = |truths: &[&str]| {
            let old = spot.old.outcome(case, old_hits, truths);
            (old, spot.new.outcome(case, new_hits, truths))
        };
        let mut findings: Vec<Finding> = Vec::new();
        let mut add = |reason, old: &Outcome, new: &Outcome| {
            let is_same =
                |f: &Finding| (f.0, &f.1.rule, &f.2.rule) == (reason, &old.rule, &new.rule);
            if !findings.iter().any(is_same) {
                findings.push((reason, old.clone(), new.clone()));
            }
        };
        // An unreadable body is refused only where some rule reads it.
        let read = readers(old_hits);
        let reads_differ = !read.is_empty() && read != readers(new_hits);
        let mut is_plain = true;
        for truths in assignments.unwrap_or_else(|| vec![Vec::new()]) {
            let (old, new) = outcomes(&truths);
            let mut reasons = self.pair.of_request(&old, &new);
            if reasons.is_empty() && new.level == Level::Allow {
                let before = spot.old.fallbacks(old_hits, &truths);
                let was_there = |new: &Outcome| {
                    let mut before = before.iter().chain([&old]);
                    before.any(|old| {
                        let bare = Outcome {
                            limits: Vec::new(),
                            ..old.clone()
                        };
                        self.pair.of_request(&bare, new).is_empty()
                    })
                };
                let after = spot.new.fallbacks(new_hits, &truths);
                budget.spend(20 * before.len() * after.len())?;
                if !(after.iter()).all(|new| new.auth != Auth::Inject || was_there(new)) {
                    reasons.push(maybe(
                        "a later rule may attach its secret where an earlier one decides",
                    ));
                }
            }
            is_plain &= reasons.is_empty();
            for reason in reasons {
                add(reason, &old, &new);
            }
        }
        if is_plain && (reads_differ || is_too_many) {
            let (old, new) = outcomes(&[]);
            add(maybe("the conditions on this request differ"), &old, &new);
        }
        Ok(findings)
    }

    fn record(
        &mut self,
        spot: &Spot,
        case: &Case,
        (reason, old, new): Finding,
        budget: &mut Budget,
    ) -> Result<(), GaveUp> {
        let (origin, rules) = (spot.origin, [old.rule.clone(), new.rule.clone()]);
        let place = match (&new.service, new.level) {
            (None, _) => origin.host.to_string(),
            (_, Level::Tunnel) => format!("{}:{}", origin.host, origin.port),
            _ => origin.to_string(),
        };
        let key = (spot.role.to_owned(), place, reason, rules);
        let at = *self.known.entry(key).or_insert(self.changes.len());
        let reported = self.changes.get(at).and_then(|c| c.example.as_ref());
        if reported.is_some_and(|example| example.confirmed) {
            return Ok(());
        }
        let is_first = reported.is_none();
        budget.spend(500 + 20 * case.hits.len())?;
        let path = utf8_percent_encode(case.path, ESCAPED).to_string();
        // A decoded pattern holds this control character for a slash that is data.
        let mut url = format!("{origin}{}", path.replace("%1F", "%2F"));
        if case.websocket {
            url = url.replacen("http", "ws", 1);
        }
        let real = |side: &Side| Outcome::real(side.view, origin, case.method, &url);
        let (real_old, real_new) = (real(&spot.old), real(&spot.new));
        let confirmed = real_new.rule == new.rule
            && (self.pair.of_request(&real_old, &real_new)).contains(&reason);
        if !confirmed && !is_first {
            return Ok(());
        }
        let (old, new) = if confirmed {
            (real_old, real_new)
        } else {
            (old, new)
        };
        let (method, url) = match new.level {
            Level::Tunnel => (&Method::CONNECT, format!("{}:{}", origin.host, origin.port)),
            _ => (case.method, url),
        };
        let role = self.pair.new.role(spot.role);
        let mut params = self.params.clone();
        params.retain(|name, _| role.is_some_and(|role| role.params.contains(name)));
        let change = Change {
            certain: confirmed && reason.is_sure,
            reason: reason.text.to_owned(),
            role: role.map(|role| role.name.to_string()),
            example: Some(Example {
                method: method.to_string(),
                url,
                params,
                confirmed,
                old: Verdict::of(&old),
                new: Verdict::of(&new),
            }),
        };
        match self.changes.get_mut(at) {
            Some(reported) => *reported = change,
            None => self.changes.push(change),
        }
        Ok(())
    }
}

/// Each set of the case's unknowns that can hold together. `None` if there are too many.
fn assignments<'a>(
    case: &Case<'a>,
    budget: &mut Budget,
) -> Result<Option<Vec<Vec<&'a str>>>, GaveUp> {
    let unknowns: BTreeSet<_> = case.hits.iter().flat_map(Hit::unknowns).collect();
    if unknowns.len() > MAX_UNKNOWNS {
        return Ok(None);
    }
    let mut all = Vec::new();
    for bits in 0..1_usize << unknowns.len() {
        budget.spend(40 + 8 * case.hits.len() * (1 + unknowns.len()))?;
        let (mut truths, mut lies) = (Vec::new(), Vec::new());
        for (bit, &name) in unknowns.iter().enumerate() {
            match bits >> bit & 1 {
                1 => truths.push(name),
                _ => lies.push(name),
            }
        }
        if !(truths.iter()).any(|truth| lies.iter().any(|lie| model::implies(truth, lie))) {
            all.push(truths);
        }
    }
    Ok(Some(all))
}

/// The conditions of each rule that reads the body.
fn readers<'a>(hits: &[Hit<'a>]) -> BTreeSet<(bool, Vec<&'a str>)> {
    let each = hits
        .iter()
        .map(|hit| (hit.is_always_excused(), Vec::from_iter(hit.unknowns())));
    each.filter(|(_, names)| names.iter().any(|name| name.starts_with(BODY)))
        .collect()
}

impl<'a> Side<'a> {
    fn new(view: Option<View<'a>>, origin: &Origin, lines: &'a [Vec<Line<'a>>]) -> Self {
        let any = Outcome::real(view, origin, &Method::GET, &format!("{origin}/"));
        let rules = view.filter(|_| any.level != Level::Tunnel);
        let rules = rules.and_then(|view| origins::rules_at(view, origin));
        let of_rules = rules.iter().flatten().filter_map(|&rule| lines.get(rule));
        Self {
            view,
            lines: of_rules.flatten().collect(),
            fixed: rules.is_none().then_some(any),
        }
    }

    fn outcome(&self, case: &Case, hits: &[Hit], truths: &[&str]) -> Outcome {
        match (&self.fixed, self.view) {
            (Some(fixed), _) => fixed.clone(),
            (None, Some(view)) => Outcome::modelled(view, case, hits, truths),
            (None, None) => Outcome::denied(None),
        }
    }

    /// What each matching `allow` would do if it came first. A method override or a batch can bring
    /// that about, since one service must grant all parts of a request.
    fn fallbacks(&self, hits: &[Hit], truths: &[&str]) -> Vec<Outcome> {
        let allows = hits.iter().filter(|h| h.line.kind() == Some(Kind::Allow));
        let outcomes = allows.filter(|hit| hit.holds(truths)).filter_map(|hit| {
            Some(Outcome {
                level: Level::Allow,
                rule: None,
                service: Some(hit.line.rule.service.clone()),
                auth: hit.line.rule.effect.grant()?.auth,
                limits: Vec::new(),
            })
        });
        outcomes.collect()
    }
}

impl Verdict {
    fn of(outcome: &Outcome) -> Self {
        Self {
            verdict: outcome.verdict(),
            rule: outcome.rule.clone(),
            secret: outcome.secret().cloned(),
        }
    }
}
