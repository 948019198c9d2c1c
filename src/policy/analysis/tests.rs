//! The analysis against brute force, and a table of changes that users make.

use http::{HeaderMap, Method};

use super::outcome::{AccessLevel, PolicyOutcome};
use super::settings::PolicyPair;
use super::{RuleWarning, diff, unused_rules};
use crate::common::Target;
use crate::config::PolicySource;
use crate::policy::Caller;
use crate::policy::decide::CallerPolicy;
use crate::policy::{Auth, Decision, Policy, RuleLocation};

fn load(yaml: &str) -> Policy {
    let file = tempfile::NamedTempFile::new().unwrap();
    let secrets = "secrets: { k: { env: K }, l: { env: L } }";
    std::fs::write(&file, format!("{secrets}\n{yaml}")).unwrap();
    let (file, presets) = (Some(file.path().into()), Vec::new());
    let config = PolicySource {
        file,
        presets,
        ..PolicySource::default()
    }
    .load();
    config.unwrap_or_else(|e| panic!("{e}\n{yaml}")).policy
}

fn service(keys: &str) -> Policy {
    let service = format!("hosts: a.test, secret: k, {keys}");
    load(&format!("services: {{ a: {{ {service} }} }}"))
}

fn answer(old: &Policy, new: &Policy) -> &'static str {
    let diff = diff(old, new, &|old, new| old == new);
    assert!(diff.is_complete);
    match diff.changes.first() {
        None => "same",
        Some(change) if change.certain => "widens",
        Some(_) => "may",
    }
}

#[test]
fn changes_are_judged_by_meaning() {
    let table = "
        allow: [GET /a, GET /b] => allow: ['GET /{b,a}'] => same
        allow: [GET /a/**] => allow: [GET /a, GET /a/*, HEAD /a/*/**] => same
        allow: [GET /a/*] => allow: [GET /a/**] => widens
        allow: [HEAD /a] => allow: [GET /a] => widens
        allow: [ANY /a] => allow: [PURGE /a] => widens
        allow: [GET /a] => allow: [GET /A] => widens
        allow: [GET /**], deny: [GET /a] => allow: [GET /**], deny: [GET /A] => same
        allow: [GET /**], deny: [GET /a] => allow: [GET /**], deny: [GET /a/] => same
        allow: [GET /**], deny: [GET /a/**] => allow: [GET /**], deny: [GET /a] => widens
        allow: [GET /a], deny: [GET /b] => allow: [GET /a] => same
        ask: [GET /a] => allow: [GET /a] => widens
        allow: [GET /**] => allow: [GET /**], ask: [GET /a] => same
        allow: [GET /a] => allow: [{ request: GET /a, websocket: true }] => widens
        allow: [GET /a] => allow: [{ request: GET /a, query: { q: x } }] => same
        allow: [{ request: GET /a, query: { q: x } }] => allow: [{ request: GET /a, query: { q: y } }] => may
        allow: [GET /a], auth: none => allow: [GET /a] => widens
        allow: [GET /a] => allow: [GET /a], cookies: true => widens
        allow: [GET /a] => allow: [GET /a], upstream: { address: 'b.test:443' } => widens
        allow: [GET /a], leak_guard: refuse => allow: [GET /a], leak_guard: record => may
        allow: [GET /a/**, GET /b/*] => allow: ['GET /{a/**,b/*}'] => same
        allow: [GET /a, POST /a] => allow: [GET|POST /a] => same
        allow: [GET /a/*, GET /a/*/*] => allow: ['GET /a/{*,*/*}'] => may
        allow: ['GET /{a,a/*}', 'GET /{a/*,a/*/*}', 'GET /{a,a/*/*}'] => allow: ['GET /{a,a/*,a/*/*}'] => may
        ask: [GET /a, POST /a] => ask: [GET|POST /a] => may
        allow: [GET /**], deny: [{ request: GET /a/**, unless: [{ request: GET /a/* }, { request: GET /a/*/* }] }] => allow: [GET /**], deny: [{ request: GET /a/**, unless: [{ request: 'GET /a/{*,*/*}' }] }] => may
        allow: [GET /a] => allow: [GET /a, GET /b%2Fc] => widens";
    for line in table.trim().lines() {
        let parts: Vec<_> = line.trim().split(" => ").collect();
        let (old, new) = (service(parts[0]), service(parts[1]));
        assert_eq!(answer(&old, &new), parts[2], "{line}");
    }
}

#[test]
fn a_parameter_stands_for_every_value() {
    let policy = |keys| {
        load(&format!(
            "roles: {{ r: {{ services: [a], params: [p] }} }}\n\
             services: {{ a: {{ hosts: a.test, {keys} }} }}"
        ))
    };
    let own = policy("allow: ['GET /${p}/**']");
    assert_eq!(answer(&own, &policy("allow: ['GET /${p}/x']")), "same");
    assert_eq!(answer(&own, &policy("allow: [GET /*/x]")), "widens");
    let guarded = policy("allow: ['GET /${p}/**'], deny: [GET /vault/**]");
    assert_eq!(answer(&guarded, &own), "may");
}

/// Each entry is one choice, so that a policy can be changed in one place.
type Genes = [usize; 24];

fn yaml(genes: &Genes) -> String {
    let mut genes = genes.iter();
    let mut pick = |options: &[&'static str]| options[genes.next().unwrap() % options.len()];
    let mut text = format!(
        "unmatched: {}\nblock: [{}]\nservices:\n",
        pick(&["deny", "deny", "ask", "observe"]),
        pick(&["", "", "b.a.test", "'**.a.test'"]),
    );
    for name in ["s", "t"] {
        let hosts = "a.test a.test *.a.test **.a.test b.a.test **";
        let hosts = pick(&Vec::from_iter(hosts.split(' ')));
        let secret = pick(&["secret: k", "secret: l", "cookies: false"]);
        let secret = if hosts == "**" {
            "cookies: false"
        } else {
            secret
        };
        text += &format!("  {name}:\n    hosts: ['{hosts}']\n    {secret}\n");
        for key in ["allow:\n", "", "ask:\n", "deny:\n"] {
            let method = pick(&["GET", "HEAD", "POST", "ANY"]);
            let paths = [
                "/**", "/a", "/A", "/a/", "/*", "/a/*", "/a/**", "/**/b", "/a*", "/{a,b}/b",
            ];
            let indent = if key.is_empty() { "" } else { "    " };
            text += &format!("{indent}{key}      - '{method} {}'\n", pick(&paths));
        }
    }
    text
}

/// What the decision code makes of every small request. They cover each class of `yaml`'s policies.
fn outcomes(policy: &Policy) -> Vec<PolicyOutcome> {
    let params = Default::default();
    let view = CallerPolicy::new(policy, Caller::new("", &params)).ok();
    let mut paths = vec!["/".to_owned()];
    for first in ["a", "A", "b", "B", "ax", "Ax", "x"] {
        let rests = [
            "", "/", "/b", "/B", "/x", "/b/", "/x/", "/x/b", "/x/B", "/x/x", "/x/b/",
        ];
        paths.extend(rests.map(|rest| format!("/{first}{rest}")));
    }
    let mut all = Vec::new();
    for host in "a.test b.a.test c.a.test c.c.a.test z.test z.test:81".split(' ') {
        let target = Target::from_url("GET", &format!("https://{host}/"), &Default::default());
        let origin = target.unwrap().origin().clone();
        for method in [Method::GET, Method::HEAD, Method::POST, Method::PUT] {
            let real =
                |path| PolicyOutcome::real(view, &origin, &method, &format!("{origin}{path}"));
            all.extend(paths.iter().map(real));
        }
    }
    all
}

#[test]
fn diff_agrees_with_brute_force() {
    let mut random = fastrand::Rng::with_seed(6);
    let mut widened = 0;
    for _ in 0..80 {
        let mut genes: Genes = std::array::from_fn(|_| random.usize(..60));
        let before = yaml(&genes);
        genes[random.usize(..22)] = random.usize(..60);
        let after = yaml(&genes);
        let (old, new) = (&load(&before), &load(&after));
        let pair = PolicyPair {
            old,
            new,
            same_secret: &|old, new| old == new,
            only_refusals: false,
        };
        let both = outcomes(old).into_iter().zip(outcomes(new));
        let reasons = Vec::from_iter(both.flat_map(|(old, new)| pair.of_request(&old, &new)));
        let answer = answer(old, new);
        let context = format!("{answer}\n{before}\n{after}");
        assert!(reasons.is_empty() || answer != "same", "{context}");
        let is_sure = reasons.iter().any(|reason| reason.is_sure);
        assert_eq!(is_sure, answer == "widens", "{context}");
        widened += usize::from(answer == "widens");
    }
    assert!((5..75).contains(&widened), "{widened}");
}

/// The verdict on each request that stands for several, by rank, and whether it gets the secret.
fn compound_outcomes(policy: &Policy) -> Vec<(u8, bool)> {
    let params = Default::default();
    let view = CallerPolicy::new(policy, Caller::new("", &params)).unwrap();
    let mut all = Vec::new();
    for path in
        "/a /a/x /a/x%2Fy /a%2Fb /a;x /a/x;y/b /a/%3Fx/b /a/x%2Fy%2Fb /a//b /ax%2Fb".split(' ')
    {
        for (method, other) in [
            ("GET", "GET"),
            ("POST", "GET"),
            ("POST", "PUT"),
            ("GET", "POST"),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("x-http-method-override", other.parse().unwrap());
            let target = Target::from_url(method, &format!("https://a.test{path}"), &headers);
            all.push(match view.decide(&target.unwrap(), &headers, None, &[]) {
                Ok(Decision::Permit(permit)) => (2, permit.auth == Auth::Inject),
                Ok(Decision::Ask(ask)) => (1, ask.permit.auth == Auth::Inject),
                Err(_) => (0, false),
            });
        }
    }
    all
}

#[test]
fn regrouped_rules_are_never_the_same_where_a_compound_request_gains() {
    let mut random = fastrand::Rng::with_seed(8);
    let (mut gains, mut same) = (0, 0);
    for _ in 0..150 {
        let mut pick = |options: &[&'static str]| options[random.usize(..options.len())];
        let paths = ["a", "a/*", "a/*/*", "a/**", "*", "a*", "*/b", "**"];
        let [p, q, r] = [(); 3].map(|()| pick(&paths));
        let key = pick(&["allow", "allow", "ask"]);
        let service = |name, rules: String| {
            format!("  {name}: {{ hosts: a.test, secret: k, {key}: [{rules}] }}\n")
        };
        let bare = |rule: String| format!("{{ request: '{rule}', auth: none }}");
        let (one, other) = match pick(&["paths", "methods", "services", "secret"]) {
            "paths" => (
                service("s", format!("'ANY /{p}', 'ANY /{q}'")),
                service("s", format!("'ANY /{{{p},{q}}}'")),
            ),
            "methods" => (
                service("s", format!("'GET /{p}', 'POST /{p}'")),
                service("s", format!("'GET|POST /{p}'")),
            ),
            "services" => (
                service("s", format!("'GET /{p}'")) + &service("t", format!("'POST /{q}'")),
                service("s", format!("'GET /{p}', 'POST /{q}'")),
            ),
            _ => {
                let [p, q, both] =
                    [p, q, &format!("{{{p},{q}}}")].map(|p| bare(format!("ANY /{p}")));
                (
                    service("s", format!("{p}, {q}, 'ANY /{r}'")),
                    service("s", format!("{both}, 'ANY /{r}'")),
                )
            }
        };
        for (before, after) in [(&one, &other), (&other, &one)] {
            let [old, new] = [before, after].map(|text| load(&format!("services:\n{text}")));
            let [was, is] = [&old, &new].map(compound_outcomes);
            let mut both = was.into_iter().zip(is);
            let has_gain = both.any(|(old, new)| new.0 > old.0 || (new.1 && !old.1));
            let is_same = answer(&old, &new) == "same";
            assert!(!(has_gain && is_same), "{before}\n{after}");
            gains += usize::from(has_gain);
            same += usize::from(is_same);
        }
    }
    assert!(gains > 20 && same > 100, "{gains} {same}");
}

#[test]
fn unused_rules_agree_with_brute_force() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..60 {
        let text = yaml(&std::array::from_fn(|_| random.usize(..60)));
        let policy = load(&text);
        let (unused, outcomes) = (unused_rules(&policy), outcomes(&policy));
        for rule in policy.rules().iter().filter(|r| r.effect.grant().is_some()) {
            let decides = |o: &PolicyOutcome| {
                o.level > AccessLevel::Deny && o.rule == Some(rule.name.clone())
            };
            let is_unused = (unused.iter()).any(|it| rule.location == RuleLocation::Line(it.line));
            let is_used = outcomes.iter().any(decides);
            assert_eq!(is_unused, !is_used, "{}\n{text}", rule.name);
        }
    }
}

#[test]
fn a_broad_rule_that_shadows_a_narrow_one_is_named() {
    const GIT: &str = "{ request: ANY /r.git/**, git: { push: refs/heads/agent/** } }";
    const MCP: &str = "{ request: ANY /mcp, mcp: { tools: read } }";
    const GRAPHQL: &str = "{ request: POST /g, graphql: { operation: query } }";
    const QUERY: &str = "{ request: GET /q/*, query: { a: b } }";
    for (narrow, broad, warns) in [
        (GIT, "POST /r.git/git-receive-pack", true),
        (GIT, "ANY /**", true),
        (GIT, "GET /**", false),
        (GIT, "POST /r.git/issues", false),
        (GIT, "{ request: POST /**, auth: none }", false),
        (MCP, "POST /mcp", true),
        (MCP, "GET /**", false),
        (GRAPHQL, "POST /*", true),
        ("{ request: POST /j, json: { /a: b } }", "POST /j", true),
        ("{ request: POST /f, form: { a: b } }", "POST /f", true),
        ("{ request: GET /h, headers: { a: b } }", "GET /h", true),
        (QUERY, "GET /q/**", true),
        (QUERY, "GET /q/public", false),
    ] {
        let policy = service(&format!("allow: [{narrow}, {broad}]"));
        let warnings = unused_rules(&policy);
        let named = |it: &RuleWarning| it.message.contains("`a.allow[1]` swallows `a.allow[0]`");
        assert_eq!(warnings.iter().any(named), warns, "{narrow}, {broad}");
    }
}
