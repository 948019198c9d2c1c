//! The analysis' model of the rules: exact for methods and paths, with every other condition an
//! unknown that is named by its compiled form. Equal names are the same condition.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use http::Method;

use super::paths::{self, NfaPattern};
use super::{BudgetExhausted, StepBudget};
use crate::common::Params;

use crate::policy::{
    Effect, Exception, MatchMode, Policy, RequestPattern, Rule, RuleConditions, RuleGrant,
    RuleKind, RuleTerms,
};
use crate::protocols::matching::glob::{GLOBSTAR, PARAM, STAR};
use crate::protocols::matching::params;

/// Starts the name of a condition on the body.
pub const BODY: &str = "body ";
const FILLED: &str = "filled ";

/// A rule, or the `deny`-style copy of it that decides when its limits apply.
pub struct RuleModel<'a> {
    pub rule: &'a Rule,
    /// Present only in that copy.
    pub terms: Option<&'a RuleTerms>,
    /// Equal for rules that behave the same, provided that services of the same name do.
    pub fingerprint: String,
    /// The rule's own conditions, and then each entry of `unless`.
    clauses: Vec<Clause<'a>>,
    /// The unknown that says that an `ask` on the body covers an action but cannot grant it.
    cannot_grant: Option<String>,
}

struct Clause<'a> {
    request: Option<&'a RequestPattern>,
    /// A pattern with an unknown matches at least the paths that the real one does.
    paths: Vec<(NfaPattern, Option<String>)>,
    /// With sample parameters. They decide nothing, but bring up paths that make good examples.
    samples: Vec<NfaPattern>,
    /// For each pattern with a wildcard, all paths that begin as it does.
    stems: Vec<NfaPattern>,
    conditions: Vec<String>,
}

/// A class of requests, and the rules that may match it.
pub struct RequestClass<'a> {
    pub method: &'a Method,
    pub path: &'a str,
    pub websocket: bool,
    pub hits: Vec<RuleMatch<'a>>,
    /// Whether this is the first of a run of cases that differ only in their method.
    pub is_first: bool,
}

/// A pattern that a path matches: the rule's index, the rule, its clause's index, and an unknown.
type PatternOwner<'a> = (usize, &'a RuleModel<'a>, usize, Option<&'a str>);

pub struct RuleMatch<'a> {
    /// The rule's index in the list that `each_case` was given.
    pub position: usize,
    pub model: &'a RuleModel<'a>,
    own: ClauseMatch<'a>,
    exceptions: Vec<ClauseMatch<'a>>,
}

struct ClauseMatch<'a> {
    /// One of these unknowns must hold. `None` always does.
    any: Vec<Option<&'a str>>,
    all: &'a [String],
}

/// For each of the policy's rules, its model and that of its limits.
pub fn models<'a>(policy: &'a Policy, samples: &Params) -> Vec<Vec<RuleModel<'a>>> {
    let of_rule = |rule: &'a Rule| {
        let terms = rule.terms.as_deref();
        let for_terms = terms.map(|it| RuleModel::new(&it.when, terms, samples));
        let own = RuleModel::new(rule, None, samples);
        [own].into_iter().chain(for_terms).collect()
    };
    policy.rules.iter().map(of_rule).collect()
}

/// Visits every class of requests that a rule of interest may match, and perhaps others.
/// With `every_path`, it leaves none out.
pub fn each_case(
    models: &[(&RuleModel, bool)],
    every_path: bool,
    budget: &mut StepBudget,
    mut visit: impl FnMut(&RequestClass, &mut StepBudget) -> Result<(), BudgetExhausted>,
) -> Result<(), BudgetExhausted> {
    let any_path = NfaPattern::new(&format!("/{GLOBSTAR}"), MatchMode::EveryReading);
    let (patterns, owners) = patterns(models, (&any_path, every_path));
    budget.spend(8 * patterns.len())?;
    for class in paths::classes(&patterns, budget)? {
        let matched = class.matched.iter().filter_map(|&p| *owners.get(p)?);
        let matched: Vec<_> = matched.collect();
        each_method(&class.path, &matched, every_path, budget, &mut visit)?;
    }
    Ok(())
}

/// The same, with the paths whose readings fall into several classes. The rules from `first_new`
/// on are the new policy's.
///
/// A rule that allows such a path matches its odd characters with a wildcard, and every reading
/// keeps what comes before that. `allow` and `unless` must match them all; for `ask` and `deny`,
/// each reading takes its turn as the one that counts.
pub fn each_mixed_case(
    models: &[(&RuleModel, bool)],
    first_new: usize,
    budget: &mut StepBudget,
    mut visit: impl FnMut(&RequestClass, &mut StepBudget) -> Result<(), BudgetExhausted>,
) -> Result<(), BudgetExhausted> {
    let any_path = NfaPattern::new(&format!("/{GLOBSTAR}"), MatchMode::EveryReading);
    let (mut patterns, owners) = patterns(models, (&any_path, true));
    let mut stem_of = BTreeMap::new();
    for (position, (model, _)) in models.iter().enumerate().skip(first_new) {
        let own = (model.clauses.first()).filter(|_| model.kind() == Some(RuleKind::Allow));
        for stem in own.into_iter().flat_map(|own| &own.stems) {
            stem_of.insert(patterns.len(), position);
            patterns.push((stem, false));
        }
    }
    budget.spend(8 * patterns.len())?;
    let classes = paths::classes(&patterns, budget)?;
    let owners_of = |class: &paths::PathClass| -> Vec<PatternOwner> {
        let matched = class.matched.iter();
        matched.filter_map(|&p| *owners.get(p)?).collect()
    };
    let stems_of = |class: &paths::PathClass, matched: &[PatternOwner]| -> Vec<usize> {
        let is_allowed = |model: &usize| matched.iter().any(|owner| owner.0 == *model);
        let stems = class.matched.iter().copied();
        (stems.filter(|stem| stem_of.get(stem).is_some_and(is_allowed))).collect()
    };
    let clauses_of =
        |matched: &[PatternOwner]| BTreeSet::from_iter(matched.iter().map(|o| (o.0, o.2)));
    let mut under = BTreeMap::<_, BTreeSet<_>>::new();
    for class in &classes {
        let matched = owners_of(class);
        for stem in stems_of(class, &matched) {
            budget.spend(16 * matched.len())?;
            under.entry(stem).or_default().insert(clauses_of(&matched));
        }
    }
    for class in &classes {
        let matched = owners_of(class);
        if !(matched.iter()).any(|owner| models.get(owner.0).is_some_and(|model| model.1)) {
            continue;
        }
        each_method(&class.path, &matched, false, budget, &mut visit)?;
        let mut visited = HashSet::from([clauses_of(&matched)]);
        for stem in stems_of(class, &matched) {
            let (mut queue, mut seen) =
                (vec![matched.clone()], HashSet::from([clauses_of(&matched)]));
            while let Some(so_far) = queue.pop() {
                for other in under.get(&stem).into_iter().flatten() {
                    budget.spend(16 + 8 * so_far.len())?;
                    let mut both = so_far.clone();
                    both.retain(|&(position, model, number, _)| {
                        let needs_all = number > 0 || model.kind() == Some(RuleKind::Allow);
                        !needs_all || other.contains(&(position, number))
                    });
                    if visited.insert(clauses_of(&both)) {
                        each_method(&class.path, &both, false, budget, &mut visit)?;
                    }
                    if seen.insert(clauses_of(&both)) {
                        queue.push(both);
                    }
                }
            }
        }
    }
    Ok(())
}

/// Every pattern, with whether it is of interest, and beside each the clause that it belongs to.
fn patterns<'a>(
    models: &[(&'a RuleModel<'a>, bool)],
    any_path: (&'a NfaPattern, bool),
) -> (Vec<(&'a NfaPattern, bool)>, Vec<Option<PatternOwner<'a>>>) {
    let (mut patterns, mut owners) = (vec![any_path], vec![None]);
    for (position, &(model, of_interest)) in models.iter().enumerate() {
        for (number, clause) in model.clauses.iter().enumerate() {
            for (pattern, unknown) in &clause.paths {
                patterns.push((pattern, of_interest));
                owners.push(Some((position, model, number, unknown.as_deref())));
            }
            patterns.extend(clause.samples.iter().map(|pattern| (pattern, of_interest)));
            owners.resize(patterns.len(), None);
        }
    }
    (patterns, owners)
}

fn each_method(
    path: &str,
    matched: &[PatternOwner],
    every_path: bool,
    budget: &mut StepBudget,
    visit: &mut impl FnMut(&RequestClass, &mut StepBudget) -> Result<(), BudgetExhausted>,
) -> Result<(), BudgetExhausted> {
    let mut methods = Vec::from([Method::GET, Method::POST, Method::PUT, Method::PATCH]);
    methods.extend([Method::DELETE, Method::HEAD, Method::OPTIONS]);
    // Where no rule is needed, methods that none names get through too.
    methods.extend(every_path.then_some(Method::TRACE));
    let named = (matched.iter()).filter_map(|owner| owner.1.rule.request.methods());
    for method in named.flatten() {
        budget.spend(methods.len())?;
        if !methods.contains(method) {
            methods.push(method.clone());
        }
    }
    // A method override can put any method on a WebSocket's GET.
    let upgrades = [false, true].into_iter();
    for (websocket, method) in upgrades.flat_map(|it| methods.iter().map(move |m| (it, m))) {
        budget.spend(16 + 16 * matched.len())?;
        let hits = matched.chunk_by(|a, b| a.0 == b.0).filter_map(|owners| {
            let &(position, model, ..) = owners.first()?;
            let mut clauses = model.clauses.iter().enumerate().map(|(number, clause)| {
                let any: Vec<_> = match clause.request {
                    None => vec![None],
                    Some(request) if !request.matches_method(method) => return None,
                    Some(_) => (owners.iter().filter(|o| o.2 == number).map(|o| o.3)).collect(),
                };
                let all = &clause.conditions;
                (!any.is_empty()).then_some(ClauseMatch { any, all })
            });
            model.takes(method, websocket).then_some(())?;
            Some(RuleMatch {
                position,
                model,
                own: clauses.next()??,
                exceptions: clauses.flatten().collect(),
            })
        });
        let case = RequestClass {
            method,
            path,
            websocket,
            hits: hits.collect(),
            is_first: method == Method::GET,
        };
        visit(&case, budget)?;
    }
    Ok(())
}

/// Whether one unknown cannot hold without the other: `/${a}/b` lies within `/${a}/**`.
pub fn implies(narrow: &str, wide: &str) -> bool {
    let stem = wide.strip_suffix(GLOBSTAR).filter(|s| s.ends_with('/'));
    wide.starts_with(FILLED) && stem.is_some_and(|stem| format!("{narrow}/").starts_with(stem))
}

impl<'a> RuleModel<'a> {
    fn new(rule: &'a Rule, terms: Option<&'a RuleTerms>, samples: &Params) -> Self {
        let Rule {
            name: _,
            location: _,
            message: _,
            terms: _,
            as_allow: _,
            service,
            request,
            conditions,
            unless,
            effect,
        } = rule;
        let own = Clause::new(Some(request), conditions, effect.kind().mode(), samples);
        let exceptions = unless.iter().map(|exception| {
            let Exception {
                request,
                conditions,
            } = exception;
            let mode = MatchMode::EveryReading;
            Clause::new(request.as_ref(), conditions, mode, samples)
        });
        let asked = (conditions.body.as_ref()).filter(|_| effect.kind() == RuleKind::Ask);
        let demands = terms.map(
            |RuleTerms {
                 when: _,
                 limits,
                 decider,
             }| (limits, decider),
        );
        let fingerprint = (&service.name, request, conditions, unless, effect, demands);
        Self {
            rule,
            terms,
            fingerprint: format!("{fingerprint:?}"),
            clauses: [own].into_iter().chain(exceptions).collect(),
            cannot_grant: asked.map(|body| format!("cannot grant {body:?}")),
        }
    }

    /// Puts the paths with this ending in a class of their own, wherever this rule applies.
    pub fn distinguish_suffix(&mut self, ending: &str) {
        let pattern = NfaPattern::new(&format!("/{GLOBSTAR}{ending}"), MatchMode::EveryReading);
        if let Some(own) = self.clauses.first_mut() {
            own.samples.push(pattern);
        }
    }

    /// `None` for the copy that carries a rule's limits.
    pub fn kind(&self) -> Option<RuleKind> {
        self.terms.is_none().then(|| self.rule.effect.kind())
    }

    fn takes(&self, method: &Method, websocket: bool) -> bool {
        match self.rule.effect {
            Effect::Allow(RuleGrant {
                auth: _,
                also_websocket,
            }) => also_websocket || !websocket,
            Effect::Ask(_) => self.rule.request.grants_method(method),
            Effect::Deny { only_websocket } => !only_websocket || websocket,
        }
    }
}

impl<'a> Clause<'a> {
    fn new(
        request: Option<&'a RequestPattern>,
        conditions: &RuleConditions,
        mode: MatchMode,
        values: &Params,
    ) -> Self {
        let RuleConditions {
            query,
            headers,
            after,
            body,
        } = conditions;
        let mut unknowns = Vec::new();
        unknowns.extend(query.iter().map(|entry| format!("query {entry:?}")));
        unknowns.extend(headers.iter().map(|entry| format!("header {entry:?}")));
        unknowns.extend(body.iter().map(|body| format!("{BODY}{body:?}")));
        if !after.is_empty() {
            unknowns.push(format!("after {:?}", BTreeSet::from_iter(after)));
        }

        let all: Vec<_> = request.into_iter().flat_map(|r| r.tokens()).collect();
        // Which reading of such a pattern counts depends on how the request is spelled.
        let has_readings = request.is_some_and(|r| r.as_str().contains(['%', ';']))
            || (all.iter()).any(|t| t.contains("//") || t.contains("./") || t.ends_with('.'));
        let readings = has_readings.then(|| {
            let text = request.and_then(|r| r.as_str().split_whitespace().nth(1));
            format!("readings {mode:?} {text:?}")
        });
        let (mut paths, mut samples, mut stems) = (Vec::new(), Vec::new(), Vec::new());
        for tokens in all {
            if let Some((start, _)) = tokens.split_once([STAR, GLOBSTAR]) {
                let start = params::widen(start.trim_end_matches(['.', ' ']));
                stems.push(NfaPattern::new(&format!("{start}{GLOBSTAR}"), mode));
            }
            let mut unknown = readings.clone();
            if tokens.contains(PARAM) {
                unknown = unknown.or_else(|| Some(format!("{FILLED}{mode:?} {tokens}")));
                let filled = params::fill(tokens, values, mode);
                samples.extend(filled.map(|tokens| NfaPattern::new(&tokens, mode)));
            }
            paths.push((NfaPattern::new(&params::widen(tokens), mode), unknown));
        }
        Self {
            request,
            paths,
            samples,
            stems,
            conditions: unknowns,
        }
    }
}

impl<'a> RuleMatch<'a> {
    /// Names may repeat.
    pub fn unknowns(&self) -> impl Iterator<Item = &'a str> {
        let clauses = [&self.own].into_iter().chain(&self.exceptions);
        let of_clauses = clauses.flat_map(|clause| {
            let all = clause.all.iter().map(String::as_str);
            clause.any.iter().flatten().copied().chain(all)
        });
        of_clauses.chain(self.model.cannot_grant.as_deref())
    }

    /// Whether it matches when just these unknowns hold.
    pub fn holds(&self, truths: &[&str]) -> bool {
        self.own.holds(truths) && !self.exceptions.iter().any(|clause| clause.holds(truths))
    }

    pub fn always_holds(&self) -> bool {
        self.own.holds(&[]) && self.exceptions.is_empty()
    }

    pub fn is_always_exempt(&self) -> bool {
        self.exceptions.iter().any(|clause| clause.holds(&[]))
    }

    /// Whether it can let the request out by itself.
    pub fn grants(&self, websocket: bool, truths: &[&str]) -> bool {
        let grant = self.model.rule.effect.grant();
        grant.is_some_and(|grant| grant.also_websocket || !websocket)
            && (self.model.cannot_grant.as_deref()).is_none_or(|name| !truths.contains(&name))
    }
}

impl ClauseMatch<'_> {
    fn holds(&self, truths: &[&str]) -> bool {
        (self.any.iter()).any(|unknown| unknown.is_none_or(|name| truths.contains(&name)))
            && self.all.iter().all(|name| truths.contains(&name.as_str()))
    }
}
