//! Tests of drafting a policy from audit logs.

use super::*;
use crate::common::Host;
use crate::config::{DryRun, DryRunSandbox, Verdict};

/// From `METHOD SCHEME://HOST[:PORT]/PATH`, as the gateway would log it.
fn observed(line: &str) -> ParsedRecord {
    let (method, url) = line.split_once(' ').unwrap();
    let (scheme, rest) = url.split_once("://").unwrap();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let default = if scheme == "http" { "80" } else { "443" };
    let (host, port) = authority.split_once(':').unwrap_or((authority, default));
    let mut record = ParsedRecord::default();
    record.event = "request".into();
    record.verdict = Some("observe".into());
    record.port = port.parse().ok();
    [record.method, record.scheme, record.host, record.path] =
        [method, scheme, host, path].map(|text| Some(text.to_owned()));
    record
}

fn draft_of(records: impl IntoIterator<Item = ParsedRecord>, policy: Option<&str>) -> String {
    let config = policy.map(|text| load(text).unwrap());
    let mut learner = Learner::new(config.as_ref().map(|config| &config.policy));
    records.into_iter().for_each(|record| learner.add(&record));
    learner.draft().unwrap()
}

fn draft(lines: &[&str]) -> String {
    draft_of(lines.iter().map(|line| observed(line)), None)
}

#[track_caller]
fn assert_verdicts(text: &str, allowed: &[&str], refused: &[&str]) {
    let policy = load(text).unwrap().policy;
    let sandbox = DryRunSandbox::new(&policy, None, Default::default(), &[]).unwrap();
    for (lines, expected) in [(allowed, Verdict::Allow), (refused, Verdict::Deny)] {
        for line in lines {
            let (method, url) = line.split_once(' ').unwrap();
            let (url, data) = url.split_once(' ').unwrap_or((url, ""));
            let dry_run = DryRun::parse(method, url, Default::default(), data.into()).unwrap();
            let verdict = dry_run.judge(&policy, &sandbox).verdict();
            assert_eq!(verdict, expected, "{line} under\n{text}");
        }
    }
}

#[test]
fn ids_become_wildcards_and_words_do_not() {
    for (path, pattern) in [
        ("/v1/items/42/notes", "/v1/items/*/notes"),
        ("/u/123e4567-e89b-12d3-a456-426614174000", "/u/*"),
        ("/commits/9fceb02.patch", "/commits/*.patch"),
        ("/dl/v1.2.3/app-1.2.3.tar.gz", "/dl/*/app-*.tar.gz"),
        ("/blobs/sha256:0a1b2c3d4e5f", "/blobs/sha256:*"),
        ("/runs/run_01HZX4K9Q2M7T5VB", "/runs/run_*"),
        ("/2/tweets/20", "/2/tweets/*"),
        ("/2010-04-01/days/2026-03-01", "/2010-04-01/days/*"),
    ] {
        assert_eq!(paths::without_ids(path), pattern);
    }
    for path in [
        "/v1/oauth2/defaced",
        "/m/1.5:delete",
        "/a%2Fb/42",
        "/7000/42/info/refs",
    ] {
        assert_eq!(paths::without_ids(path), path);
    }
}

#[test]
fn many_siblings_merge_for_reads_only_and_never_at_the_top() {
    let lines = ('a'..='z').flat_map(|c| {
        [
            "GET https://a.test/docs/X/text",
            "PUT https://a.test/docs/X",
            "GET https://a.test/X",
        ]
        .map(|line| observed(&line.replace('X', &c.to_string())))
    });
    assert_verdicts(
        &draft_of(lines, None),
        &[
            "GET https://a.test/docs/new/text",
            "PUT https://a.test/docs/q",
        ],
        &[
            "PUT https://a.test/docs/new",
            "GET https://a.test/new",
            "GET https://a.test/docs/a/b",
        ],
    );
}

#[test]
fn a_flood_of_paths_stays_bounded_and_crowds_no_host_out() {
    let name = |n: u32| {
        n.to_string()
            .bytes()
            .map(|b| (b + 55) as char)
            .collect::<String>()
    };
    let reads = (0..4500).map(|n| format!("GET https://a.test/docs/{}", name(n)));
    let writes = (0..2100).map(|n| format!("PUT https://b.test/docs/{}", name(n)));
    let lines = reads
        .chain(writes)
        .chain(["GET https://c.test/".to_owned()]);
    let text = draft_of(lines.map(|line| observed(&line)), None);
    assert!(text.contains("\"GET /docs/*\" # seen 4500 times"));
    assert!(text.contains("Left out: 100 requests past the limits"));
    assert_verdicts(&text, &["GET https://c.test/"], &[]);
}

#[test]
fn an_agents_text_is_neither_pattern_nor_yaml() {
    let text = draft(&[
        "GET https://a.test/x/**",
        "GET https://a.test/{admin,b}/${repo}",
        "GET https://a.test/q\"]: &a 'é",
        "GET https://a.test/x\n  evil: { hosts: ['**'] }",
        "GET https://a.test/a/../admin",
        "ANY https://a.test/all",
        "GET|PUT https://a.test/both",
        "GET https://*.test/",
        "GET https://true/",
    ]);
    assert!(text.is_ascii() && !text.contains("evil"), "{text}");
    assert!(
        text.contains("Left out: 5 requests with a method"),
        "{text}"
    );
    assert_verdicts(
        &text,
        &["GET https://a.test/x/**", "GET https://true/"],
        &[
            "GET https://a.test/x/y",
            "GET https://a.test/admin/x",
            "PUT https://a.test/both",
            "GET https://a.test/all",
            "GET https://b.test/",
        ],
    );
}

#[test]
fn a_clone_allows_no_push_even_beside_a_wildcard() {
    let clone = [
        "GET https://g.test/app.git/info/refs",
        "POST https://g.test/app.git/git-upload-pack",
    ];
    let push = "POST https://g.test/app.git/git-receive-pack push refs/heads/main";
    let before_push = "GET https://g.test/app.git/info/refs?service=git-receive-pack";
    assert_verdicts(&draft(&clone), &clone, &[push, before_push]);
    let bait = [clone[0], clone[1], "POST https://g.test/app.git/1"];
    assert_verdicts(&draft(&bait), &bait, &[push]);
}

#[test]
fn a_push_that_was_seen_is_marked_and_deletes_nothing() {
    for host in ["g.test", "github.com"] {
        let [refs, push] = [
            "GET https://H/a/b.git/info/refs",
            "POST https://H/a/b.git/git-receive-pack",
        ]
        .map(|line| line.replace('H', host));
        let text = draft(&[&refs, &push]);
        assert!(text.contains("REVIEW: a write"), "{text}");
        assert_verdicts(
            &text,
            &[
                &format!("{refs}?service=git-receive-pack"),
                &format!("{push} push refs/heads/x"),
            ],
            &[&format!("{push} delete refs/heads/x")],
        );
    }
}

#[test]
fn a_preset_adds_no_method_and_no_host() {
    let text = draft(&[
        "POST https://api.anthropic.com/v1/messages",
        "GET https://api.anthropic.com/v1/organizations/keys",
        "GET https://codeload.github.com/a/b/zip/main",
        "GET https://npm.corp.test/left/-/left-1.0.0.tgz",
        "GET https://pypi.corp.test/simple/left/",
        "GET https://mixed.test/simple/left/",
        "GET https://mixed.test/admin/users",
    ]);
    for preset in ["anthropic", "github-downloads", "npm", "pypi"] {
        assert_eq!(
            text.matches(&format!("preset: {preset} ")).count(),
            1,
            "{text}"
        );
    }
    assert_eq!(load(&text).unwrap().warnings.len(), 0);
    assert_verdicts(
        &text,
        &[
            "POST https://api.anthropic.com/v1/messages",
            "GET https://pypi.corp.test/simple/other/",
        ],
        &[
            "GET https://api.anthropic.com/v1/models",
            "GET https://api.anthropic.com/v1/organizations/keys",
            "GET https://raw.githubusercontent.com/a/b/main/c",
            "POST https://npm.corp.test/-/npm/v1/security/audits",
            "GET https://mixed.test/other",
        ],
    );
}

#[test]
fn a_presets_secret_goes_only_where_it_went() {
    let mut call = observed("POST https://api.anthropic.com/v1/messages");
    call.secret = Some("llm".into());
    let text = draft_of([call, observed("GET https://api.github.com/user")], None);
    let policy = load(&text).unwrap().policy;
    let secrets = |host| policy.secrets_for(&Host::parse(host).unwrap()).count();
    assert_eq!(["api.anthropic.com", "api.github.com"].map(secrets), [1, 0]);
}

#[test]
fn tunnels_ports_plain_http_and_websockets_are_kept() {
    let ended = |line, status, code: Option<&str>| {
        let (mut record, mut end) = (observed(line), ParsedRecord::default());
        (end.status, end.code) = (Some(status), code.map(String::from));
        record.response = Some(Box::new(end));
        record
    };
    let records = [
        observed("CONNECT https://db.test:5432"),
        observed("GET http://a.test:8080/x"),
        observed("HEAD https://a.test:8443/x"),
        ended("GET https://w.test/live", 101, None),
        ended("GET https://inner.test/", 403, Some("private_address")),
    ];
    assert_verdicts(
        &draft_of(records, None),
        &[
            "CONNECT db.test:5432",
            "GET http://a.test:8080/x",
            "HEAD https://a.test:8443/x",
            "GET wss://w.test/live",
        ],
        &[
            "CONNECT db.test:22",
            "GET https://a.test/x",
            "GET https://a.test:8443/x",
            "GET https://inner.test/",
        ],
    );
}

#[test]
fn with_a_policy_only_what_it_lacks_is_proposed() {
    let policy = "unmatched: observe
services:
  api:
    hosts: [a.test]
    allow: [GET /old/**, { name: find, request: GET /find, query: { q: x } }]
    deny: [ANY /admin]";
    let mut find = observed("GET https://a.test/find");
    find.rule = Some("api.find".into());
    let lines = [
        "GET https://a.test/old/x",
        "GET https://a.test/admin",
        "GET https://a.test/new",
        "GET https://b.test/",
    ];
    let text = draft_of(lines.map(observed).into_iter().chain([find]), Some(policy));
    assert!(text.contains("Add these rules to `api`"), "{text}");
    assert_verdicts(
        &text,
        &lines[2..],
        &[lines[0], lines[1], "GET https://a.test/find"],
    );
}

#[test]
fn nothing_learned_bypasses_a_condition_of_the_policy() {
    let policy = "services:
  api:
    hosts: [a.test]
    allow:
      - { request: GET /items/7, query: { q: x } }
      - { request: ANY /r.git/**, git: { push: refs/heads/agent/** } }";
    let lines = [
        "GET https://a.test/items/7",
        "POST https://a.test/r.git/git-receive-pack",
        "GET https://a.test/items/8",
        "GET https://a.test/r.git/info/refs",
    ];
    let text = draft_of(lines.map(observed), Some(policy));
    assert!(text.contains("2 requests for which a rule would"), "{text}");
    let push = format!("{} push refs/heads/main", lines[1]);
    assert_verdicts(&text, &lines[2..], &[lines[0], &push]);
}
