//! The policy: loading a file, and matching paths.

use http::HeaderMap;
use serde_json::json;

use super::input::{file, holds, text_line, with_bom_and_crlf};
use super::model::{self, Pattern};
use crate::common::{ANONYMOUS, Params, Target};
use crate::config::{Config, ConfigError, PolicySource, Verdict};
use crate::policy::Caller;
use crate::policy::analysis::diff;

/// Input: a policy file.
pub fn policy(input: &[u8]) -> Option<()> {
    // Loading opens the files that these name.
    if holds(input, "ca_file") || holds(input, "client_cert") {
        return None;
    }
    let loaded = load(input);
    let is_clean = str::from_utf8(input).is_ok_and(|text| !text.contains(['\r', '\u{feff}']));
    let resaved = is_clean.then(|| load(&with_bom_and_crlf(input)));
    let config = match (loaded, &resaved) {
        (Ok(config), None | Some(Ok(_))) => config,
        (Err(error), None | Some(Err(_))) => {
            assert_printable(&error.to_string().replace('\n', ""));
            return None;
        }
        (first, _) => panic!(
            "line ends decide whether it loads: {:?}",
            first.err().or(resaved.unwrap().err())
        ),
    };
    for warning in &config.warnings {
        assert_printable(&warning.to_string());
    }

    let verdicts = |config: &Config| {
        let tests = config.tests.iter();
        Vec::from_iter(tests.map(|it| it.dry_run.judge(&config.policy, &it.sandbox).verdict()))
    };
    if let Some(Ok(resaved)) = &resaved {
        assert_eq!(verdicts(&config), verdicts(resaved));
        let changes = diff(&config.policy, &resaved.policy, &|old, new| old == new).changes;
        assert!(changes.is_empty(), "it differs from itself: {changes:?}");
    }
    if verdicts(&config).contains(&Verdict::Allow) {
        let from_nothing = diff(&load(b"").unwrap().policy, &config.policy, &|_, _| true);
        assert!(!from_nothing.changes.is_empty() || !from_nothing.is_complete);
    }
    Some(())
}

/// Input: a path, then a line for each rule: `+PATTERN` allows and `-PATTERN` denies.
pub fn matching(mut input: &[u8]) -> Option<()> {
    let url = format!(
        "https://a.test/{}",
        text_line(&mut input)?.strip_prefix('/')?
    );
    let headers = HeaderMap::new();
    let target = Target::from_url("GET", &url, &headers).ok()?;
    let lines = str::from_utf8(input).ok()?.lines();
    let written = |sign| lines.clone().filter_map(move |it| it.strip_prefix(sign));
    let rules = |sign| Vec::from_iter(written(sign).map(|path| format!("GET {path}")));
    let service = json!({ "hosts": "a.test", "allow": rules('+'), "deny": rules('-') });
    let config = load(format!("services:\n  a: {service}\n").as_bytes()).ok()?;
    let params = Params::new();
    let caller = Caller::new(ANONYMOUS, &params);
    let judged = config.policy.judge(caller, &target, &headers, None);

    let patterns = |sign| Vec::from_iter(written(sign).map(Pattern::new));
    let (allow, deny) = (patterns('+'), patterns('-'));
    // The model knows nothing of patterns that have several readings themselves.
    let mut alternatives = allow.iter().chain(&deny).flat_map(|pattern| &pattern.0);
    alternatives.all(|it| is_plain(it)).then_some(())?;
    let may_serve = |path: &str| {
        allow.iter().any(|rule| rule.allows(path)) && !deny.iter().any(|rule| rule.denies(path))
    };
    if is_plain(target.path()) {
        assert_eq!(judged.is_ok(), may_serve(target.path()));
    }
    judged.ok()?;
    for path in model::served(target.path()) {
        assert!(may_serve(&path), "a server reads {path:?}");
    }
    Some(())
}

fn is_plain(path: &str) -> bool {
    let is_odd = |c: char| !c.is_ascii() || c.is_whitespace() || "%;\\".contains(c);
    !(path.contains(is_odd) || path.contains("//") || format!("{path}/").contains("./"))
}

fn load(text: &[u8]) -> Result<Config, ConfigError> {
    let file = file(text);
    let source = PolicySource::of_file(file.path());
    source.load()
}

fn assert_printable(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}
