//! Looking up hosts and services.

use serde_json::json;

use super::*;

#[test]
fn an_address_finds_each_role_whose_network_holds_it() {
    let policy = policy(
        "roles:
  wide: { services: [], identify: [{ network: 10.2.0.0/15 }] }
  narrow: { services: [], identify: [{ network: 10.1.2.0/24 }, { network: 192.0.2.7/32 }] }
  six: { services: [], identify: [{ network: '2001:db8::/48' }] }",
    );
    let roles = |address: &str| -> Vec<_> {
        let found = policy.role_index().roles_at(address.parse().unwrap());
        found.map(|role| role.name.to_string()).collect()
    };
    assert_eq!(roles("10.3.255.255"), ["wide"]);
    assert_eq!(roles("10.1.2.0"), ["narrow"]);
    assert_eq!(roles("192.0.2.7"), ["narrow"]);
    assert_eq!(roles("2001:db8:0:ffff::1"), ["six"]);
    for outside in ["10.4.0.0", "10.1.3.0", "192.0.2.6", "2001:db8:1::", "a02::"] {
        assert!(roles(outside).is_empty(), "{outside}");
    }
}

#[test]
fn a_jwt_finds_the_rules_that_match_it_and_few_others() {
    let mut subjects: Vec<_> = (0..300).map(|n| format!("team{n}:*")).collect();
    subjects.extend(["*:ci", "{team7:ci,é*}", "12", "team7:c"].map(String::from));
    let role = |(n, subject)| {
        let jwt = format!("issuer: 'https://id.test', audience: a, subject: '{subject}'");
        format!("  r{n}: {{ services: [], identify: [{{ jwt: {{ {jwt} }} }}] }}\n")
    };
    let roles: String = subjects.iter().enumerate().map(role).collect();
    let policy = policy(&format!("roles:\n{roles}"));
    let tried = |subject| -> Vec<_> {
        let claims = json!({ "sub": subject });
        let rules = policy.role_index().rules_for(&claims);
        assert!(rules.len() <= 4, "{claims}");
        let matching = rules.iter().filter(|(_, rule)| rule.matches(&claims));
        matching.map(|(role, _)| role.name.to_string()).collect()
    };
    assert_eq!(tried(json!("team7:ci")), ["r7", "r300", "r301"]);
    assert_eq!(tried(json!("team299:")), ["r299"]);
    assert_eq!(tried(json!("ééééé")), ["r301"]);
    assert_eq!(tried(json!(12)), ["r302"]);
    assert!(tried(json!(["team7:ci"])).is_empty());
    assert!(policy.role_index().has_issuer("https://id.test"));
    assert!(!policy.role_index().has_issuer("https://id.test/"));
}

#[test]
fn a_host_has_one_set_of_secrets_for_each_pattern_that_covers_it() {
    let policy = policy(
        "secrets: { j: { env: J }, k: { env: K }, w: { env: W } }
services:
  a: { hosts: [a.x.test, b.test], secret: j, allow: GET /j }
  b: { hosts: 'a.x.test:8443', secret: k, allow: GET /k }
  c: { hosts: '*.x.test:9443', secret: w, allow: GET /w }
  d: { hosts: d.test, allow: GET /d }",
    );
    let sets = |name| -> Vec<_> {
        let spell = |set: usize| Vec::from_iter(policy.secret_sets()[set].clone()).join(" ");
        let host = Host::parse(name).unwrap();
        policy.secrets_for(&host).map(spell).collect()
    };
    assert_eq!(sets("a.x.test"), ["j k", "w"]);
    assert_eq!(sets("b.x.test"), ["w"]);
    assert_eq!(sets("b.test"), ["j"]);
    assert!(sets("d.test").is_empty());
}
