//! Secrets in the gateway's environment and in files.

use std::collections::{HashMap, HashSet};
use std::future::ready;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::future::BoxFuture;

use super::{FetchContext, SecretSource, SourceFuture, SourceKind, trimmed};
use crate::common::{Secret, text_file};
use crate::policy::{Identify, Policy};
use crate::secrets::lease::{FOREVER, FetchedSecret, Validity};
use crate::secrets::{SecretName, SecretSpecs, SourceSpec};

const MAX_FILE: u64 = 64 * 1024;
const POLL: Duration = Duration::from_millis(500);
/// Above this many files each is polled less often, so that the total cost stays the same.
const FILES_PER_POLL: usize = 250;
/// How long past its next poll a value is still used while its file is missing or empty, as during
/// a save.
const GRACE: Duration = Duration::from_millis(4500);

/// A variable's value, or why it is unusable.
type EnvValue = Result<Secret, &'static str>;

/// The state that one policy's `env` and `file` sources share.
pub struct LocalSources {
    /// Read in one pass, since looking up one variable scans them all.
    variables: HashMap<String, EnvValue>,
    files: usize,
    /// The roles' login tokens. Changing one locks a client out, which must not be delayed.
    logins: HashSet<SecretName>,
    /// The dummy AWS keys that sandboxes get.
    pub(super) aws_placeholders: Vec<String>,
}

pub struct EnvSource {
    name: String,
    value: EnvValue,
}

pub struct FileSource {
    path: PathBuf,
    poll: Duration,
}

impl LocalSources {
    pub fn new(specs: &SecretSpecs, policy: &Policy) -> Self {
        // A team's placeholder must not disable, and so confirm a guess at, another's secret.
        let own = policy.services().iter().filter(|it| it.team.is_none());
        let placeholders: HashSet<_> = (own.flat_map(|s| &s.placeholders))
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
        let methods = policy.roles().iter().flat_map(|role| &role.identify);
        let logins = methods.filter_map(|method| match method {
            Identify::Token { secret } => Some(secret.clone()),
            _ => None,
        });
        let files =
            (specs.secrets.values()).filter(|spec| matches!(spec.source, SourceSpec::File(_)));
        let is_aws_key =
            |name: &str| ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].contains(&name);
        let aws_placeholders = placeholders.iter().filter(|(name, _)| is_aws_key(name));
        Self {
            variables,
            aws_placeholders: aws_placeholders.map(|&(_, value)| value.into()).collect(),
            files: files.count(),
            logins: logins.collect(),
        }
    }

    pub fn is_login_token(&self, secret: &str) -> bool {
        self.logins.contains(secret)
    }

    pub(super) fn variable(&self, name: String) -> EnvSource {
        let value = self.variables.get(&name).cloned();
        let value = value.unwrap_or(Err("is not set, or is not text"));
        EnvSource { name, value }
    }

    pub(super) fn file(&self, secret: &str, path: PathBuf) -> FileSource {
        let poll = match self.is_login_token(secret) {
            true => POLL,
            false => POLL.mul_f64(self.files.div_ceil(FILES_PER_POLL) as f64),
        };
        FileSource { path, poll }
    }
}

impl SecretSource for EnvSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Local))
    }

    #[expect(clippy::disallowed_methods, reason = "trimmed, and wrapped again")]
    fn fetch<'a>(&'a self, _: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        let Self { name, value } = self;
        let text = (value.as_ref()).map_err(|wrong| anyhow!("${name} {wrong}"));
        let value =
            text.and_then(|text| trimmed(text.expose()).with_context(|| format!("${name}")));
        let fetched = value.map(|value| FetchedSecret::new(value, Validity::from_ttl(FOREVER)));
        Box::pin(ready(fetched))
    }
}

impl SecretSource for FileSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Local))
    }

    fn fetch<'a>(&'a self, _: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let value = read_secret_file(&self.path).await?;
            let validity = Validity::polled(self.poll, self.poll + GRACE);
            Ok(FetchedSecret::new(value, validity))
        })
    }
}

pub async fn read_secret_file(path: &Path) -> anyhow::Result<Secret> {
    let owned = path.to_owned();
    let read = tokio::task::spawn_blocking(move || trimmed(&text_file::read(&owned, MAX_FILE)?));
    read.await?.with_context(|| path.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_files_are_each_read_less_often_unless_clients_log_in_with_them() {
        let poll = |files, secret| {
            let local = LocalSources {
                variables: HashMap::new(),
                files,
                logins: ["login".into()].into(),
                aws_placeholders: Vec::new(),
            };
            local.file(secret, PathBuf::new()).poll.as_millis()
        };
        let polls = [1, 250, 251].map(|files| poll(files, "key"));
        assert_eq!(polls, [500, 500, 1000]);
        assert_eq!([poll(10_000, "key"), poll(10_000, "login")], [20_000, 500]);
    }
}
