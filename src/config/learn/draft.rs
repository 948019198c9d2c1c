//! Writes the text of a learned policy, with tests that are known to pass.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::bail;

use super::literal::{self, INEXPRESSIBLE};
use super::observed::{ObservedOrigin, ObservedRequest, RequestPatterns};
use super::paths::{self, PUSH};
use super::presets::{PresetIndex, PresetMatch};
use super::rules::{self, quote, seen_times};
use super::{LeftOut, load};
use crate::common::Scheme;
use crate::config::Verdict;
use crate::policy::{HostPattern, Policy};

const HEADER: &str = "\
# Drafted by `keystile learn`. The agent chose what is in the log, so read this before you use it,
# above all the lines marked REVIEW. The log has no `upstream` settings, roles or limits.
";
const WITH_POLICY: &str = "\
# This is only what the given policy lacks. Merge it in, and add new services to their roles.
";

#[derive(Default)]
struct LearnedPolicy {
    /// From each secret's name to its variable.
    secrets: BTreeMap<String, String>,
    names: BTreeSet<String>,
    services: Vec<String>,
    /// What each service is meant to allow and to refuse.
    expected: Vec<ExpectedVerdicts>,
}

struct ExpectedVerdicts {
    origin: HostPattern,
    /// Examples, each with the number of requests that it stands for.
    allowed: Vec<(ObservedRequest, u64)>,
    refused: Vec<ObservedRequest>,
}

pub fn write(
    origins: Vec<ObservedOrigin>,
    existing: Option<&Policy>,
    mut left_out: LeftOut,
) -> anyhow::Result<String> {
    let presets = PresetIndex::new()?;
    let mut draft = LearnedPolicy::default();
    let taken = existing.iter().flat_map(|policy| policy.services());
    draft.names = taken.map(|service| service.name.to_string()).collect();
    let host_and_port =
        |observed: &ObservedOrigin| (observed.origin.names.clone(), observed.origin.port);
    let inspected: HashSet<_> = origins
        .iter()
        .filter(|s| !s.is_tunnel())
        .map(host_and_port)
        .collect();
    for mut observed in origins {
        if observed.is_tunnel()
            && (inspected.contains(&host_and_port(&observed)) || observed.listed_by.is_some())
        {
            let count = observed.patterns.values().map(|stats| stats.count).sum();
            left_out.add(
                "for a tunnel that would get round the rules of its host",
                count,
            );
            continue;
        }
        let matched =
            match observed.listed_by.is_some() || observed.is_literal || observed.is_tunnel() {
                true => None,
                false => presets.best_match(&mut observed, &mut left_out)?,
            };
        draft.add(observed, matched);
    }

    let body = draft.body();
    let tests = draft.tests(&load(&body)?.policy, &mut left_out);
    let mut text = HEADER.to_owned();
    text += match (existing, draft.services.is_empty()) {
        (Some(_), true) => "# There is nothing to add to the given policy.\n",
        (Some(_), false) => WITH_POLICY,
        (None, true) => "# There was no request to learn from, so this refuses everything.\n",
        (None, false) => "",
    };
    for (why, count) in left_out.0 {
        let noun = if count == 1 { "request" } else { "requests" };
        text += &format!("# Left out: {count} {noun} {why}.\n");
    }
    text += &body;
    if !tests.is_empty() {
        text += &format!("\ntests:\n{tests}");
    }
    if let Some(failure) = load(&text)?.failing_tests().next() {
        bail!("the draft fails its own check: {failure}");
    }
    Ok(text)
}

impl LearnedPolicy {
    fn add(&mut self, mut observed: ObservedOrigin, matched: Option<PresetMatch>) {
        self.expected.push(ExpectedVerdicts::of(&observed));
        let origin = observed.origin.to_string();
        let preferred = matched
            .as_ref()
            .map_or(&*origin, |matched| matched.preset.name);
        let name = literal::service_name(preferred, &mut self.names);
        let mut lines = Vec::new();
        if let Some(service) = &observed.listed_by {
            lines.push(format!(
                "# Add these rules to `{service}`, which lists this host (`also_allow` with a preset)."
            ));
        }
        lines.push(format!("{}:", quote(&name)));
        if let Some((request, stats)) = observed
            .patterns
            .iter()
            .find(|(request, _)| request.is_tunnel())
        {
            let seen = seen_times(stats.count);
            lines.push(format!(
                "  hosts: [{}]",
                quote(&request.url(&observed.origin))
            ));
            lines.push(format!(
                "  tunnel: true # REVIEW: anything can pass unread; {seen}"
            ));
            return self.push(lines);
        }
        let plain = (observed.origin.scheme == Scheme::Http).then_some(" # not encrypted");
        let plain = plain.unwrap_or_default();
        lines.push(format!("  hosts: [{}]{plain}", quote(&origin)));

        let deny = rules::deny(&observed.patterns);
        let (mut key, mut allow) = ("allow", Vec::new());
        if let Some(matched) = &matched {
            let covered: RequestPatterns = (matched.covers.iter())
                .filter_map(|pattern| observed.patterns.remove_entry(pattern))
                .collect();
            lines.push(preset_line(matched, &covered));
            match &matched.kept_rules {
                Some(only) => allow.extend(only.iter().map(preset_rule)),
                None => key = "also_allow",
            }
        }
        lines.extend(self.secret_lines(&observed, matched.as_ref()));
        observed.merge_siblings();
        allow.extend(rules::allow(&observed.patterns));
        for (key, rules) in [(key, allow), ("deny", deny)] {
            lines.extend((!rules.is_empty()).then(|| format!("  {key}:")));
            lines.extend(rules.iter().map(|rule| format!("    - {rule}")));
        }
        self.push(lines);
    }

    /// The log names a secret, but not its source or how it is injected. So a secret is attached
    /// only with a preset, and only if every request behind the learned rules carried it.
    fn secret_lines(
        &mut self,
        observed: &ObservedOrigin,
        matched: Option<&PresetMatch>,
    ) -> Vec<String> {
        let variable = matched.and_then(|matched| matched.variable.as_ref());
        let secrets: Vec<_> = observed
            .secrets
            .iter()
            .map(|name| literal::name(name, "-_."))
            .collect();
        if let ([secret], Some(variable)) = (&secrets[..], variable)
            && observed
                .patterns
                .values()
                .all(|stats| stats.always_had_secret)
        {
            (self.secrets.entry(secret.clone())).or_insert_with(|| variable.clone());
            return vec![format!("  secret: {}", quote(secret))];
        }
        let note = |name| {
            format!("  # REVIEW: requests carried the secret `{name}`; add `secret` and `inject`.")
        };
        let notes = secrets
            .iter()
            .filter(|_| observed.listed_by.is_none())
            .map(note);
        let keep = "  auth: keep # the sandbox's own key passes; better to put `secret` here";
        notes.chain(variable.map(|_| keep.to_owned())).collect()
    }

    fn push(&mut self, lines: Vec<String>) {
        (self.services).push(lines.iter().map(|line| format!("  {line}\n")).collect());
    }

    fn body(&self) -> String {
        let mut text = "version: 1\n".to_owned();
        if !self.secrets.is_empty() {
            text += "\n# REVIEW: the log does not say where these come from.\nsecrets:\n";
            for (name, variable) in &self.secrets {
                text += &format!("  {}: {{ env: {variable} }}\n", quote(name));
            }
        }
        if !self.services.is_empty() {
            text += &format!("\nservices:\n{}", self.services.join("\n"));
        }
        text
    }

    /// Judges an example of everything that was seen, and keeps a few for each service as tests.
    fn tests(&self, policy: &Policy, left_out: &mut LeftOut) -> String {
        let mut text = String::new();
        for expected in &self.expected {
            let origin = &expected.origin;
            let mut methods = HashSet::new();
            for (request, count) in &expected.allowed {
                if request.judge(origin, policy).map(|j| j.verdict()) != Some(Verdict::Allow) {
                    left_out.add(INEXPRESSIBLE, *count);
                } else if methods.insert((&request.method, request.websocket)) {
                    text += &test(request, origin, Verdict::Allow);
                }
            }
            for request in &expected.refused {
                text += &test(request, origin, Verdict::Deny);
            }
        }
        text
    }
}

impl ExpectedVerdicts {
    fn of(observed: &ObservedOrigin) -> Self {
        let allowed: Vec<_> = (observed.patterns.values())
            .map(|stats| (stats.example.clone(), stats.count))
            .collect();
        let is_unseen = |method: &&str| allowed.iter().all(|(seen, _)| seen.method != *method);
        let unseen = ["DELETE", "PUT", "POST", "PATCH"]
            .into_iter()
            .find(is_unseen);
        let other_method = (allowed
            .first()
            .filter(|_| !observed.is_tunnel())
            .zip(unseen))
        .map(|((seen, _), method)| ObservedRequest::new(method, &seen.path));
        let push = (rules::only_fetched(&observed.patterns).first())
            .map(|path| ObservedRequest::new("POST", &format!("{path}/{PUSH}")));
        Self {
            origin: observed.origin.clone(),
            refused: other_method.into_iter().chain(push).collect(),
            allowed,
        }
    }
}

fn preset_line(matched: &PresetMatch, covered: &RequestPatterns) -> String {
    let summary = matched.preset.yaml.lines().next().unwrap_or_default();
    let summary = summary.trim_start_matches(['#', ' ']);
    let writes =
        |request: &ObservedRequest| request.is_write() && paths::git(&request.path).is_none();
    let review = match matched.kept_rules.is_none() && covered.keys().any(writes) {
        true => "REVIEW: allows writes. ",
        // A registry preset has no hosts, so it was picked from paths that the agent chose.
        false if !matched.preset.yaml.contains("\nhosts:") => "REVIEW: guessed from the paths. ",
        false => "",
    };
    format!("  preset: {} # {review}{summary}", matched.preset.name)
}

fn preset_rule(rule: &serde_json::Value) -> String {
    let request = rule.get("request").and_then(|request| request.as_str());
    match request.is_some_and(|request| request.starts_with("GET ")) {
        true => format!("{} # from the preset", rules::flow(rule)),
        false => format!("{} # REVIEW: a write; from the preset", rules::flow(rule)),
    }
}

fn test(request: &ObservedRequest, origin: &HostPattern, expect: Verdict) -> String {
    let line = quote(&format!("{} {}", request.method, request.url(origin)));
    let data = (request.data()).map_or(String::new(), |data| format!(", data: {}", quote(data)));
    format!("  - {{ request: {line}{data}, expect: {expect} }}\n")
}
