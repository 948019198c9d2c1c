//! Writes the `allow` and `deny` rules for requests that no preset covers.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::observed::{ObservedRequest, RequestPatterns};
use super::paths::{self, FETCH, LFS, PUSH, REFS};

#[derive(Default)]
struct RepositoryAccess<'a> {
    methods: BTreeSet<&'a str>,
    endpoints: BTreeSet<&'static str>,
    count: u64,
}

pub fn allow(patterns: &RequestPatterns) -> Vec<String> {
    let mut repositories = BTreeMap::<&str, RepositoryAccess>::new();
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for (request, stats) in patterns {
        if let Some((path, endpoint)) = git(request) {
            let repository = repositories.entry(path).or_default();
            repository.methods.insert(&request.method);
            repository.endpoints.insert(endpoint);
            repository.count += stats.count;
            continue;
        }
        let rule = quote(&format!("{} {}", request.method, request.path));
        let seen = seen_times(stats.count);
        if request.websocket {
            writes.push(format!(
                "{{ request: {rule}, websocket: true }} # REVIEW: a WebSocket can write; {seen}"
            ));
        } else if request.is_write() {
            writes.push(format!("{rule} # REVIEW: a write; {seen}"));
        } else if request.method != "HEAD"
            || !patterns.contains_key(&ObservedRequest::new("GET", &request.path))
        {
            let review = match request.path.split('/').nth(1) {
                Some(first) if first.contains('*') => "REVIEW: a wildcard from the root; ",
                _ => "",
            };
            reads.push(format!("{rule} # {review}{seen}"));
        }
    }
    let git = repositories.iter().map(|(path, own)| own.rule(path));
    git.chain(reads).chain(writes).collect()
}

/// The repositories that were fetched from and never pushed to.
pub fn only_fetched(patterns: &RequestPatterns) -> Vec<&str> {
    let all: BTreeSet<_> = patterns.keys().filter_map(git).collect();
    let paths: BTreeSet<_> = all.iter().map(|(path, _)| *path).collect();
    (paths.into_iter())
        .filter(|path| !all.contains(&(path, PUSH)))
        .collect()
}

/// A write with a wildcard could cover a push, whether by chance or by the agent's design.
pub fn deny(patterns: &RequestPatterns) -> Vec<String> {
    if !(patterns.keys()).any(|request| request.is_write() && request.path.contains('*')) {
        return Vec::new();
    }
    let mut paths = only_fetched(patterns);
    if !paths.is_empty() && !patterns.keys().filter_map(git).any(|(_, end)| end == PUSH) {
        paths = vec!["/**"];
    }
    let rule = |path| quote(&format!("ANY {path}/{PUSH}")) + " # no push was seen";
    paths.into_iter().map(rule).collect()
}

fn git(request: &ObservedRequest) -> Option<(&str, &'static str)> {
    paths::git(&request.path).filter(|&(_, endpoint)| {
        let pair = (request.method.as_str(), endpoint);
        matches!(pair, ("GET", REFS) | ("POST", FETCH | PUSH | LFS)) && !request.websocket
    })
}

impl RepositoryAccess<'_> {
    /// Queries are not logged, and `info/refs` also starts a push, so the path alone is too wide.
    fn rule(&self, path: &str) -> String {
        let methods = Vec::from_iter(self.methods.iter().copied()).join("|");
        let endpoints = match Vec::from_iter(self.endpoints.iter().copied()).as_slice() {
            [one] => one.to_string(),
            several => format!("{{{}}}", several.join(",")),
        };
        let request = quote(&format!("{methods} {path}/{endpoints}"));
        let seen = seen_times(self.count);
        match self.endpoints.contains(PUSH) {
            true => format!(
                "{{ request: {request}, git: {{ fetch: true, push: [\"refs/heads/**\"] }} }} \
                 # REVIEW: a write; the log does not say which refs were pushed; {seen}"
            ),
            false => format!("{{ request: {request}, git: {{ fetch: true }} }} # no push; {seen}"),
        }
    }
}

/// Formats a preset's rule on one line, in YAML's flow style.
pub fn flow(value: &Value) -> String {
    let Value::Object(keys) = value else {
        return value.to_string();
    };
    let pairs = keys
        .iter()
        .map(|(key, value)| format!("{key}: {}", flow(value)));
    format!("{{ {} }}", pairs.collect::<Vec<_>>().join(", "))
}

/// Quotes text as a JSON string, which is also a valid YAML string.
pub fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn seen_times(count: u64) -> String {
    match count {
        1 => "seen once".to_owned(),
        _ => format!("seen {count} times"),
    }
}
