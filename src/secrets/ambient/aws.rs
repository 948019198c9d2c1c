//! The variables and files that AWS's SDKs share, and the profile that they select.

use std::error::Error;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use aws_config::profile::{Profile, ProfileSet};
use aws_runtime::env_config::file::{self, EnvConfigFileKind, EnvConfigFiles};
use futures_util::FutureExt;

use super::variable;
use crate::common::text_file;

const MAX_FILE: u64 = 8 << 20;
const SSO_KEYS: &[&str] = &[
    "sso_session",
    "sso_start_url",
    "sso_region",
    "sso_account_id",
    "sso_role_name",
];

pub struct AwsProfiles {
    /// The text that `profiles` was parsed from, so that the SDK sees the same.
    files: file::Builder,
    profiles: ProfileSet,
}

/// Where a profile gets its keys before it assumes any role.
#[derive(Debug, PartialEq)]
pub enum ProfileSource<'a> {
    /// The value of `credential_source`.
    Named(&'a str),
    /// The token's file.
    WebIdentity(&'a str),
    Sso,
    /// A session of `aws login`.
    ConsoleLogin,
    /// The command line.
    Process(&'a str),
    /// Keys in the profile itself, or nothing.
    Keys,
}

impl AwsProfiles {
    /// Without `profile`, the variables select one. The SDK's own reader would trip over a byte
    /// order mark, and take an unreadable file for an empty one.
    pub fn read(profile: Option<&str>) -> anyhow::Result<Self> {
        let named = (profile.map(Into::into))
            .or_else(|| variable("AWS_PROFILE"))
            .or_else(|| variable("AWS_DEFAULT_PROFILE"));
        let name = named.as_deref().unwrap_or("default");
        let none = EnvConfigFiles::builder().with_contents(EnvConfigFileKind::Config, "");
        let mut read = Self::parse(none, name)?;
        for (kind, path) in profile_files() {
            if let Some(path) = path.filter(|path| path.exists()) {
                let text = text_file::read(&path, MAX_FILE).map_err(Into::into);
                let with_file = |text| Self::parse(read.files.with_contents(kind, text), name);
                read = (text.and_then(with_file)).with_context(|| path.display().to_string())?;
            }
        }
        ensure!(
            named.is_none() || read.profiles.get_profile(name).is_some(),
            "there is no AWS profile `{name}`; `aws configure list-profiles` lists them"
        );
        Ok(read)
    }

    fn parse(files: file::Builder, name: &str) -> anyhow::Result<Self> {
        let (fs, env, built) = (
            Default::default(),
            Default::default(),
            files.clone().build(),
        );
        let loading = aws_config::profile::load(&fs, &env, &built, Some(name.to_owned().into()));
        // It is given text, so it has nothing to wait for.
        let profiles = match loading.now_or_never().context("it was not parsed")? {
            Ok(profiles) => profiles,
            Err(error) => {
                // The cause gives the line's number, and none of its text.
                let why = error.source().map(ToString::to_string).unwrap_or_default();
                let words = why.split_whitespace().skip_while(|word| *word != "line");
                bail!(Vec::from_iter(words).join(" "));
            }
        };
        Ok(Self { files, profiles })
    }

    pub fn selected(&self) -> &str {
        self.profiles.selected_profile()
    }

    pub fn files(&self) -> file::Builder {
        self.files.clone()
    }

    pub fn region(&self) -> Option<String> {
        (variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"))).or_else(|| {
            self.chain()
                .iter()
                .find_map(|it| it.get("region"))
                .map(Into::into)
        })
    }

    pub fn ca_bundle(&self) -> Option<PathBuf> {
        let own = || self.profiles.get("ca_bundle").map(Into::into);
        expand(&variable("AWS_CA_BUNDLE").or_else(own)?)
    }

    /// The first profile of the chain that assumes its role with an MFA code.
    pub fn needing_mfa(&self) -> Option<&str> {
        let chain = self.chain();
        let (_, roles) = chain.split_last()?;
        let own_source = chain
            .iter()
            .filter(|it| it.get("source_profile") == Some(it.name()));
        let mut roles = roles.iter().chain(own_source);
        Some(roles.find(|it| it.get("mfa_serial").is_some())?.name())
    }

    /// The last profile of the chain, and its source. The order is that of the SDK.
    pub fn source(&self) -> Option<(&str, ProfileSource<'_>)> {
        let chain = self.chain();
        let (&last, roles) = chain.split_last()?;
        let has = |key: &&str| last.get(key).is_some();
        let source = if !roles.is_empty() && has_keys(last) {
            ProfileSource::Keys
        } else if let Some(name) = last.get("credential_source") {
            ProfileSource::Named(name)
        } else if let Some(file) = last.get("web_identity_token_file") {
            ProfileSource::WebIdentity(file)
        } else if SSO_KEYS.iter().any(has) {
            ProfileSource::Sso
        } else if has(&"login_session") {
            ProfileSource::ConsoleLogin
        } else {
            (last.get("credential_process")).map_or(ProfileSource::Keys, ProfileSource::Process)
        };
        Some((last.name(), source))
    }

    /// The selected profile, then each `source_profile`. The SDK reports a loop or a missing one.
    fn chain(&self) -> Vec<&Profile> {
        let (mut chain, mut next) = (Vec::<&Profile>::new(), Some(self.selected()));
        while let Some(profile) = next.and_then(|name| self.profiles.get_profile(name))
            && chain.iter().all(|seen| seen.name() != profile.name())
        {
            let assumes_role = profile.get("role_arn").is_some()
                && profile.get("web_identity_token_file").is_none()
                && (chain.is_empty() || !has_keys(profile));
            next = profile.get("source_profile").filter(|_| assumes_role);
            chain.push(profile);
        }
        chain
    }
}

/// What the chain may read whichever profile is selected. The two files may be links out of `.aws`.
pub fn secret_files() -> impl Iterator<Item = PathBuf> {
    let tokens = [
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    ];
    let tokens = tokens.map(|name| std::path::absolute(variable(name)?).ok());
    let files = profile_files().map(|(_, path)| path);
    [expand("~/.aws")]
        .into_iter()
        .chain(files)
        .chain(tokens)
        .flatten()
}

fn profile_files() -> [(EnvConfigFileKind, Option<PathBuf>); 2] {
    let path = |name, default| expand(variable(name).as_deref().unwrap_or(default));
    let config = path("AWS_CONFIG_FILE", "~/.aws/config");
    let credentials = path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
    [
        (EnvConfigFileKind::Config, config),
        (EnvConfigFileKind::Credentials, credentials),
    ]
}

fn expand(path: &str) -> Option<PathBuf> {
    match path.strip_prefix("~/") {
        Some(rest) => Some(dirs::home_dir()?.join(rest)),
        None => std::path::absolute(path).ok(),
    }
}

fn has_keys(profile: &Profile) -> bool {
    profile.get("aws_access_key_id").is_some() && profile.get("aws_secret_access_key").is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "
[profile tool]
credential_process = get-keys
mfa_serial = unused
[profile role]
role_arn = r
source_profile = tool
[profile both]
credential_process = get-keys
aws_access_key_id = id
aws_secret_access_key = key
[profile over-both]
role_arn = r
source_profile = both
mfa_serial = phone
[profile sso]
sso_session = corp
credential_process = get-keys
[profile loop]
role_arn = r
source_profile = loop
";

    fn parse(text: &str, name: &str) -> anyhow::Result<AwsProfiles> {
        let files = EnvConfigFiles::builder().with_contents(EnvConfigFileKind::Config, text);
        AwsProfiles::parse(files, name)
    }

    #[test]
    fn a_chain_ends_in_the_source_that_the_sdk_picks() {
        for (name, last, source, mfa) in [
            ("role", "tool", ProfileSource::Process("get-keys"), None),
            ("both", "both", ProfileSource::Process("get-keys"), None),
            ("over-both", "both", ProfileSource::Keys, Some("over-both")),
            ("sso", "sso", ProfileSource::Sso, None),
            ("loop", "loop", ProfileSource::Keys, None),
        ] {
            let profiles = parse(CONFIG, name).unwrap();
            assert_eq!(profiles.source(), Some((last, source)));
            assert_eq!(profiles.needing_mfa(), mfa);
        }
    }

    #[test]
    fn a_bad_line_is_numbered_and_not_quoted() {
        let error = parse("[default]\nhunter2\n", "default").err().unwrap();
        let expected = "line 2: Expected an '=' sign defining a property";
        assert_eq!(error.to_string(), expected);
    }
}
