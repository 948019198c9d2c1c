//! Secrets in the gateway's environment and in files.

use std::collections::{HashMap, HashSet};
use std::future::ready;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::future::BoxFuture;

use super::{Answer, Issuer, Kind, trimmed};
use crate::common::sandbox::Params;
use crate::common::secret::Secret;
use crate::common::text;
use crate::policy::{Identify, Policy};
use crate::secrets::lease::{FOREVER, Grant, Term};
use crate::secrets::{Name, Source, Specs};

const MAX_FILE: u64 = 64 * 1024;
const POLL: Duration = Duration::from_millis(500);
/// Above this many files each is polled less often, so that the total cost stays the same.
const FILES_PER_POLL: usize = 250;
/// How long past its next poll a value is still used while its file is missing or empty, as during
/// a save.
const GRACE: Duration = Duration::from_millis(4500);

/// A variable's value, or why it is unusable.
type Variable = Result<Secret, &'static str>;

/// The state that one policy's `env` and `file` sources share.
pub struct Local {
    /// Read in one pass, since looking up one variable scans them all.
    variables: HashMap<String, Variable>,
    files: usize,
    /// The roles' login tokens. Changing one locks a client out, which must not be delayed.
    logins: HashSet<Name>,
}

pub struct Env {
    name: String,
    value: Variable,
}

pub struct File {
    path: PathBuf,
    poll: Duration,
}

impl Local {
    pub fn new(specs: &Specs, policy: &Policy) -> Self {
        let placeholders: HashSet<_> = (policy.services().iter().flat_map(|s| &s.placeholders))
            .flat_map(|it| it.env.iter().map(|name| (name.as_str(), it.value.as_str())))
            .collect();
        let mut variables = HashMap::new();
        for (name, value) in std::env::vars_os() {
            if let (Ok(name), Ok(value)) = (name.into_string(), value.into_string()) {
                let value = match placeholders.contains(&(&*name, &*value)) {
                    true => Err("holds the placeholder from `keystile env`, not the real secret"),
                    false => Ok(Secret::new(value)),
                };
                variables.entry(name).or_insert(value);
            }
        }
        let ways = policy.roles().iter().flat_map(|role| &role.identify);
        let logins = ways.filter_map(|way| match way {
            Identify::Token { secret } => Some(secret.clone()),
            _ => None,
        });
        let files = (specs.secrets.values()).filter(|spec| matches!(spec.source, Source::File(_)));
        Self {
            variables,
            files: files.count(),
            logins: logins.collect(),
        }
    }

    pub fn is_login(&self, secret: &str) -> bool {
        self.logins.contains(secret)
    }

    pub(super) fn variable(&self, name: String) -> Env {
        let value = self.variables.get(&name).cloned();
        let value = value.unwrap_or(Err("is not set, or is not text"));
        Env { name, value }
    }

    pub(super) fn file(&self, secret: &str, path: PathBuf) -> File {
        let poll = match self.is_login(secret) {
            true => POLL,
            false => POLL.mul_f64(self.files.div_ceil(FILES_PER_POLL) as f64),
        };
        File { path, poll }
    }
}

impl Issuer for Env {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        Box::pin(ready(Kind::Local))
    }

    #[expect(clippy::disallowed_methods, reason = "trimmed, and wrapped again")]
    fn fetch<'a>(&'a self, _: &'a Params) -> Answer<'a, Grant> {
        let Self { name, value } = self;
        let text = (value.as_ref()).map_err(|wrong| anyhow!("${name} {wrong}"));
        let value =
            text.and_then(|text| trimmed(text.expose()).with_context(|| format!("${name}")));
        let grant = value.map(|value| Grant::new(value, Term::assumed(FOREVER)));
        Box::pin(ready(grant))
    }
}

impl Issuer for File {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        Box::pin(ready(Kind::Local))
    }

    fn fetch<'a>(&'a self, _: &'a Params) -> Answer<'a, Grant> {
        Box::pin(async {
            let value = read(&self.path).await?;
            let term = Term::polled(self.poll, self.poll + GRACE);
            Ok(Grant::new(value, term))
        })
    }
}

pub async fn read(path: &Path) -> anyhow::Result<Secret> {
    let owned = path.to_owned();
    let read = tokio::task::spawn_blocking(move || trimmed(&text::read(&owned, MAX_FILE)?));
    read.await?.with_context(|| path.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_files_are_each_read_less_often_unless_clients_log_in_with_them() {
        let poll = |files, secret| {
            let local = Local {
                variables: HashMap::new(),
                files,
                logins: ["login".into()].into(),
            };
            local.file(secret, PathBuf::new()).poll.as_millis()
        };
        assert_eq!(
            [1, 250, 251].map(|files| poll(files, "key")),
            [500, 500, 1000]
        );
        assert_eq!([poll(10_000, "key"), poll(10_000, "login")], [20_000, 500]);
    }
}
