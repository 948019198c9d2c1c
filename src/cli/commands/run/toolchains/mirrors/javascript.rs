//! Mirror settings for npm, pnpm, Yarn and Bun. Deno reads npm's settings.

use super::MirrorSettings;
use super::prune::KeepRule::{self, PlainHttpHost, Table, Url};

/// These tools accept the names in upper or lower case.
const VARIABLES: &[&str] = &[
    "NPM_CONFIG_REGISTRY",
    "PNPM_CONFIG_REGISTRY",
    "YARN_REGISTRY",
    "YARN_NPM_REGISTRY_SERVER",
    "BUN_CONFIG_REGISTRY",
    "COREPACK_NPM_REGISTRY",
];

const PNPM: KeepRule = Table(&[("registry", Url), ("registries", Table(&[("*", Url)]))]);

const YARN_SCOPE: KeepRule = Table(&[("npmRegistryServer", Url)]);
const YARN: KeepRule = Table(&[
    ("npmRegistryServer", Url),
    ("npmScopes", Table(&[("*", YARN_SCOPE)])),
    ("unsafeHttpWhitelist", PlainHttpHost),
]);

const BUN_REGISTRY: KeepRule = Table(&[("url", Url)]);
const BUN_INSTALL: KeepRule = Table(&[
    ("registry", BUN_REGISTRY),
    ("scopes", Table(&[("*", BUN_REGISTRY)])),
]);
const BUN: KeepRule = Table(&[("install", BUN_INSTALL)]);

pub fn copy(mirrors: &mut MirrorSettings) {
    let is_registry = |name: &str| {
        let name = name.to_ascii_uppercase();
        let is_scoped = name.starts_with("NPM_CONFIG_@") && name.ends_with(":REGISTRY");
        is_scoped || VARIABLES.contains(&&*name)
    };
    mirrors.copy_variables(is_registry, MirrorSettings::safe_url);

    let (home, config) = (mirrors.home.clone(), mirrors.config_folder());
    let named = ["npm_config_userconfig", "NPM_CONFIG_USERCONFIG"];
    mirrors.copy_file(&mirrors.path(&named, ".npmrc"), ".npmrc", npmrc);
    // pnpm saves a registry in `rc` up to version 10, and in `auth.ini` after it.
    mirrors.copy_file(&config.join("pnpm/rc"), ".config/pnpm/rc", npmrc);
    let (from, to) = (config.join("pnpm/auth.ini"), ".config/pnpm/auth.ini");
    mirrors.copy_file(&from, to, npmrc);
    let (from, to) = (config.join("pnpm/config.yaml"), ".config/pnpm/config.yaml");
    mirrors.copy_file(&from, to, |m, text| m.yaml(text, PNPM));
    mirrors.copy_file(&home.join(".yarnrc"), ".yarnrc", yarnrc);
    let from = home.join(".yarnrc.yml");
    mirrors.copy_file(&from, ".yarnrc.yml", |m, text| m.yaml(text, YARN));
    let from = mirrors.path(&["XDG_CONFIG_HOME"], "").join(".bunfig.toml");
    mirrors.copy_file(&from, ".bunfig.toml", |m, text| m.toml(text, BUN));
}

fn npmrc(mirrors: &mut MirrorSettings, text: &str) -> Option<String> {
    // npm ignores everything after a section header.
    let lines = text.split(['\r', '\n']).map(str::trim);
    let lines = lines.take_while(|line| !line.starts_with('['));
    let kept = registries(mirrors, lines.filter_map(|line| line.split_once('=')));
    Some(kept.map(|(key, url)| format!("{key}={url}\n")).collect())
}

/// Yarn 1's file has lines of `key "value"`.
fn yarnrc(mirrors: &mut MirrorSettings, text: &str) -> Option<String> {
    let pairs = (text.lines()).filter_map(|line| line.trim().split_once([' ', '\t']));
    let kept = registries(mirrors, pairs);
    let lines = kept.map(|(key, url)| format!("{key:?} {url:?}\n"));
    Some(lines.collect())
}

/// `registry` and `@scope:registry`. Of two lines with one key, the later counts.
fn registries<'a>(
    mirrors: &mut MirrorSettings,
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
) -> impl Iterator<Item = (&'a str, String)> {
    let pairs = pairs.map(|(key, value)| (unquote(key), unquote(value)));
    let settings: std::collections::BTreeMap<_, _> = pairs.collect();
    settings.into_iter().filter_map(|(key, value)| {
        if key != "registry" {
            mirrors.safe_word(key.strip_prefix('@')?.strip_suffix(":registry")?)?;
        }
        Some((key, mirrors.safe_url(value)?))
    })
}

/// The text within quotes, or else before a comment.
fn unquote(text: &str) -> &str {
    let text = text.trim();
    let value = match text.strip_prefix(['"', '\'']) {
        Some(quoted) => quoted.split(['"', '\'']).next(),
        None => text.split([';', '#']).next(),
    };
    value.unwrap_or_default().trim()
}
