//! Finds the package registries that this machine's tools are set to use. Only hosts leave this
//! module, since a registry's URL often holds a password.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::common::text_file;

const FILE_LIMIT: u64 = 1 << 20;

/// The hosts for a registry preset, as a policy writes them.
pub fn hosts(preset: &str) -> Vec<String> {
    hosts_in(&match preset {
        "pypi" => python(),
        "npm" => npm(),
        "crates" => cargo(),
        "go" => go(),
        "debian" => apt(),
        _ => Vec::new(),
    })
}

fn python() -> Vec<String> {
    let mut found = variables(|name| {
        (name.starts_with("PIP_") || name.starts_with("UV_"))
            && (name.ends_with("_INDEX_URL") || name.ends_with("_INDEX"))
    });
    let is_index = |key: &str| key == "url" || key.ends_with("index-url");
    let pip = tool_output("python3", &["-I", "-m", "pip", "config", "list"]);
    found.extend(settings(&pip, is_index));
    let user = dirs::home_dir().map(|home| home.join(".config"));
    let user = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).or(user);
    let folders = user.into_iter().chain(["/etc".into()]);
    let files = folders.map(|dir| dir.join("uv/uv.toml"));
    for file in files.chain(["uv.toml".into()]) {
        found.extend(settings(&read(&file), is_index));
    }
    if hosts_in(&found).is_empty() {
        // pip lists only what was set. Its default index serves files from a second host.
        let script = "from pip._internal.models.index import PyPI as p; \
                      print(p.simple_url, 'https://' + p.file_storage_domain)";
        found.push(tool_output("python3", &["-I", "-c", script]));
    }
    found
}

fn npm() -> Vec<String> {
    let listed = tool_output("npm", &["config", "list", "--json", "--no-update-notifier"]);
    let all: serde_json::Map<_, _> = serde_json::from_str(&listed).unwrap_or_default();
    (all.iter())
        .filter(|(key, _)| *key == "registry" || key.ends_with(":registry"))
        .filter_map(|(_, url)| Some(url.as_str()?.to_owned()))
        .collect()
}

fn cargo() -> Vec<String> {
    let mut found =
        variables(|name| name.starts_with("CARGO_REGISTRIES_") && name.ends_with("_INDEX"));
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(dirs::home_dir()?.join(".cargo")));
    let here = env::current_dir().unwrap_or_default();
    let folders = here.ancestors().map(|dir| dir.join(".cargo"));
    let mut replaced = false;
    for folder in folders.chain(home.clone()) {
        let config = read(&folder.join("config.toml"));
        found.extend(settings(&config, |key| key == "registry" || key == "index"));
        replaced |= !settings(&config, |key| key == "replace-with").is_empty();
    }
    // An index in git would open its whole forge to the preset's `GET /**`.
    found.retain(|url| url.contains("sparse+"));

    // Cargo caches each index in a folder named HOST-HASH, whose config.json has the download URL.
    let caches = home.and_then(|home| fs::read_dir(home.join("registry/index")).ok());
    for cache in caches.into_iter().flatten().flatten() {
        let name = cache.file_name().to_string_lossy().into_owned();
        let config = serde_json::from_str(&read(&cache.path().join("config.json")));
        let config: serde_json::Value = config.unwrap_or_default();
        if let Some((host, _)) = name.rsplit_once('-')
            && let Some(downloads) = config.get("dl").and_then(|url| url.as_str())
            && !cache.path().join(".git").exists()
        {
            if found.iter().any(|url| url.contains(host)) {
                found.push(downloads.to_owned());
            } else if !replaced {
                found.push(format!("https://{host} {downloads}"));
            }
        }
    }
    found
}

fn go() -> Vec<String> {
    let mut found = variables(|name| name == "GOPROXY");
    found.push(tool_output("go", &["env", "GOPROXY"]));
    // NAME, NAME+KEY or NAME+KEY URL.
    let checksums = tool_output("go", &["env", "GOSUMDB"]);
    match checksums.trim().split('+').next() {
        Some(name) if name.contains('.') && !checksums.contains("://") => {
            found.push(format!("https://{name}"));
        }
        _ => found.push(checksums),
    }
    found
}

fn apt() -> Vec<String> {
    let args = [
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
    ];
    vec![tool_output("apt-get", &args)]
}

/// A tool's standard output; empty if the tool is missing or fails.
fn tool_output(tool: &str, args: &[&str]) -> String {
    let mut command = Command::new(tool);
    // Otherwise go would first download the toolchain that a go.mod here names.
    command.args(args).env("GOTOOLCHAIN", "local");
    let output = command.stdin(Stdio::null()).output().ok();
    let output = output.filter(|output| output.status.success());
    (output.and_then(|output| String::from_utf8(output.stdout).ok())).unwrap_or_default()
}

fn read(path: &Path) -> String {
    text_file::read(path, FILE_LIMIT).unwrap_or_default()
}

fn variables(wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let chosen = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(&wanted));
    (chosen.filter_map(|(_, value)| value.into_string().ok())).collect()
}

/// The values of the `key = value` lines with a wanted key.
fn settings(text: &str, wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let lines = text.lines().filter_map(|line| line.split(" #").next());
    (lines.filter_map(|line| line.trim().split_once('=')))
        .filter(|(key, _)| !key.starts_with('#') && wanted(key.trim()))
        .map(|(_, value)| value.to_owned())
        .collect()
}

/// The host of each URL in these values, which may be quoted or be lists.
fn hosts_in(values: &[String]) -> Vec<String> {
    let mut hosts = Vec::new();
    for value in values {
        // Split only where a URL starts, as a password may hold any of the lists' separators.
        let marked = value
            .replace("https://", "\0https://")
            .replace("http://", "\0http://");
        for host in marked.split('\0').filter_map(host_of) {
            if !hosts.contains(&host) {
                hosts.push(host);
            }
        }
    }
    hosts
}

fn host_of(url: &str) -> Option<String> {
    let (prefix, usual_port, rest) = match url.split_once("://")? {
        ("https", rest) => ("", 443, rest),
        ("http", rest) => ("http://", 80, rest),
        _ => return None,
    };
    let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    if login.contains('/') {
        // A `/` before the `@` makes it ambiguous which part is the host.
        return None;
    }
    let mut parts = rest.split(|c: char| c.is_whitespace() || "/?#,|'\"\\".contains(c));
    let address = parts.next()?.to_ascii_lowercase();
    let authority: http::uri::Authority = address.parse().ok()?;
    let host = authority.host();
    let port = if address == host {
        usual_port
    } else {
        authority.port_u16()?
    };
    let plain = |c: char| c.is_ascii_alphanumeric() || ".-_:[]".contains(c);
    if host.is_empty() || !host.chars().all(plain) {
        return None;
    }
    Some(match port == usual_port {
        true => format!("{prefix}{host}"),
        false => format!("{prefix}{host}:{port}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_host_of_a_url_is_kept() {
        for (value, hosts) in [
            ("https://ci:pa,s'@s@A.test:443/simple?token=x", "a.test"),
            ("https://to/ken@a.test/simple", ""),
            ("https://user:password", ""),
            ("https://*.test https://$HOST/", ""),
            (" \"sparse+https://a.test:8443/index/\"", "a.test:8443"),
            (
                "https://a.test,http://b.test|direct",
                "a.test http://b.test",
            ),
            (
                r"'\nhttps://a.test\nhttps://t@b.test/x\nhttps://a.test'",
                "a.test b.test",
            ),
            ("file:///srv/mirror off", ""),
        ] {
            assert_eq!(hosts_in(&[value.into()]).join(" "), hosts, "{value}");
        }
    }

    #[test]
    fn comments_and_other_settings_are_passed_over() {
        let text = "# index = 'a'\r\nproxy = 'b'\r\n  index = 'c' # or 'd'\r\n";
        assert_eq!(settings(text, |key| key.ends_with("index")), [" 'c'"]);
    }
}
