//! Picks the preset for an origin, and those of its rules that allow no unseen method.

use std::collections::BTreeSet;

use serde_json::Value;

use super::observed::{ObservedOrigin, ObservedRequest};
use super::paths::{self, PUSH};
use super::{LeftOut, load};
use crate::common::Refusal;
use crate::config::{PRESETS, Preset};
use crate::policy::{HostMap, HostPattern, NamePattern};

type PathTest = fn(&str) -> bool;

/// A registry preset has no hosts and allows reading every path. So it is chosen only if some path
/// passes the first test, which is unique to that registry, and every other path passes the second.
#[rustfmt::skip]
const REGISTRIES: [(&str, PathTest, PathTest); 6] = [
    (
        "pypi",
        |p| p.ends_with(".whl") || p.ends_with(".whl.metadata") || is_python_index(p),
        |p| (p.contains("/packages/") && p.ends_with(".tar.gz")) || (p.contains("/pypi/") && p.ends_with("/json")),
    ),
    (
        "npm",
        |p| p.contains("/-/") && p.ends_with(".tgz"),
        |p| p.contains("/-/") || p.contains("/npm") || p.starts_with("/@") || p.matches('/').count() == 1,
    ),
    (
        "crates",
        |p| p.ends_with(".crate") || (p.contains("/crates/") && p.ends_with("/download")) || is_crate_index(p),
        |p| p.ends_with("/config.json") || p.rsplit('/').skip(1).take(2).any(|s| ["1", "2", "3"].contains(&s)),
    ),
    ("go", |p| p.contains("/@v/") || p.ends_with("/@latest"), |p| p.contains("/sumdb/")),
    ("debian", |p| p.ends_with("/InRelease") || p.ends_with(".deb"), |p| p.contains("/dists/")),
    ("container-registry", |p| p.starts_with("/v2/") && p.contains("/manifests/"), |p| p.starts_with("/v2/")),
];

pub struct PresetIndex {
    blocks: Vec<(&'static Preset, Value)>,
    /// Each host pattern, with its preset's index in `blocks`.
    hosts: HostMap<(HostPattern, usize)>,
}

pub struct PresetMatch {
    pub preset: &'static Preset,
    /// `None` if all of the preset's rules may stay; else those that were used and add no method.
    pub kept_rules: Option<Vec<Value>>,
    /// The request patterns that those rules allow.
    pub covers: BTreeSet<ObservedRequest>,
    /// Where the preset expects its secret, if it takes one.
    pub variable: Option<String>,
    denies: Vec<ObservedRequest>,
}

impl PresetIndex {
    pub fn new() -> anyhow::Result<Self> {
        let (mut blocks, mut hosts) = (Vec::new(), HostMap::default());
        for (index, preset) in PRESETS.iter().enumerate() {
            let block = preset.block()?;
            for host in list(&block, "hosts").iter().filter_map(Value::as_str) {
                let host = HostPattern::parse(host).map_err(anyhow::Error::msg)?;
                hosts.insert(&host.names.clone(), (host, index));
            }
            blocks.push((preset, block));
        }
        Ok(Self { blocks, hosts })
    }

    /// Picks the preset that covers the most, and removes the requests that it denies. Those are
    /// mostly endpoints that issue credentials.
    pub fn best_match(
        &self,
        observed: &mut ObservedOrigin,
        left_out: &mut LeftOut,
    ) -> anyhow::Result<Option<PresetMatch>> {
        let mut best: Option<PresetMatch> = None;
        for (preset, block) in self.candidates(observed) {
            if let Some(matched) = match_preset(preset, block, observed)?
                && (best.as_ref()).is_none_or(|best| best.covers.len() < matched.covers.len())
            {
                best = Some(matched);
            }
        }
        let denied = best.iter().flat_map(|matched| &matched.denies);
        for stats in denied.filter_map(|pattern| observed.patterns.remove(pattern)) {
            left_out.add("that a preset's `deny` rules refuse", stats.count);
        }
        Ok(best)
    }

    fn candidates(&self, observed: &ObservedOrigin) -> Vec<&(&'static Preset, Value)> {
        let NamePattern::Exact(host) = &observed.origin.names else {
            return Vec::new();
        };
        let by_host = (self.hosts.get(host))
            .filter(|(own, _)| {
                (own.scheme, own.port) == (observed.origin.scheme, observed.origin.port)
            })
            .filter_map(|(_, index)| self.blocks.get(*index));
        let paths = || {
            observed
                .patterns
                .values()
                .map(|stats| stats.example.path.as_str())
        };
        let by_shape = (REGISTRIES.iter())
            .filter(|(_, own, other)| paths().any(own) && paths().all(|p| own(p) || other(p)))
            .filter_map(|(name, ..)| self.blocks.iter().find(|(preset, _)| preset.name == *name));
        by_host.chain(by_shape).collect()
    }
}

fn match_preset(
    preset: &'static Preset,
    block: &Value,
    observed: &ObservedOrigin,
) -> anyhow::Result<Option<PresetMatch>> {
    let (name, origin) = (preset.name, &observed.origin);
    let text = format!("services: {{ p: {{ preset: {name}, hosts: [\"{origin}\"] }} }}");
    let policy = load(&text)?.policy;
    let (mut allowed, mut denies, mut methods) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (pattern, stats) in &observed.patterns {
        let outcome = stats.example.judge(origin, &policy);
        match outcome.map(|outcome| outcome.0) {
            Some(Err(Refusal::Denied { .. })) => {
                denies.push(pattern.clone());
                continue;
            }
            Some(Ok(decision)) => {
                allowed.extend(decision.permit().rule().map(|rule| (rule.clone(), pattern)))
            }
            _ => {}
        }
        methods.insert(pattern.method.as_str());
    }
    if allowed.is_empty() {
        return Ok(None);
    }
    let adds_no_method = |rule: &&Value| {
        let own = text_at(rule, "/request").and_then(|request| request.split(' ').next());
        own.is_some_and(|own| own.split('|').all(|method| methods.contains(method)))
    };
    let is_named = |rule: &Value, name: &str| name.strip_prefix("p.") == text_at(rule, "/name");
    let rules = list(block, "allow");
    let used: Vec<_> = (rules.iter().filter(adds_no_method))
        .filter(|rule| allowed.iter().any(|(name, _)| is_named(rule, name)))
        .cloned()
        .collect();
    // A push needs `info/refs` in the same rule, so no preset covers a pushed repository.
    let is_pushed = |pattern: &ObservedRequest| {
        let push = |(path, _)| ObservedRequest::new("POST", &format!("{path}/{PUSH}"));
        (paths::git(&pattern.path).map(push))
            .is_some_and(|push| observed.patterns.contains_key(&push))
    };
    let covers = (allowed.iter())
        .filter(|(_, pattern)| !is_pushed(pattern))
        .filter(|(name, _)| used.iter().any(|rule| is_named(rule, name)))
        .map(|(_, pattern)| (*pattern).clone());
    let variable = ["/placeholder/env", "/placeholder/env/0"].map(|at| text_at(block, at));
    Ok(Some(PresetMatch {
        preset,
        covers: covers.collect(),
        kept_rules: (!rules.iter().all(|rule| adds_no_method(&rule))).then_some(used),
        variable: variable.into_iter().flatten().next().map(str::to_owned),
        denies,
    }))
}

fn list<'a>(block: &'a Value, key: &str) -> &'a [Value] {
    block
        .get(key)
        .and_then(Value::as_array)
        .map_or(&[], Vec::as_slice)
}

fn text_at<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str()
}

/// `/simple/NAME/`, after any prefix.
fn is_python_index(path: &str) -> bool {
    let mut segments = path.rsplit('/');
    segments.next() == Some("") && matches!(segments.nth(1), Some("simple" | "+simple"))
}

/// `/se/rd/serde`, after any prefix.
fn is_crate_index(path: &str) -> bool {
    match path.rsplit('/').take(3).collect::<Vec<_>>()[..] {
        [name, second, first] => (name.get(..2), name.get(2..4)) == (Some(first), Some(second)),
        _ => false,
    }
}
