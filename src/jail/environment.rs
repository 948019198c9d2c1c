//! The command's environment: built from nothing, since any inherited variable may be a secret.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, ensure};

use super::OWN_FOLDER;
use crate::text::printable;

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Who and where the user is, how the terminal works, and where the toolchains are.
const INHERITED: &str = "PATH HOME USER LOGNAME SHELL TZ CI EDITOR VISUAL PAGER \
    TERM TERM_PROGRAM COLORTERM COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR \
    LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME \
    VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION RBENV_ROOT RBENV_VERSION NVM_DIR VOLTA_HOME \
    RUSTUP_HOME RUSTUP_TOOLCHAIN GOROOT JAVA_HOME";

/// `passed` are the user's `NAME` or `NAME=VALUE`; `secret` the variables that the gateway reads
/// secrets from; `holds_secret` searches for those from any source; `ours` are the proxy settings and
/// placeholders; `jail_home` is given under isolation.
pub fn environment(
    passed: &[String],
    secret: &[&str],
    holds_secret: impl Fn(&[u8]) -> bool,
    ours: Vec<(String, String)>,
    jail_home: Option<&Path>,
) -> anyhow::Result<Vec<(OsString, OsString)>> {
    let mut all = BTreeMap::<OsString, OsString>::new();
    for name in INHERITED.split(' ').filter(|name| !secret.contains(name)) {
        all.extend(std::env::var_os(name).map(|value| (name.into(), value)));
    }
    all.extend(jail_home.map(|home| ("HOME".into(), home.into())));

    let secret_values: Vec<_> = (secret.iter().filter_map(std::env::var_os))
        .filter(|value| !value.is_empty())
        .collect();
    for given in passed {
        let (name, value) = match given.split_once('=') {
            Some((name, value)) => (name, Some(value.into())),
            None => (given.as_str(), None),
        };
        ensure!(!name.is_empty(), "--env takes NAME or NAME=VALUE");
        let flag = format!("--env {}", printable(name));
        let value: OsString = (value.or_else(|| std::env::var_os(name)))
            .with_context(|| format!("{flag}: that variable is not set"))?;
        ensure!(
            !secret_values.contains(&value) && !holds_secret(value.as_encoded_bytes()),
            "{flag} would hand the command one of the policy's secrets; the gateway attaches \
             those itself, and a service's `placeholder` fills the variable"
        );
        ensure!(
            ours.iter().all(|(taken, _)| taken != name),
            "{flag}: that variable holds a placeholder or points the command at the gateway"
        );
        all.insert(name.into(), value);
    }
    all.extend((ours.into_iter()).map(|(name, value)| (name.into(), value.into())));

    if jail_home.is_some() {
        // For `keystile doctor`.
        let path = all.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        path.push(format!(":{OWN_FOLDER}/bin"));
    }
    Ok(all.into_iter().collect())
}
