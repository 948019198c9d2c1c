//! What a new policy allows that the old one did not.
//!
//! The model proposes requests. One counts as proof only if the real decision code, under both
//! policies, shows the same widening; if not, the policy "may widen".

mod compound;
mod postgres;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

use super::model::{self, BODY, RequestClass, RuleMatch, RuleModel};
use super::origins;
use super::outcome::{AccessLevel, PolicyOutcome};
use super::settings::{PolicyPair, WideningReason, is_looser, maybe};
use super::{BudgetExhausted, SameSecret, StepBudget};
use crate::common::{Origin, Params};
use crate::policy::decide::CallerPolicy;
use crate::policy::{Auth, Caller, Policy, RuleKind, Service};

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
    pub changes: Vec<PolicyChange>,
    /// False if the budget ran out, so that there may be more changes.
    pub is_complete: bool,
}

#[derive(Debug, Serialize)]
pub struct PolicyChange {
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
    pub old: ExampleVerdict,
    pub new: ExampleVerdict,
}

#[derive(Debug, Serialize)]
pub struct ExampleVerdict {
    pub verdict: &'static str,
    pub rule: Option<Arc<str>>,
    pub secret: Option<Arc<str>>,
    #[serde(skip)]
    pub service: Option<Arc<Service>>,
}

pub fn diff(old: &Policy, new: &Policy, same_secret: SameSecret) -> Diff {
    let pair = PolicyPair {
        old,
        new,
        same_secret,
        only_refusals: false,
    };
    search(pair, &origins::sample_params(&[old, new]))
}

pub(super) fn search(pair: PolicyPair, params: &Params) -> Diff {
    let mut search = DiffSearch {
        pair,
        params,
        changes: Vec::new(),
        known: HashMap::new(),
    };
    let is_complete = search.run(&mut StepBudget(STEPS)).is_ok();
    let mut changes = search.changes;
    changes.sort_by_key(|change| !change.certain);
    Diff {
        changes,
        is_complete,
    }
}

/// Changes with the same role, host, reason and old and new rule are reported once.
type ChangeKey = (String, String, WideningReason, [Option<Arc<str>>; 2]);

struct DiffSearch<'a> {
    pair: PolicyPair<'a>,
    params: &'a Params,
    changes: Vec<PolicyChange>,
    known: HashMap<ChangeKey, usize>,
}

/// One role at one origin, under both policies.
struct RoleAtOrigin<'a> {
    role: &'a str,
    origin: &'a Origin,
    old: PolicySide<'a>,
    new: PolicySide<'a>,
}

struct PolicySide<'a> {
    view: Option<CallerPolicy<'a>>,
    models: Vec<&'a RuleModel<'a>>,
    /// The outcome of every request, at an origin where no rules apply.
    fixed: Option<PolicyOutcome>,
    /// The outcome of a request that has no rule, where that is not enforced.
    observed: Option<PolicyOutcome>,
}

type Widening = (WideningReason, PolicyOutcome, PolicyOutcome);

impl DiffSearch<'_> {
    fn run(&mut self, budget: &mut StepBudget) -> Result<(), BudgetExhausted> {
        let (pair @ PolicyPair { old, new, .. }, params) = (self.pair, self.params);
        self.report(None, pair.of_policy());
        let hosts = origins::hosts(&[old, new]);
        let (old_models, new_models) = (model::models(old, params), model::models(new, params));
        let has_databases = new.has_databases();
        for role in origins::role_names(new) {
            self.report(Some(role), pair.of_role(role));
            let views =
                [old, new].map(|policy| CallerPolicy::new(policy, Caller::new(role, params)).ok());
            let [old_view, new_view] = views;
            budget.spend(hosts.len())?;
            let is_open = |host: &&_| new_view.is_some_and(|view| !view.refuses_host(host));
            let hosts = Vec::from_iter(hosts.iter().filter(is_open));
            for host in hosts.iter().filter(|_| has_databases) {
                self.compare_databases(role, views, host, budget)?;
            }
            let views: Vec<_> = views.into_iter().flatten().collect();
            for origin in hosts.iter().flat_map(|host| origins::origins(host, &views)) {
                budget.spend(200)?;
                let new = PolicySide::new(new_view, &origin, &new_models);
                if (new.fixed.as_ref()).is_some_and(|o| o.level == AccessLevel::Deny) {
                    continue;
                }
                let scope = RoleAtOrigin {
                    role,
                    origin: &origin,
                    old: PolicySide::new(old_view, &origin, &old_models),
                    new,
                };
                self.compare(&scope, budget)?;
            }
        }
        Ok(())
    }

    fn report(&mut self, role: Option<&str>, reasons: Vec<WideningReason>) {
        let role = role.filter(|_| !self.pair.new.is_anonymous());
        self.changes
            .extend(reasons.iter().map(|reason| PolicyChange {
                certain: reason.is_sure,
                reason: reason.text.to_owned(),
                role: role.map(str::to_owned),
                example: None,
            }));
    }

    fn compare(
        &mut self,
        scope: &RoleAtOrigin,
        budget: &mut StepBudget,
    ) -> Result<(), BudgetExhausted> {
        let all = scope.old.models.iter().chain(&scope.new.models);
        let steps = all.clone().map(|model| 16 + model.fingerprint.len() / 8);
        budget.spend(steps.sum())?;
        let unchanged = self.unchanged_rules(scope);
        let models = all.map(|&model| (model, !unchanged.contains(&*model.fingerprint)));
        let models: Vec<_> = models.collect();
        let mut is_same = true;
        model::each_case(
            &models,
            scope.new.needs_no_rule(),
            budget,
            |case, budget| {
                for finding in self.findings(scope, case, &unchanged, budget)? {
                    budget.spend(100)?;
                    is_same = false;
                    self.record(scope, case, finding, budget)?;
                }
                Ok(())
            },
        )?;
        match is_same
            && !self.pair.only_refusals
            && models.iter().any(|(_, is_changed)| *is_changed)
        {
            true => self.compare_compound(scope, &models, &unchanged, budget),
            false => Ok(()),
        }
    }

    /// The rules that both sides have, in the same order and with no looser settings. A request that
    /// matches no others cannot have gained anything.
    fn unchanged_rules<'s>(&self, scope: &RoleAtOrigin<'s>) -> HashSet<&'s str> {
        let (old, new) = (&scope.old, &scope.new);
        let (Some(old_view), Some(new_view)) = (old.view, new.view) else {
            return HashSet::new();
        };
        let fingerprints = |side: &PolicySide<'s>| -> Vec<&'s str> {
            Vec::from_iter(side.models.iter().map(|&model| &*model.fingerprint))
        };
        let (mut before, mut after) = (fingerprints(old), fingerprints(new));
        let sets = [&before, &after].map(|list| list.iter().copied().collect::<HashSet<_>>());
        let is_common = |fingerprint: &&str| sets.iter().all(|set| set.contains(*fingerprint));
        before.retain(is_common);
        after.retain(is_common);
        let services = |side: &PolicySide<'s>| -> HashMap<&'s str, _> {
            let services = side.models.iter().map(|&model| &model.rule.service);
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
        scope: &RoleAtOrigin,
        case: &RequestClass,
        unchanged: &HashSet<&str>,
        budget: &mut StepBudget,
    ) -> Result<Vec<Widening>, BudgetExhausted> {
        let is_old = |hit: &RuleMatch| hit.position < scope.old.models.len();
        let (old_hits, new_hits) = case.hits.split_at(case.hits.partition_point(is_old));
        let grants =
            |hit: &&RuleMatch| matches!(hit.model.kind(), Some(RuleKind::Allow | RuleKind::Ask));
        let refuses =
            |hit: &RuleMatch| hit.model.kind() == Some(RuleKind::Deny) && hit.always_holds();
        let can_pass = new_hits.iter().any(|hit| grants(&hit)) && !new_hits.iter().any(refuses);
        let is_same = |hit: &RuleMatch| unchanged.contains(&*hit.model.fingerprint);
        if !scope.new.needs_no_rule() && (!can_pass || case.hits.iter().all(is_same)) {
            return Ok(Vec::new());
        }
        let assignments = assignments(case, budget)?;
        let is_too_many = assignments.is_none();
        let outcomes = |truths: &[&str]| {
            let old = scope.old.outcome(case, old_hits, truths);
            (old, scope.new.outcome(case, new_hits, truths))
        };
        let mut findings: Vec<Widening> = Vec::new();
        let mut add = |reason, old: &PolicyOutcome, new: &PolicyOutcome| {
            let is_same =
                |f: &Widening| (f.0, &f.1.rule, &f.2.rule) == (reason, &old.rule, &new.rule);
            if !findings.iter().any(is_same) {
                findings.push((reason, old.clone(), new.clone()));
            }
        };
        // An unreadable body is refused only where some rule reads it.
        let read = body_readers(old_hits);
        let reads_differ = !read.is_empty() && read != body_readers(new_hits);
        let mut is_unwidened = true;
        for truths in assignments.unwrap_or_else(|| vec![Vec::new()]) {
            let (old, new) = outcomes(&truths);
            let mut reasons = self.pair.of_request(&old, &new);
            if reasons.is_empty() && new.level == AccessLevel::Allow {
                let before = scope.old.fallbacks(old_hits, &truths);
                let was_there = |new: &PolicyOutcome| {
                    let mut before = before.iter().chain([&old]);
                    before.any(|old| {
                        let bare = PolicyOutcome {
                            limits: Vec::new(),
                            deciders: Vec::new(),
                            ..old.clone()
                        };
                        self.pair.of_request(&bare, new).is_empty()
                    })
                };
                let after = scope.new.fallbacks(new_hits, &truths);
                budget.spend(20 * before.len() * after.len())?;
                if !(after.iter()).all(|new| new.auth != Auth::Inject || was_there(new)) {
                    let why = "a later rule may attach its secret where an earlier one decides";
                    reasons.push(maybe(why));
                }
            }
            is_unwidened &= reasons.is_empty();
            for reason in reasons {
                add(reason, &old, &new);
            }
        }
        if is_unwidened && (reads_differ || is_too_many) {
            let (old, new) = outcomes(&[]);
            add(maybe("the conditions on this request differ"), &old, &new);
        }
        Ok(findings)
    }

    fn record(
        &mut self,
        scope: &RoleAtOrigin,
        case: &RequestClass,
        (reason, old, new): Widening,
        budget: &mut StepBudget,
    ) -> Result<(), BudgetExhausted> {
        if self.pair.only_refusals && !reason.is_sure {
            return Ok(());
        }
        let (origin, rules) = (scope.origin, [old.rule.clone(), new.rule.clone()]);
        let place = match (&new.service, new.level) {
            (None, _) => origin.host.to_string(),
            (_, AccessLevel::Tunnel) => format!("{}:{}", origin.host, origin.port),
            _ => origin.to_string(),
        };
        let key = (scope.role.to_owned(), place, reason, rules);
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
        let real = |side: &PolicySide| PolicyOutcome::real(side.view, origin, case.method, &url);
        let (real_old, real_new) = (real(&scope.old), real(&scope.new));
        let confirmed = real_new.rule == new.rule
            && (self.pair.of_request(&real_old, &real_new)).contains(&reason);
        if !confirmed && !is_first {
            return Ok(());
        }
        let (old, new) = match confirmed {
            true => (real_old, real_new),
            false => (old, new),
        };
        let (method, url) = match new.level {
            AccessLevel::Tunnel => (&Method::CONNECT, format!("{}:{}", origin.host, origin.port)),
            _ => (case.method, url),
        };
        let role = self.pair.new.role(scope.role);
        let mut params = self.params.clone();
        params.retain(|name, _| role.is_some_and(|role| role.params.contains(name)));
        let change = PolicyChange {
            certain: confirmed && reason.is_sure,
            reason: reason.text.to_owned(),
            role: role.map(|role| role.name.to_string()),
            example: Some(Example {
                method: method.to_string(),
                url,
                params,
                confirmed,
                old: ExampleVerdict::of(&old),
                new: ExampleVerdict::of(&new),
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
    case: &RequestClass<'a>,
    budget: &mut StepBudget,
) -> Result<Option<Vec<Vec<&'a str>>>, BudgetExhausted> {
    let unknowns: BTreeSet<_> = case.hits.iter().flat_map(RuleMatch::unknowns).collect();
    if unknowns.len() > MAX_UNKNOWNS {
        return Ok(None);
    }
    let mut all = Vec::new();
    for bits in 0..1_usize << unknowns.len() {
        budget.spend(40 + 8 * case.hits.len() * (1 + unknowns.len()))?;
        let (mut truths, mut falsehoods) = (Vec::new(), Vec::new());
        for (bit, &name) in unknowns.iter().enumerate() {
            match bits >> bit & 1 {
                1 => truths.push(name),
                _ => falsehoods.push(name),
            }
        }
        if !(truths.iter()).any(|truth| falsehoods.iter().any(|it| model::implies(truth, it))) {
            all.push(truths);
        }
    }
    Ok(Some(all))
}

/// The conditions of each rule that reads the body.
fn body_readers<'a>(hits: &[RuleMatch<'a>]) -> BTreeSet<(bool, Vec<&'a str>)> {
    let unknowns = |hit: &RuleMatch<'a>| (hit.is_always_exempt(), Vec::from_iter(hit.unknowns()));
    let reads_body = |(_, names): &(_, Vec<&str>)| names.iter().any(|name| name.starts_with(BODY));
    hits.iter().map(unknowns).filter(reads_body).collect()
}

impl<'a> PolicySide<'a> {
    fn new(
        view: Option<CallerPolicy<'a>>,
        origin: &Origin,
        models: &'a [Vec<RuleModel<'a>>],
    ) -> Self {
        let any = PolicyOutcome::real(view, origin, &Method::GET, &format!("{origin}/"));
        let rules = view.filter(|_| any.level != AccessLevel::Tunnel);
        let rules = rules.and_then(|view| origins::rules_at(view, origin));
        let of_rules = rules.iter().flatten().filter_map(|&rule| models.get(rule));
        Self {
            view,
            models: of_rules.flatten().collect(),
            fixed: rules.is_none().then_some(any),
            observed: (view.and_then(|view| view.observed_permit(origin)))
                .map(|permit| PolicyOutcome::of(AccessLevel::Allow, permit)),
        }
    }

    fn needs_no_rule(&self) -> bool {
        self.fixed.is_some() || self.observed.is_some()
    }

    fn outcome(&self, case: &RequestClass, hits: &[RuleMatch], truths: &[&str]) -> PolicyOutcome {
        match (&self.fixed, self.view) {
            (Some(fixed), _) => fixed.clone(),
            (None, Some(view)) => {
                let outcome = PolicyOutcome::of_request_class(view, case, hits, truths, None);
                let asks =
                    |hit: &RuleMatch| hit.model.kind() == Some(RuleKind::Ask) && hit.holds(truths);
                let has_no_rule = outcome.rule.is_none() && !hits.iter().any(asks);
                (self.observed.clone().filter(|_| has_no_rule)).unwrap_or(outcome)
            }
            (None, None) => PolicyOutcome::denied(None),
        }
    }

    /// What each matching `allow` would do if it came first. A method override or a batch can bring
    /// that about, since one service must grant all parts of a request.
    fn fallbacks(&self, hits: &[RuleMatch], truths: &[&str]) -> Vec<PolicyOutcome> {
        let allows = (hits.iter()).filter(|h| h.model.kind() == Some(RuleKind::Allow));
        let outcomes = allows.filter(|hit| hit.holds(truths)).filter_map(|hit| {
            Some(PolicyOutcome {
                level: AccessLevel::Allow,
                service: Some(hit.model.rule.service.clone()),
                auth: hit.model.rule.effect.grant()?.auth,
                ..PolicyOutcome::denied(None)
            })
        });
        outcomes.collect()
    }
}

impl ExampleVerdict {
    fn of(outcome: &PolicyOutcome) -> Self {
        Self {
            verdict: outcome.verdict(),
            rule: outcome.rule.clone(),
            secret: outcome.secret().cloned(),
            service: outcome.service.clone(),
        }
    }
}
