//! Mirror settings for pip, uv and conda.

use std::collections::BTreeMap;

use super::prune::KeepRule::{self, Channel, Table, Url, Word};
use super::{MirrorSettings, joined};

const URL_VARIABLES: &[&str] = &[
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS",
    "CONDA_CHANNEL_ALIAS",
];
const UV_VARIABLES: &[&str] = &[
    "UV_INDEX",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
];
const CHANNEL_VARIABLES: &[&str] = &["CONDA_CHANNELS", "CONDA_DEFAULT_CHANNELS"];

const UV_INDEX: KeepRule = Table(&[
    ("url", Url),
    ("name", Word),
    ("default", Word),
    ("explicit", Word),
    ("format", Word),
]);
const UV_PIP: KeepRule = Table(&[
    ("index-url", Url),
    ("extra-index-url", Url),
    ("find-links", Url),
    ("index-strategy", Word),
]);
const UV: KeepRule = Table(&[
    ("index", UV_INDEX),
    ("index-url", Url),
    ("extra-index-url", Url),
    ("find-links", Url),
    ("index-strategy", Word),
    ("pip", UV_PIP),
]);

const CONDA: KeepRule = Table(&[
    ("channels", Channel),
    ("channel_alias", Url),
    ("channel_priority", Word),
    ("default_channels", Channel),
    ("custom_channels", Table(&[("*", Url)])),
    ("custom_multichannels", Table(&[("*", Channel)])),
    ("mirrored_channels", Table(&[("*", Url)])),
]);

pub fn copy(mirrors: &mut MirrorSettings) {
    let is_url = |name: &str| URL_VARIABLES.contains(&name);
    mirrors.copy_variables(is_url, MirrorSettings::safe_urls);
    mirrors.copy_variables(|name| name == "PIP_TRUSTED_HOST", trusted_hosts);
    mirrors.copy_variables(|name| UV_VARIABLES.contains(&name), uv_indexes);
    mirrors.copy_variables(|name| CHANNEL_VARIABLES.contains(&name), channels);

    let (home, config) = (mirrors.home.clone(), mirrors.config_folder());
    // pip reads the file that the variable names in place of the user's.
    let mut from = mirrors.path(&["PIP_CONFIG_FILE"], "");
    if from == home || !from.exists() {
        mirrors.copy_file(&home.join(".pip/pip.conf"), ".pip/pip.conf", pip_conf);
        from = config.join("pip/pip.conf");
    }
    mirrors.copy_file(&from, ".config/pip/pip.conf", pip_conf);

    let named = mirrors.variables.get("UV_CONFIG_FILE");
    let from = named.map_or(config.join("uv/uv.toml"), Into::into);
    mirrors.copy_file(&from, ".config/uv/uv.toml", |m, text| m.toml(text, UV));

    for (from, to) in [
        (config.join("conda/.condarc"), ".config/conda/.condarc"),
        (config.join("conda/condarc"), ".config/conda/condarc"),
        (home.join(".conda/.condarc"), ".conda/.condarc"),
        (home.join(".conda/condarc"), ".conda/condarc"),
        (mirrors.path(&["CONDARC"], ".condarc"), ".condarc"),
        (mirrors.path(&["MAMBARC"], ".mambarc"), ".mambarc"),
    ] {
        mirrors.copy_file(&from, to, |m, text| m.yaml(text, CONDA));
    }
}

fn pip_conf(mirrors: &mut MirrorSettings, text: &str) -> Option<String> {
    let (mut written, mut last) = (String::new(), None);
    for ((section, key), value) in parse_ini(text) {
        let kept = match &*key {
            "index-url" | "extra-index-url" | "find-links" => mirrors.safe_urls(&value),
            "trusted-host" => trusted_hosts(mirrors, &value),
            _ => None,
        };
        if let Some(kept) = kept
            && mirrors.safe_word(section).is_some()
        {
            if last.replace(section) != Some(section) {
                written += &format!("[{section}]\n");
            }
            written += &format!("{key} = {kept}\n");
        }
    }
    Some(written)
}

/// Values by section and key, as Python's `configparser` reads them: a line that is indented
/// further than a key continues its value.
fn parse_ini(text: &str) -> BTreeMap<(&str, String), String> {
    let mut settings = BTreeMap::<_, String>::new();
    let (mut section, mut open) = ("", None);
    for whole in text.split(['\r', '\n']) {
        let line = whole.trim();
        let indent = whole.len() - whole.trim_start().len();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some((key, _)) = open.as_ref().filter(|(_, outer)| indent > *outer) {
            let value = settings.entry((section, String::clone(key))).or_default();
            value.extend([" ", line]);
        } else if let Some((name, _)) = line.strip_prefix('[').and_then(|l| l.split_once(']')) {
            (section, open) = (name, None);
        } else if let Some((key, value)) = line.split_once(['=', ':']) {
            let key = key.trim().trim_start_matches("--");
            let key = key.to_ascii_lowercase().replace('_', "-");
            settings.insert((section, key.clone()), value.to_owned());
            open = Some((key, indent));
        }
    }
    settings
}

fn trusted_hosts(mirrors: &mut MirrorSettings, list: &str) -> Option<String> {
    let hosts = list.split_whitespace();
    joined(hosts.filter_map(|host| mirrors.plain_http_host(host)), " ")
}

/// Each is `URL` or `NAME=URL`.
fn uv_indexes(mirrors: &mut MirrorSettings, list: &str) -> Option<String> {
    let kept = (list.split_whitespace()).filter_map(|index| match index.split_once('=') {
        Some((name, url)) if mirrors.safe_word(name).is_some() => {
            Some(format!("{name}={}", mirrors.safe_url(url)?))
        }
        _ => mirrors.safe_url(index),
    });
    joined(kept, " ")
}

fn channels(mirrors: &mut MirrorSettings, list: &str) -> Option<String> {
    // A comma in a password would leave its second half looking like a channel's name.
    let items = list.split(',').map(str::trim);
    let items = items.filter(|item| item.contains("://") || !item.contains('@'));
    joined(items.filter_map(|item| mirrors.channel(item)), ",").filter(|kept| kept.contains("://"))
}
