//! Builds the command's environment from an allowlist, since any variable may hold a secret.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use anyhow::{bail, ensure};

use super::RUNTIME_DIR;
use crate::common::text::printable;
use crate::scan::mask::Masker;

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The user's identity and locale, the terminal's settings, and the toolchains' locations.
const INHERITED: &str = "PATH HOME USER LOGNAME SHELL TZ CI EDITOR VISUAL PAGER \
    TERM TERM_PROGRAM COLORTERM COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR \
    LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME \
    VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION RBENV_ROOT RBENV_VERSION NVM_DIR VOLTA_HOME \
    RUSTUP_HOME RUSTUP_TOOLCHAIN GOROOT JAVA_HOME \
    EMAIL GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL";

/// The command may see shorter values even while some of the gateway's secrets are unread.
pub const SHORTEST_SECRET: usize = 8;

pub struct Environment<'a> {
    /// The user's `--env` values: `NAME` or `NAME=VALUE`.
    pub passed: &'a [String],
    /// The entries of `passed` that need not be set.
    pub optional: &'a [String],
    /// The proxy settings and placeholders.
    pub gateway_variables: Vec<(String, String)>,
    /// From presets and toolchains. They override `gateway_variables`; `passed` overrides them.
    pub added: Vec<(String, String)>,
    /// The variables that the gateway reads secrets from.
    pub secret_variables: &'a [&'a str],
    pub secrets: &'a Masker,
    /// The names of secrets that could not be read, and that `secrets` therefore cannot detect.
    pub unread_secrets: &'a [Arc<str>],
    /// `None` under `--no-isolation`.
    pub sandbox_home: Option<&'a Path>,
}

impl Environment<'_> {
    pub fn build(self) -> anyhow::Result<Vec<(OsString, OsString)>> {
        let mut all = BTreeMap::<OsString, OsString>::new();
        let is_secret = |name: &&str| self.secret_variables.contains(name);
        for name in INHERITED.split(' ').filter(|name| !is_secret(name)) {
            all.extend(std::env::var_os(name).map(|value| (name.into(), value)));
        }
        all.extend(self.sandbox_home.map(|home| ("HOME".into(), home.into())));
        let set = self.gateway_variables.iter().chain(&self.added);
        all.extend(set.map(|(name, value)| (name.into(), value.into())));
        for given in self.passed {
            all.extend(self.pass(given)?);
        }
        if self.sandbox_home.is_some() {
            // For `keystile doctor`.
            let path = all.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
            path.push(format!(":{RUNTIME_DIR}/bin"));
        }
        Ok(all.into_iter().collect())
    }

    fn pass(&self, given: &String) -> anyhow::Result<Option<(OsString, OsString)>> {
        let (name, value) = match given.split_once('=') {
            Some((name, value)) => (name, Some(value.into())),
            None => (given.as_str(), std::env::var_os(given)),
        };
        ensure!(!name.is_empty(), "--env takes NAME or NAME=VALUE");
        let flag = format!("--env {}", printable(name));
        let Some(value) = value else {
            ensure!(
                self.optional.contains(given),
                "{flag}: that variable is not set"
            );
            return Ok(None);
        };
        let mut secret_values = self.secret_variables.iter().filter_map(std::env::var_os);
        ensure!(
            value.is_empty()
                || !(secret_values.any(|secret| secret == value)
                    || self.secrets.finds_secret(value.as_encoded_bytes())),
            "{flag} would hand the command one of the policy's secrets; the gateway attaches \
             those itself, and a service's `placeholder` fills the variable"
        );
        if let Some(unread) = self.unread_secrets.first()
            && value.len() >= SHORTEST_SECRET
        {
            bail!(
                "{flag} might hand the command the secret `{unread}`, which could not be read to \
                 compare them; `keystile check --live` says why"
            );
        }
        ensure!(
            self.gateway_variables.iter().all(|it| it.0 != name),
            "{flag}: that variable holds a placeholder or points the command at the gateway"
        );
        Ok(Some((name.into(), value)))
    }
}
