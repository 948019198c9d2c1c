//! Tests of the warnings about risky policies.

use super::*;

#[test]
fn risky_policies_load_with_a_warning() {
    for (keys, words) in [
        ("hosts: a, allow: GTE /x", "did you mean `GET`?"),
        ("hosts: a, secret: k, allow: ANY /**", "write to every path"),
        ("hosts: a, allow: POST /**", "a stranger's key"),
        ("hosts: '*.a', secret: k", "every host that this covers"),
        ("hosts: '**', allow: GET /", "to any host"),
        ("hosts: 'a:80'", "HTTPS on port 80"),
        ("hosts: a, upstream: { networks: 0.0.0.0/0 }", "metadata"),
        ("hosts: a, limits: { tokens: 1 }", "without a `meter`"),
        (
            "preset: openai, limits: { spend: 1 }",
            "until there are `prices`",
        ),
        (
            "preset: github-graphql, secret: k, also_allow: GET /repos/acme/**",
            "narrow the secret",
        ),
        ("preset: openai", "no `secret`"),
        ("hosts: a", "no service uses this secret"),
    ] {
        let policy = format!("secrets: {{ k: {{ env: K }} }}\nservices: {{ a: {{ {keys} }} }}");
        let warnings = load(&policy).warnings;
        assert!(
            warnings.iter().any(|w| w.to_string().contains(words)),
            "{warnings:?}"
        );
    }
}

#[test]
fn graphql_beside_paths_is_no_risk_with_a_narrowed_secret_or_another_role() {
    let warns = |secret: &str, roles: &str| {
        let config = load(&format!(
            "secrets: {{ k: {{ env: K }}, gh: {secret} }}
services:
  rest: {{ preset: github-api, secret: gh, allow: GET /repos/acme/app/** }}
  graph: {{ preset: github-graphql, secret: gh }}\n{roles}"
        ));
        (config.warnings.iter()).any(|warning| warning.to_string().contains("GraphQL"))
    };
    let app =
        "{ github_app: { app_id: 1, installation_id: 2, private_key: k, repositories: app } }";
    assert!(warns("{ env: G }", ""));
    assert!(!warns(app, ""));
    assert!(!warns(
        "{ env: G }",
        "roles: { a: { services: rest }, b: { services: graph } }"
    ));
    let presets = load_with("", &["github-api", "github-graphql"]).unwrap();
    assert!(presets.warnings.is_empty(), "{:?}", presets.warnings);
}
