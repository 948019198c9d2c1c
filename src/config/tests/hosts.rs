//! Wildcards inside a label, networks, and what a lone `**` leaves out.

use super::{error, judge, load, service};
use crate::config::{Config, DryRun, DryRunSandbox, Verdict};
use crate::policy::analysis::diff;

fn allows(config: &Config, request: &str) -> bool {
    judge(config, request).verdict() == Verdict::Allow
}

fn warnings(config: &Config) -> String {
    config.warnings.iter().map(ToString::to_string).collect()
}

fn with_hosts(hosts: &str) -> Config {
    load(&format!(
        "services:\n  a: {{ hosts: [{hosts}], allow: GET /** }}"
    ))
}

#[test]
fn a_wildcard_inside_a_label_stays_inside_it() {
    let config = with_hosts("'*-Models.a.test', 'ab*ba.a.test'");
    for (host, expected) in [
        ("eu-models.a.test", true),
        ("abba.a.test", true),
        ("ab-x-ba.a.test", true),
        ("aba.a.test", false),
        ("models.a.test", false),
        ("x.eu-models.a.test", false),
        ("ab.ba.a.test", false),
        ("eu-models.b.test", false),
    ] {
        let request = format!("GET https://{host}/");
        assert_eq!(allows(&config, &request), expected, "{host}");
    }
}

#[test]
fn a_network_matches_literal_addresses_on_its_port() {
    let config = load(
        "block: [10.1.0.128/25]\nservices:\n  \
         a: { hosts: ['10.1.0.0/24:5432', '[fd00::]/8:22'], tunnel: true }\n  \
         b: { hosts: ['http://10.2.0.0/16'], allow: GET /** }",
    );
    for (request, expected) in [
        ("CONNECT 10.1.0.7:5432", true),
        ("CONNECT [::ffff:10.1.0.7]:5432", true),
        ("CONNECT [fd12::1]:22", true),
        ("GET http://10.2.3.4/", true),
        ("CONNECT 10.1.0.7:22", false),
        ("CONNECT 10.1.1.7:5432", false),
        ("CONNECT 10.1.0.200:5432", false),
        ("CONNECT db.test:5432", false),
        ("GET https://10.2.3.4/", false),
    ] {
        assert_eq!(allows(&config, request), expected, "{request}");
    }
    assert!(warnings(&config).contains("add it to `upstream.networks`"));
}

#[test]
fn a_pattern_that_could_be_misread_is_refused() {
    for (hosts, words) in [
        ("'a.*.test'", "first label"),
        ("'*-*.a.test'", "first label"),
        ("'api*'", "first label"),
        ("'bü*.a.test'", "letters, digits"),
        ("'1*.0.0.1'", "IPv4"),
        ("'xn--*.a.test'", "punycode"),
        ("10.1.0.5/24", "write `10.1.0.0/24`"),
        ("10.1.0.0/33", "has no path"),
        ("a.test/24", "has no path"),
    ] {
        let error = error(&format!("services:\n  a: {{ hosts: [{hosts}] }}"));
        assert!(error.contains(words), "{hosts}: {error}");
    }
    for (tunnel, inspected) in [
        ("db-*.a.test", "*-eu.a.test"),
        ("db-*.a.test", "**.test"),
        ("10.0.0.0/8", "10.1.0.0/16"),
        ("10.0.0.0/8", "10.1.2.3"),
    ] {
        let policy = service("") + &format!("\n  b: {{ hosts: '{tunnel}', tunnel: true }}");
        let policy = policy + &format!("\n  c: {{ hosts: '{inspected}' }}");
        assert!(error(&policy).contains("overlaps"), "{tunnel}");
    }
}

#[test]
fn diff_sees_each_widening_of_these_patterns() {
    let widens = |old, new| {
        let (old, new) = (with_hosts(old), with_hosts(new));
        !diff(&old.policy, &new.policy, &|_, _| true)
            .changes
            .is_empty()
    };
    for (narrow, wide) in [
        ("'a*a.x.test'", "'a*.x.test'"),
        ("'a*a.x.test'", "'a*a.x.test', 'a.x.test'"),
        (
            "'ab*.x.test', '*-b.x.test'",
            "'a*b.x.test', 'ab*.x.test', '*-b.x.test'",
        ),
        ("'*-eu.x.test'", "'*.x.test'"),
        ("10.0.0.0/25", "10.0.0.0/24"),
        ("10.0.0.0/25, 10.0.0.128", "10.0.0.0/24"),
        ("10.0.0.128/25", "10.0.0.0/24"),
    ] {
        assert!(widens(narrow, wide), "{wide}");
    }
    assert!(!widens("10.0.0.0/25, 10.0.0.128/25", "10.0.0.0/24"));
    assert!(!widens("'a*.x.test'", "'a*.x.test', 'ab*c.x.test'"));
}

#[test]
fn check_and_explain_say_what_a_lone_wildcard_leaves_out() {
    let api = "services:\n  api: { hosts: git.test, allow: GET /** }\n";
    let roles = "roles:\n  coder: { services: api }\n  reader: { services: open }";
    for (policy, role, method, url, spelling) in [
        (
            format!("{api}  open: {{ hosts: ['**:22'], tunnel: true }}"),
            None,
            "CONNECT",
            "git.test:22",
            "git.test:22",
        ),
        (
            format!("{api}  open: {{ hosts: ['**'], allow: GET /** }}\n{roles}"),
            Some("reader"),
            "GET",
            "https://git.test/",
            "git.test",
        ),
    ] {
        let request = DryRun::parse(method, url, Default::default(), Vec::new()).unwrap();
        let ask = |config: &Config| {
            let sandbox = DryRunSandbox::new(&config.policy, role, Default::default(), &[]);
            let sandbox = sandbox.unwrap();
            let note = request.note(&config.policy, &sandbox);
            (request.judge(&config.policy, &sandbox).verdict(), note)
        };
        let closed = load(&policy);
        assert!(warnings(&closed).contains(&format!("refuses `{spelling}` (in `api`)")));
        let (verdict, note) = ask(&closed);
        assert_eq!(verdict, Verdict::Deny);
        assert!(note.unwrap().contains(&format!("add `{spelling}` to")));

        let open = load(&policy.replace("['**", &format!("['{spelling}', '**")));
        assert!(!warnings(&open).contains("leaves out"));
        assert_eq!(ask(&open), (Verdict::Allow, None));
    }
    let beside = load(&format!("{api}  open: {{ hosts: ['**', 'http://**'] }}"));
    assert!(!warnings(&beside).contains("leaves out"));
    let ssh = "services:\n  ssh: { hosts: 'git.test:22', tunnel: true }\n  web: { hosts: '**' }";
    assert!(warnings(&load(ssh)).contains("refuses `git.test` (in `ssh`)"));
}

#[test]
fn only_unlisted_loopback_names_bypass_the_proxy() {
    for (hosts, direct) in [
        ("a.test", "localhost 127.0.0.1 ::1"),
        ("'http://app.localhost:8080'", "127.0.0.1 ::1"),
        ("'127.0.0.0/8:5432'", "localhost ::1"),
        ("'[fd00::]/8'", "localhost 127.0.0.1"),
        ("'[fd00::1]'", "localhost 127.0.0.1"),
    ] {
        assert_eq!(
            with_hosts(hosts).policy.unlisted_loopback(None).join(" "),
            direct
        );
    }
}
