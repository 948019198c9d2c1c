//! Seeded comparisons with models that share no code with the policy.

use http::Method;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::policy::lookup::hosts::ServiceGroup;
use crate::policy::request::RequestFacts;
use crate::protocols::matching::glob::{self, GlobSyntax};

fn seeded(cases: u32) -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(cases)
    }
}

fn text(pieces: &'static [&str], most: usize) -> impl Strategy<Value = String> {
    vec(select(pieces), 0..=most).prop_map(|pieces| pieces.concat())
}

/// The documented meaning of a path pattern, by brute force.
fn model_match(pattern: &str, path: &str) -> bool {
    let mut tails = (0..=path.len()).filter_map(|at| path.split_at_checked(at));
    if let Some(rest) = pattern.strip_prefix("/**")
        && (rest.is_empty() || rest.starts_with('/'))
        && model_match(rest, path)
    {
        return true;
    }
    if let Some(rest) = pattern.strip_prefix("**") {
        return tails.any(|(_, tail)| model_match(rest, tail));
    }
    if let Some(rest) = pattern.strip_prefix('*') {
        return tails.any(|(head, tail)| !head.contains('/') && model_match(rest, tail));
    }
    match pattern.split_at_checked(1) {
        Some((first, rest)) => (path.strip_prefix(first)).is_some_and(|p| model_match(rest, p)),
        None => path.is_empty(),
    }
}

fn unescape(text: &str) -> String {
    let decoded = percent_encoding::percent_decode_str(text);
    decoded.decode_utf8_lossy().into_owned()
}

/// Drops empty and `.` segments and resolves `..`, as a file system does.
fn clean<'a>(segments: impl Iterator<Item = &'a str>) -> String {
    let mut kept = Vec::new();
    for segment in segments {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    format!("/{}", kept.join("/"))
}

fn file_server(path: &str) -> String {
    clean(unescape(path).split('/'))
}

fn servlet(path: &str) -> String {
    let segments: Vec<_> = (path.split('/').filter_map(|s| s.split(';').next())).collect();
    file_server(&segments.join("/"))
}

fn windows(path: &str) -> String {
    let path = clean(unescape(path).split(['/', '\\']));
    clean(path.split('/').map(|s| s.trim_end_matches(['.', ' '])))
}

fn router(path: &str) -> String {
    let segments = path.split('/').map(|s| unescape(s).replace('/', "%2F"));
    segments.collect::<Vec<_>>().join("/")
}

fn url_parser(path: &str) -> String {
    match path.strip_prefix("//") {
        Some(rest) => clean(unescape(rest).trim_start_matches('/').split('/').skip(1)),
        None => router(path),
    }
}

/// What each model origin serves for `path`, alone and behind a proxy that decodes it.
fn served(path: &str) -> Vec<String> {
    let proxied = unescape(path);
    let proxied = proxied.split(['?', '#']).next().unwrap();
    let origins = [file_server, servlet, windows, router];
    let mut served: Vec<_> = (origins.iter().flat_map(|o| [o(path), o(proxied)])).collect();
    served.push(url_parser(path));
    served
}

#[rustfmt::skip]
fn spelling() -> impl Strategy<Value = String> {
    const SLASHES: &[&str] = &["/", "/", "/", "/", "//", "%2F", "%2f", "%252F", "/;x/", "/./", "%5C"];
    const NAMES: &[&str] = &[
        "admin", "admin", "Admin", "%61dmin", "%2561dmin", "keys", "keys", "KEYS", "k%65ys", "pub",
        "pub", "x", "x.txt", "", "..", "%2e%2e",
    ];
    const ENDS: &[&str] = &[
        "", "", "", "", "", "", "", ";x", "%3Bx", ".", "%20", "%2520", "%2e", "%3F", "%23", ";.txt",
    ];
    (select(&["/", "/", "//"][..]), vec((select(NAMES), select(ENDS), select(SLASHES)), 1..4), any::<bool>())
        .prop_map(|(start, segments, open)| {
            let mut pieces: Vec<_> = segments.iter().flat_map(|&(a, b, c)| [a, b, c]).collect();
            pieces.truncate(pieces.len() - usize::from(open));
            format!("{start}{}", pieces.concat())
        })
}

const PATTERNS: [&str; 6] = [
    "/admin",
    "/admin/keys/**",
    "/pub/*",
    "/*/keys",
    "/**/keys/x",
    "/pub/*.txt",
];

#[test]
fn no_spelling_of_a_path_bypasses_a_deny() {
    let policies = PATTERNS.map(|p| service(&format!("allow: GET /**, deny: ANY {p}")));
    let caught = std::cell::Cell::new(0);
    proptest!(seeded(2500), |(path in spelling())| {
        let served = served(&path);
        for (pattern, policy) in PATTERNS.iter().zip(&policies) {
            if served.iter().any(|path| model_match(pattern, &path.to_lowercase())) {
                let refusal = decide(policy, &format!("GET {path}")).err();
                prop_assert!(refusal.is_some(), "{pattern} serves {served:?}");
                caught.set(caught.get() + u32::from(refusal.unwrap().code() == "denied"));
            }
        }
    });
    let caught = caught.get();
    assert!(caught > 200, "only {caught} spellings reached a rule");
}

#[test]
fn no_spelling_of_a_path_leads_out_of_an_allow() {
    let policies = PATTERNS.map(|p| service(&format!("allow: GET {p}")));
    let allowed = std::cell::Cell::new(0);
    proptest!(seeded(2500), |(path in spelling())| {
        for (pattern, policy) in PATTERNS.iter().zip(&policies) {
            if decide(policy, &format!("GET {path}")).is_ok() {
                allowed.set(allowed.get() + 1);
                for path in served(&path) {
                    // The file-system models drop a final slash, which `allow` does not judge.
                    let inside = model_match(pattern, &path) || model_match(pattern, &format!("{path}/"));
                    prop_assert!(inside, "{pattern} serves {path}");
                }
            }
        }
    });
    let allowed = allowed.get();
    assert!(allowed > 20, "only {allowed} spellings were allowed");
}

fn only_group(policy: &Policy) -> &ServiceGroup {
    let host = Host::parse("a.test").unwrap();
    let index = policy.anonymous_index.as_ref().unwrap();
    let entries: Vec<_> = index.get(&host).collect();
    assert_eq!(entries.len(), 1);
    &entries[0].services
}

fn pattern() -> impl Strategy<Value = String> {
    let pieces = text(&["/", "/", "a", "b", "*", "**", "/**"], 6);
    let patterns = pieces.prop_map(|pieces| format!("/{pieces}"));
    patterns.prop_filter("valid", |pattern| !pattern.contains("***"))
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn the_matcher_agrees_with_brute_force(pattern in pattern(), path in text(&["/", "a", "b"], 7)) {
        let (tokens, path) = (glob::parse(&pattern, GlobSyntax::Path).unwrap(), format!("/{path}"));
        prop_assert_eq!(glob::matches(&tokens[0], &path, GlobSyntax::Path), model_match(&pattern, &path));
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn the_index_misses_no_rule(
        patterns in vec(pattern(), 12),
        paths in vec(text(&["/", "/", "a", "b", "A", "%2F", ";"], 6), 10),
    ) {
        let list = patterns.iter().map(|p| format!("'GET {p}'")).collect::<Vec<_>>().join(", ");
        let policy = service(&format!("allow: [{list}], deny: [{list}]"));
        let (group, headers) = (only_group(&policy), HeaderMap::new());
        for path in paths {
            let target = Target::from_url("GET", &format!("https://a.test/{path}"), &headers).unwrap();
            let facts = RequestFacts::new(Caller::anonymous(), &target, &headers).unwrap();
            for (position, rule) in policy.rules.iter().enumerate() {
                let wanted = |candidate| candidate == position;
                let folded = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
                let found = (group.allow.find(|| target.readings().take(1).map(|r| r.0), wanted))
                    .or(group.deny.find(folded, wanted));
                prop_assert!(found.is_some() || !rule.matches(&Method::GET, &facts), "{rule:?} {path}");
            }
        }
    }
}

#[test]
fn a_request_tries_few_of_many_rules() {
    for shape in [
        "/v1/nN/**",
        "/repos/*/nN",
        "/**/nN/*",
        "/**/v1/nN/items",
        "/files/nN-*",
    ] {
        let rule = |n: u32| shape.replace('N', &n.to_string());
        let service = |n| format!("  s{n}: {{ hosts: a.test, allow: GET {} }}\n", rule(n));
        let services: String = (0..500).map(service).collect();
        let policy = policy(&format!("services:\n{services}"));
        let (path, mut tried) = (rule(499).replace('*', "x"), Vec::new());
        let paths = || [path.as_str()].into_iter();
        only_group(&policy).allow.find(paths, |position| {
            tried.push(position);
            false
        });
        assert_eq!(tried, [499], "{shape}");
    }
}

#[test]
fn many_wildcards_do_not_multiply_the_work() {
    let policy = service(&format!("allow: GET /{}b", "**a*a".repeat(20)));
    assert_verdicts(&policy, &format!("GET /{} => no_rule", "a".repeat(5000)));
}
