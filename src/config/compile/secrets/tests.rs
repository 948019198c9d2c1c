//! Tests of compiling the policy's `secrets`.

use super::*;
use crate::config::settings::PolicySyntax;
use crate::config::yaml;

/// Compiles the secret `s` beside some that it can be made from.
fn load(secret: &str, rest: &str) -> Result<SecretSpecs, String> {
    let text = format!(
        "secrets:\n  key: {{ env: KEY }}\n  own: {{ command: [x], per: sandbox }}\n  \
         keys: {{ aws: {{ access_key_id: key, secret_access_key: key }} }}\n  s: {secret}\n{rest}"
    );
    let file: PolicySyntax = yaml::parse(&text).map_err(|diagnostic| diagnostic.message)?;
    compile(&file.secrets, file.vault.as_ref(), Path::new("/etc/k"))
        .map_err(|diagnostic| diagnostic.message)
}

const CLIENT: &str = "token_url: 'https://id.example/t', client_id: c, client_secret: key";
const APP: &str = "app_id: 1, installation_id: 2, private_key: key";

#[test]
fn a_secret_knows_its_parameters_and_what_it_is_made_from() {
    for (secret, params, needs) in [
        (
            "vault: { path: 'a/${x}', field: f, data: { n: [1, '${y}'] } }",
            "x y",
            "",
        ),
        ("command: [sleep, 5, '--of=${x}', '$${HOME}']", "x", ""),
        (
            &format!("oauth2: {{ {CLIENT}, scopes: 'repo:${{x}}' }}"),
            "x",
            "key",
        ),
        (
            &format!("github_app: {{ {APP}, repositories: '${{x}}' }}"),
            "x",
            "key",
        ),
        (
            "registry: { realm: 'http://[::1]:5000/t', scope: 'repository:${x}:pull' }",
            "x",
            "",
        ),
        (
            "aws_secrets_manager: { id: a, credentials: keys, region: eu-west-1 }",
            "",
            "keys",
        ),
        (
            "aws: { web_identity: { role_arn: r, token: key, \
             policy: { Resource: '${x}/${aws:userid}' } } }",
            "x",
            "key",
        ),
    ] {
        let specs = load(&format!("{{ {secret}, per: sandbox }}"), "").unwrap();
        let spec = &specs.secrets["s"];
        assert_eq!(Vec::from_iter(spec.params().clone()).join(" "), params);
        assert_eq!(Vec::from_iter(spec.needs.clone()).join(" "), needs);
    }
}

#[test]
fn empty_data_makes_a_write() {
    let specs = load("{ vault: { path: p, field: f, data: {} } }", "").unwrap();
    assert!(
        matches!(&specs.secrets["s"].source, SourceSpec::Vault(read) if read.data == Some(vec![]))
    );
}

#[test]
fn each_mistake_is_named() {
    for (secret, why) in [
        ("env: A, command: [x]", "one source"),
        ("env: A, per: sandbox", "has one value"),
        ("file: a, ttl: 1m", "has a `ttl`"),
        ("command: [x], ttl: 10ms", "at least 1s"),
        ("env: A, timeout: 1s", "only a `command`"),
        ("command: gh auth token", "each argument apart"),
        ("command: []", "each argument apart"),
        ("command: ['a${x}'], per: sandbox", "choose the program"),
        ("command: [x, '${y}']", "needs `per: sandbox`"),
        (
            "oauth2: { token_url: 'https://a.example' }",
            "needs `client_id`",
        ),
        (
            &format!("oauth2: {{ {CLIENT}, refresh_token: kye }}"),
            "did you mean `key`",
        ),
        (
            &format!("oauth2: {{ {CLIENT}, refresh_token: own }}, per: gateway"),
            "cannot share it",
        ),
        (
            &format!("oauth2: {{ {CLIENT}, refresh_token: keys }}"),
            "can only sign",
        ),
        (
            &format!("oauth2: {{ {CLIENT}, refresh_token: s }}"),
            "`s` needs `s`",
        ),
        ("registry: { realm: 'http://a.example/t' }", "unencrypted"),
        (
            "registry: { realm: 'https://u:p@a.example/t' }",
            "without a login",
        ),
        (
            "registry: { realm: 'https://a.example', username: u }",
            "go together",
        ),
        (
            &format!("github_app: {{ {APP}, repositories: [] }}"),
            "narrow nothing",
        ),
        (
            &format!("github_app: {{ {APP}, permissions: }}"),
            "narrow nothing",
        ),
        (
            &format!("github_app: {{ {APP}, repositories: a/b }}"),
            "name alone",
        ),
        ("aws: { access_key_id: key }", "`secret_access_key`"),
        ("aws: { session_token: key }", "`secret_access_key`"),
        ("aws: {}, per: sandbox", "has one value"),
        ("aws: { endpoint: 'https://a.example' }", "AWS_ENDPOINT_URL"),
        (
            "aws: { profile: dev, access_key_id: key, secret_access_key: key }",
            "in place of keys",
        ),
        (
            "aws: { web_identity: { role_arn: a, token: key }, \
             assume_role: { role_arn: b, duration: 61m } }",
            "1h at most",
        ),
        (
            "aws_secrets_manager: { id: a, credentials: key, region: r }",
            "an `aws` secret",
        ),
    ] {
        let error = load(&format!("{{ {secret} }}"), "").unwrap_err();
        assert!(error.contains(why), "{secret}: {error}");
    }
}

#[test]
fn a_long_role_passes_unless_it_is_known_to_be_chained_at_aws() {
    let web = "web_identity: { role_arn: a, token: key, duration: 12h }";
    for (first, duration) in [
        (web.to_owned(), "1h"),
        (format!("{web}, endpoint: 'https://minio.example'"), "12h"),
        ("profile: dev".to_owned(), "12h"),
    ] {
        let role = format!("assume_role: {{ role_arn: b, duration: {duration} }}");
        load(&format!("{{ aws: {{ {first}, {role} }} }}"), "").unwrap();
    }
}

#[test]
fn a_blank_profile_is_not_the_default_chain() {
    assert!(load("{ aws: {}, ttl: 1m }", "").is_ok());
    assert!(load("{ aws: { profile: } }", "").is_err());
}

#[test]
fn the_login_to_vault_cannot_come_from_vault() {
    let login = "vault: { auth: { approle: { role_id: r, secret_id: s } } }";
    let error = load("{ vault: { path: p, field: f } }", login).unwrap_err();
    assert!(error.contains("made from itself"), "{error}");
}

#[test]
fn a_chain_of_secrets_is_bounded() {
    let line = |length: usize| {
        let link = |n| {
            format!(
                "  s{n}: {{ oauth2: {{ jwt_bearer: {{ private_key: s{} }} }} }}\n",
                n + 1
            )
        };
        let links: String = (1..length).map(link).collect();
        load("{ env: A }", &format!("{links}  s{length}: {{ env: A }}"))
    };
    assert!(line(8).is_ok());
    assert!(line(9).unwrap_err().contains("at most 8"));
}

#[test]
fn every_file_that_holds_a_secret_is_listed() {
    let secret = "{ aws: { web_identity: { role_arn: r, token_file: web } } }";
    let specs = load(secret, "vault: { auth: { kubernetes: { role: r } } }").unwrap();
    let pod = "/var/run/secrets/kubernetes.io/serviceaccount/token";
    assert_eq!(specs.files(), ["/etc/k/web", pod].map(Path::new));
}
