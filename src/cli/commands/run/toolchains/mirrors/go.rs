//! Mirror settings for Go.

use std::collections::BTreeMap;

use super::MirrorSettings;

/// Which modules a proxy or the checksum database must not be asked for.
const PATTERNS: &[&str] = &["GOPRIVATE", "GONOPROXY", "GONOSUMDB"];

pub fn copy(mirrors: &mut MirrorSettings) {
    let named = mirrors.variables.get("GOENV");
    let from = named.map_or(mirrors.config_folder().join("go/env"), Into::into);
    let before = mirrors.additions.variables.len();
    mirrors.copy_variables(|name| name == "GOPROXY", proxies);
    let has_variable = mirrors.additions.variables.len() > before;
    let files = mirrors.additions.files.len();
    mirrors.copy_file(&from, ".config/go/env", |m, text| {
        file(m, text, has_variable)
    });
    if has_variable || mirrors.additions.files.len() > files {
        mirrors.copy_variables(|name| name == "GOSUMDB", checksum_database);
        let is_pattern = |name: &str| PATTERNS.contains(&name);
        mirrors.copy_variables(is_pattern, |m, value| m.safe_word(value));
    }
}

/// Filters the file that `go env -w` writes. Its settings are kept only if a proxy is.
fn file(mirrors: &mut MirrorSettings, text: &str, has_variable: bool) -> Option<String> {
    let settings: BTreeMap<_, _> = text.lines().filter_map(|l| l.split_once('=')).collect();
    let mut kept = BTreeMap::new();
    for (name, value) in settings {
        let value = match name {
            "GOPROXY" => proxies(mirrors, value),
            "GOSUMDB" => checksum_database(mirrors, value),
            _ if PATTERNS.contains(&name) => mirrors.safe_word(value.trim()),
            _ => None,
        };
        kept.extend(value.map(|value| (name, value)));
    }
    let lines = kept.iter().map(|(name, value)| format!("{name}={value}\n"));
    (has_variable || kept.contains_key("GOPROXY")).then(|| lines.collect())
}

/// Keeps each proxy's separator, which tells Go on which errors to try the next.
fn proxies(mirrors: &mut MirrorSettings, list: &str) -> Option<String> {
    let mut kept = String::new();
    for item in list.split_inclusive([',', '|']) {
        let proxy = item.trim_end_matches([',', '|']);
        let passed = match proxy.trim() {
            keyword @ ("direct" | "off") => Some(keyword.to_owned()),
            url if url.contains("://") => mirrors.safe_url(url),
            bare => mirrors.safe_url(&format!("https://{bare}")),
        };
        if let Some(passed) = passed {
            kept.extend([&passed, item.strip_prefix(proxy)?]);
        }
    }
    (kept.contains("://")).then(|| kept.trim_end_matches([',', '|']).to_owned())
}

/// `off`, or `NAME[+PUBLIC_KEY] [URL]`.
fn checksum_database(mirrors: &mut MirrorSettings, value: &str) -> Option<String> {
    let mut parts = value.split_whitespace();
    let name = parts.next()?;
    mirrors.safe_word(&name.replace(['+', '='], "-"))?;
    Some(match parts.next() {
        Some(url) => format!("{name} {}", mirrors.safe_url(url)?),
        None => name.to_owned(),
    })
}
