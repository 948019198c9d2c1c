//! Tests of the built-in presets.

use super::*;

#[test]
fn keys_replace_a_presets_own_but_its_denials_stay() {
    let rule = |keys: &str, request: &str| {
        let config = load(&format!(
            "services:\n  a:\n    preset: anthropic\n    {keys}"
        ));
        let request = request.replace(' ', " https://api.anthropic.com/v1/");
        deciding_rule(&config, &request)
    };
    assert_eq!(rule("also_allow: GET /**", "POST messages"), "a.messages");
    assert_eq!(rule("also_allow: GET /**", "GET files"), "a.also_allow[0]");
    assert_eq!(rule("allow: GET /**", "POST messages"), "none");
    assert_eq!(rule("allow:", "POST messages"), "none");
    assert_eq!(rule("hosts: a.test", "POST messages"), "none");
    assert_eq!(rule("deny: ANY /**", "POST messages"), "a.deny[0]");
    assert_eq!(rule("deny: []", "GET organizations"), "a.no-administration");
}

#[test]
fn every_preset_loads() {
    for Preset { name, yaml } in PRESETS {
        assert!(yaml.starts_with("# "), "{name}");
        let config = load(&service(&format!("preset: {name}\n    secret: k")));
        assert!(config.warnings.is_empty(), "{:?}", config.warnings);
    }
}

#[test]
fn the_preset_flag_takes_the_secret_from_the_placeholders_variable() {
    let config = load_with("", &["github-api", "github-git", "github-api"]).unwrap();
    let sources: Vec<_> = config.secrets.secrets.values().map(|s| &s.source).collect();
    assert_eq!(sources, [&secrets::SourceSpec::Env("GITHUB_TOKEN".into())]);
    let decision = judge(&config, "GET https://api.github.com/user").0.unwrap();
    let permit = decision.permit();
    assert_eq!(permit.auth(), Auth::Inject);
    assert!(load_with("", &["pypi"]).err().unwrap().contains("no hosts"));
    let clash = load_with("services: { openai: { hosts: a } }", &["openai"]);
    assert!(clash.err().unwrap().contains("already has a service"));
}

#[test]
fn the_hugging_face_token_goes_to_the_hub_alone() {
    let config = load_with("", &["huggingface", "huggingface-downloads"]).unwrap();
    let auth = |host: &str| {
        let request = format!("GET https://{host}/acme/model/resolve/main/x");
        judge(&config, &request).0.unwrap().permit().auth()
    };
    assert_eq!(auth("huggingface.co"), Auth::Inject);
    for host in ["cdn-lfs.hf.co", "us.aws.cdn.hf.co", "a.xethub.hf.co"] {
        assert_eq!(auth(host), Auth::None);
    }
}

#[test]
fn the_s3_preset_opens_no_session() {
    let config = load("services: { s3: { preset: aws-s3, hosts: s3.test } }");
    let rule = |url| deciding_rule(&config, url);
    assert_eq!(rule("GET https://s3.test/?list-type=2"), "s3.read");
    assert_eq!(rule("GET https://s3.test/?session"), "s3.no-sessions");
}
