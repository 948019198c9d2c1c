//! Heuristics that recognise a real secret, by an issuer's prefix or by the name it is stored
//! under.

const PREFIXES: &[(&str, &str)] = &[
    ("sk-ant-", "an Anthropic key"),
    ("sk-", "an API key"),
    ("sk_live_", "a Stripe key"),
    ("rk_live_", "a Stripe key"),
    ("ghp_", "a GitHub token"),
    ("gho_", "a GitHub token"),
    ("ghs_", "a GitHub token"),
    ("ghu_", "a GitHub token"),
    ("github_pat_", "a GitHub token"),
    ("glpat-", "a GitLab token"),
    ("AKIA", "an AWS key"),
    ("ASIA", "an AWS key"),
    ("AIza", "a Google key"),
    ("xoxb-", "a Slack token"),
    ("xoxp-", "a Slack token"),
    ("hf_", "a Hugging Face token"),
    ("npm_", "an npm token"),
    ("pypi-", "a PyPI token"),
    ("hvs.", "a Vault token"),
    ("eyJ", "a signed token"),
];

/// Substrings of a lower-cased name that suggest a secret.
const SECRET_NAME_PARTS: &[&str] = &[
    "token",
    "secret",
    "passw",
    "credential",
    "apikey",
    "_key",
    "-key",
    "_auth",
];

pub fn in_variable(name: &str, value: &str) -> Option<&'static str> {
    // These hold the sandbox's own proxy login, which is useless beyond the gateway.
    if name.to_ascii_lowercase().ends_with("_proxy") || name == "JAVA_TOOL_OPTIONS" {
        return None;
    }
    in_line(value)
        .or_else(|| (is_secret_name(name) && looks_random(value)).then_some("a credential"))
}

pub fn in_text(text: &str) -> Option<&'static str> {
    let by_name = |line: &str| {
        let words = line.split(|c: char| c.is_whitespace() || "=:\"',".contains(c));
        let mut after_name = words.skip_while(|word| !is_secret_name(word) && *word != "auth");
        (after_name.next().is_some() && after_name.any(looks_random)).then_some("a credential")
    };
    let found = text
        .lines()
        .find_map(|line| in_line(line).or(by_name(line)));
    found.or_else(|| looks_random(text.trim()).then_some("a credential"))
}

fn in_line(line: &str) -> Option<&'static str> {
    if line.contains("-----BEGIN") && line.contains("PRIVATE KEY-----") {
        return Some("a private key");
    }
    let words = line.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
    let known = words.filter(|word| word.len() >= 20).find_map(|word| {
        let (prefix, kind) = PREFIXES
            .iter()
            .find(|(prefix, _)| word.starts_with(prefix))?;
        looks_random(word.strip_prefix(prefix)?).then_some(*kind)
    });
    known.or_else(|| has_login(line).then_some("a password in a URL"))
}

fn has_login(line: &str) -> bool {
    line.split("://").skip(1).any(|rest| {
        let authority = rest.split(['/', ' ']).next().unwrap_or_default();
        let login = authority.rsplit_once('@').map(|(login, _)| login);
        let password = login.and_then(|login| login.split_once(':'));
        password.is_some_and(|(_, password)| password.len() >= 8 && !is_placeholder(password))
    })
}

fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    // Container images put the ID of a public signing key in GPG_KEY.
    name != "gpg_key" && SECRET_NAME_PARTS.iter().any(|part| name.contains(part))
}

/// Whether the value is one long word of varied characters, and not a path, URL or placeholder.
fn looks_random(value: &str) -> bool {
    let has = |test: fn(&u8) -> bool| value.as_bytes().iter().any(test);
    let is_mixed = has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic)
        || has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase);
    let variety = value.bytes().collect::<std::collections::BTreeSet<_>>();
    value.len() >= 16
        && is_mixed
        && variety.len() >= 8
        && !has(u8::is_ascii_whitespace)
        && !value.starts_with(['/', '~', '.', '$'])
        && !value.contains("://")
        && !is_placeholder(value)
}

fn is_placeholder(value: &str) -> bool {
    value.to_ascii_lowercase().contains("placeholder")
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANDOM: &str = "Zq7Xw9Kd2Lm4Np6Rt8Vb3c";

    #[test]
    fn secrets_are_known_by_prefix_name_or_place() {
        let github = format!("ghp_{RANDOM}");
        assert_eq!(in_variable("X", &github), Some("a GitHub token"));
        assert_eq!(in_variable("DB_PASSWORD", RANDOM), Some("a credential"));
        assert!(in_variable("DATABASE_URL", "postgres://app:long-enough@db/app").is_some());
        for text in [
            format!("machine a.test login me password {RANDOM}\r\n"),
            format!("//npm.corp.example/:_authToken={RANDOM}"),
            format!("{{\"auths\": {{\"a.test\": {{\"auth\": \"{RANDOM}\"}}}}}}"),
            format!("{RANDOM}\n"),
        ] {
            assert!(in_text(&text).is_some(), "{text}");
        }
    }

    #[test]
    fn placeholders_and_settings_are_not_secrets() {
        for (name, value) in [
            ("ANTHROPIC_API_KEY", "sk-ant-api03-keystile-placeholder"),
            ("HTTPS_PROXY", "http://me:Zq7Xw9Kd2Lm4Np6R@gateway:3128"),
            ("TOKEN_FILE", "/run/Secrets/token-number-1"),
            ("COMMIT", RANDOM),
            ("X", "npm_config_global_prefix"),
        ] {
            assert_eq!(in_variable(name, value), None, "{name}");
        }
        assert_eq!(in_text("[remote]\nurl = ssh://git@a.test:2222/x\n"), None);
    }
}
