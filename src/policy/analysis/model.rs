//! The analysis' model of the rules: exact for methods and paths, with every other condition an
//! unknown that is named by its compiled form. Equal names are the same condition.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use http::Method;

use super::paths::{self, Pattern};
use super::{Budget, GaveUp};
use crate::common::limit::Limit;
use crate::common::sandbox::Params;
use crate::policy::{
    Effect, Excuse, Fields, Grant, Kind, Limited, Match, Policy, RequestPattern, Rule,
};
use crate::protocols::matching::glob::{GLOBSTAR, PARAM, STAR};
use crate::protocols::matching::params;

/// Starts the name of a condition on the body.
pub const BODY: &str = "body ";
const FILLED: &str = "filled ";

/// A rule, or the `deny`-style copy of it that decides when its limits apply.
pub struct Line<'a> {
    pub rule: &'a Rule,
    /// Empty except in that copy.
    pub limits: &'a [Arc<Limit>],
    /// Equal for rules that behave the same, provided that services of the same name do.
    pub meaning: String,
    /// The rule's own conditions, and then each entry of `unless`.
    parts: Vec<Part<'a>>,
    /// The unknown that says that an `ask` on the body covers an action but cannot grant it.
    cannot_grant: Option<String>,
}

struct Part<'a> {
    request: Option<&'a RequestPattern>,
    /// A pattern with an unknown matches at least the paths that the real one does.
    paths: Vec<(Pattern, Option<String>)>,
    /// With sample parameters. They decide nothing, but bring up paths that make good examples.
    samples: Vec<Pattern>,
    /// For each pattern with a wildcard, all paths that begin as it does.
    stems: Vec<Pattern>,
    conditions: Vec<String>,
}

/// A class of requests, and the rules that may match it.
pub struct Case<'a> {
    pub method: &'a Method,
    pub path: &'a str,
    pub websocket: bool,
    pub hits: Vec<Hit<'a>>,
    /// Whether this is the first of a run of cases that differ only in their method.
    pub is_first: bool,
}

/// A pattern that a path matches: the rule's index, the rule, its clause's index, and an unknown.
type Owner<'a> = (usize, &'a Line<'a>, usize, Option<&'a str>);

pub struct Hit<'a> {
    /// The rule's index in the list that `each_case` was given.
    pub position: usize,
    pub line: &'a Line<'a>,
    own: Test<'a>,
    excuses: Vec<Test<'a>>,
}

struct Test<'a> {
    /// One of these unknowns must hold. `None` always does.
    any: Vec<Option<&'a str>>,
    all: &'a [String],
}

/// For each of the policy's rules, its model and that of its limits.
pub fn lines<'a>(policy: &'a Policy, samples: &Params) -> Vec<Vec<Line<'a>>> {
    let of_rule = |rule: &'a Rule| {
        let for_limits = rule.limited.as_deref();
        let for_limits =
            for_limits.map(|Limited { when, limits }| Line::new(when, limits, samples));
        let own = Line::new(rule, &[], samples);
        [own].into_iter().chain(for_limits).collect()
    };
    policy.rules.iter().map(of_rule).collect()
}

/// Visits every class of requests that a rule of interest may match, and perhaps others.
/// With `every_path`, it leaves none out.
pub fn each_case(
    lines: &[(&Line, bool)],
    every_path: bool,
    budget: &mut Budget,
    mut visit: impl FnMut(&Case, &mut Budget) -> Result<(), GaveUp>,
) -> Result<(), GaveUp> {
    let any_path = Pattern::new(&format!("/{GLOBSTAR}"), Match::Surely);
    let (patterns, owners) = patterns(lines, (&any_path, every_path));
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
    lines: &[(&Line, bool)],
    first_new: usize,
    budget: &mut Budget,
    mut visit: impl FnMut(&Case, &mut Budget) -> Result<(), GaveUp>,
) -> Result<(), GaveUp> {
    let any_path = Pattern::new(&format!("/{GLOBSTAR}"), Match::Surely);
    let (mut patterns, owners) = patterns(lines, (&any_path, true));
    let mut stem_of = BTreeMap::new();
    for (position, (line, _)) in lines.iter().enumerate().skip(first_new) {
        let own = (line.parts.first()).filter(|_| line.kind() == Some(Kind::Allow));
        for stem in own.into_iter().flat_map(|own| &own.stems) {
            stem_of.insert(patterns.len(), position);
            patterns.push((stem, false));
        }
    }
    budget.spend(8 * patterns.len())?;
    let classes = paths::classes(&patterns, budget)?;
    let owners_of = |class: &paths::Class| -> Vec<Owner> {
        let matched = class.matched.iter();
        matched.filter_map(|&p| *owners.get(p)?).collect()
    };
    let stems_of = |class: &paths::Class, matched: &[Owner]| -> Vec<usize> {
        let is_allowed = |line: &usize| matched.iter().any(|owner| owner.0 == *line);
        let stems = class.matched.iter().copied();
        (stems.filter(|stem| stem_of.get(stem).is_some_and(is_allowed))).collect()
    };
    let parts = |matched: &[Owner]| BTreeSet::from_iter(matched.iter().map(|o| (o.0, o.2)));
    let mut under = BTreeMap::<_, BTreeSet<_>>::new();
    for class in &classes {
        let matched = owners_of(class);
        for stem in stems_of(class, &matched) {
            budget.spend(16 * matched.len())?;
            under.entry(stem).or_default().insert(parts(&matched));
        }
    }
    for class in &classes {
        let matched = owners_of(class);
        if !(matched.iter()).any(|owner| lines.get(owner.0).is_some_and(|line| line.1)) {
            continue;
        }
        each_method(&class.path, &matched, false, budget, &mut visit)?;
        let mut visited = HashSet::from([parts(&matched)]);
        for stem in stems_of(class, &matched) {
            let (mut queue, mut seen) = (vec![matched.clone()], HashSet::from([parts(&matched)]));
            while let Some(so_far) = queue.pop() {
                for other in under.get(&stem).into_iter().flatten() {
                    budget.spend(16 + 8 * so_far.len())?;
                    let mut both = so_far.clone();
                    both.retain(|&(position, line, number, _)| {
                        let needs_all = number > 0 || line.kind() == Some(Kind::Allow);
                        !needs_all || other.contains(&(position, number))
                    });
                    if visited.insert(parts(&both)) {
                        each_method(&class.path, &both, false, budget, &mut visit)?;
                    }
                    if seen.insert(parts(&both)) {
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
    lines: &[(&'a Line<'a>, bool)],
    any_path: (&'a Pattern, bool),
) -> (Vec<(&'a Pattern, bool)>, Vec<Option<Owner<'a>>>) {
    let (mut patterns, mut owners) = (vec![any_path], vec![None]);
    for (position, &(line, of_interest)) in lines.iter().enumerate() {
        for (number, part) in line.parts.iter().enumerate() {
            for (pattern, unknown) in &part.paths {
                patterns.push((pattern, of_interest));
                owners.push(Some((position, line, number, unknown.as_deref())));
            }
            patterns.extend(part.samples.iter().map(|pattern| (pattern, of_interest)));
            owners.resize(patterns.len(), None);
        }
    }
    (patterns, owners)
}

fn each_method(
    path: &str,
    matched: &[Owner],
    every_path: bool,
    budget: &mut Budget,
    visit: &mut impl FnMut(&Case, &mut Budget) -> Result<(), GaveUp>,
) -> Result<(), GaveUp> {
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
    for (websocket, method) in [false, true]
        .into_iter()
        .flat_map(|websocket| methods.iter().map(move |method| (websocket, method)))
    {
        budget.spend(16 + 16 * matched.len())?;
        let hits = matched.chunk_by(|a, b| a.0 == b.0).filter_map(|owners| {
            let &(position, line, ..) = owners.first()?;
            let mut tests = line.parts.iter().enumerate().map(|(number, part)| {
                let any: Vec<_> = match part.request {
                    None => vec![None],
                    Some(request) if !request.matches_method(method) => return None,
                    Some(_) => (owners.iter().filter(|o| o.2 == number).map(|o| o.3)).collect(),
                };
                let all = &part.conditions;
                (!any.is_empty()).then_some(Test { any, all })
            });
            line.takes(method, websocket).then_some(())?;
            Some(Hit {
                position,
                line,
                own: tests.next()??,
                excuses: tests.flatten().collect(),
            })
        });
        let case = Case {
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

impl<'a> Line<'a> {
    fn new(rule: &'a Rule, limits: &'a [Arc<Limit>], samples: &Params) -> Self {
        let Rule {
            name: _,
            place: _,
            message: _,
            limited: _,
            plain: _,
            service,
            request,
            fields,
            unless,
            effect,
        } = rule;
        let own = Part::new(Some(request), fields, effect.kind().mode(), samples);
        let excuses = unless.iter().map(|Excuse { request, fields }| {
            Part::new(request.as_ref(), fields, Match::Surely, samples)
        });
        let asked = (fields.content.as_ref()).filter(|_| effect.kind() == Kind::Ask);
        let meaning = (&service.name, request, fields, unless, effect, limits);
        Self {
            rule,
            limits,
            meaning: format!("{meaning:?}"),
            parts: [own].into_iter().chain(excuses).collect(),
            cannot_grant: asked.map(|content| format!("cannot grant {content:?}")),
        }
    }

    /// Puts the paths with this ending in a class of their own, wherever this rule applies.
    pub fn tell_apart(&mut self, ending: &str) {
        let pattern = Pattern::new(&format!("/{GLOBSTAR}{ending}"), Match::Surely);
        if let Some(own) = self.parts.first_mut() {
            own.samples.push(pattern);
        }
    }

    /// `None` for the copy that carries a rule's limits.
    pub fn kind(&self) -> Option<Kind> {
        self.limits.is_empty().then(|| self.rule.effect.kind())
    }

    fn takes(&self, method: &Method, websocket: bool) -> bool {
        match self.rule.effect {
            Effect::Allow(Grant {
                auth: _,
                also_websocket,
            }) => also_websocket || !websocket,
            Effect::Ask(_) => self.rule.request.grants_method(method),
            Effect::Deny { only_websocket } => !only_websocket || websocket,
        }
    }
}

impl<'a> Part<'a> {
    fn new(
        request: Option<&'a RequestPattern>,
        fields: &Fields,
        mode: Match,
        values: &Params,
    ) -> Self {
        let Fields {
            query,
            headers,
            after,
            content,
        } = fields;
        let mut conditions = Vec::new();
        conditions.extend(query.iter().map(|entry| format!("query {entry:?}")));
        conditions.extend(headers.iter().map(|entry| format!("header {entry:?}")));
        conditions.extend(content.iter().map(|content| format!("{BODY}{content:?}")));
        if !after.is_empty() {
            conditions.push(format!("after {:?}", BTreeSet::from_iter(after)));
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
                stems.push(Pattern::new(&format!("{start}{GLOBSTAR}"), mode));
            }
            let mut unknown = readings.clone();
            if tokens.contains(PARAM) {
                unknown = unknown.or_else(|| Some(format!("{FILLED}{mode:?} {tokens}")));
                let filled = params::fill(tokens, values, mode);
                samples.extend(filled.map(|tokens| Pattern::new(&tokens, mode)));
            }
            paths.push((Pattern::new(&params::widen(tokens), mode), unknown));
        }
        Self {
            request,
            paths,
            samples,
            stems,
            conditions,
        }
    }
}

impl<'a> Hit<'a> {
    /// Names may repeat.
    pub fn unknowns(&self) -> impl Iterator<Item = &'a str> {
        let tests = [&self.own].into_iter().chain(&self.excuses);
        let of_tests = tests.flat_map(|test| {
            let all = test.all.iter().map(String::as_str);
            test.any.iter().flatten().copied().chain(all)
        });
        of_tests.chain(self.line.cannot_grant.as_deref())
    }

    /// Whether it matches when just these unknowns hold.
    pub fn holds(&self, truths: &[&str]) -> bool {
        self.own.holds(truths) && !self.excuses.iter().any(|test| test.holds(truths))
    }

    pub fn always_holds(&self) -> bool {
        self.own.holds(&[]) && self.excuses.is_empty()
    }

    pub fn is_always_excused(&self) -> bool {
        self.excuses.iter().any(|test| test.holds(&[]))
    }

    /// Whether it can let the request out by itself.
    pub fn grants(&self, websocket: bool, truths: &[&str]) -> bool {
        let grant = self.line.rule.effect.grant();
        grant.is_some_and(|grant| grant.also_websocket || !websocket)
            && (self.line.cannot_grant.as_deref()).is_none_or(|name| !truths.contains(&name))
    }
}

impl Test<'_> {
    fn holds(&self, truths: &[&str]) -> bool {
        (self.any.iter()).any(|unknown| unknown.is_none_or(|name| truths.contains(&name)))
            && self.all.iter().all(|name| truths.contains(&name.as_str()))
    }
}
