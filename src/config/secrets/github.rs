//! A secret that a GitHub App mints.

use schemars::JsonSchema;
use serde::Deserialize;

use super::reader::{Reader, Text, line};
use crate::config::error::Fault;
use crate::config::yaml::{At, List, Map};
use crate::secrets::{self, Source};

const API: &str = "https://api.github.com";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GithubApp {
    /// The app's id, or its client id.
    #[schemars(extend("type" = ["integer", "string"]))]
    app_id: Text,
    /// The number at the end of the installation's settings page.
    installation_id: u64,
    /// The name of a secret that holds the app's key in PEM.
    private_key: Text,
    /// Names without their owner. Default: all that the installation has.
    #[serde(default)]
    repositories: List<String>,
    /// As in `{ contents: write }`. Default: all that the installation has.
    #[serde(default, deserialize_with = "present")]
    permissions: Option<At<Map<Text>>>,
    /// For GitHub Enterprise Server, `https://HOST/api/v3`.
    api_url: Option<Text>,
    /// A PEM file of CA certificates to trust for the API.
    ca_file: Option<Text>,
}

/// Tells a key with nothing after it from an absent one.
fn present<'de, D: serde::Deserializer<'de>>(typed: D) -> Result<Option<At<Map<Text>>>, D::Error> {
    At::deserialize(typed).map(Some)
}

impl GithubApp {
    pub fn compile(&self, reader: &mut Reader) -> Result<Source, Fault> {
        if let Some(name) = (self.repositories.items.iter()).find(|name| name.contains('/')) {
            let why = "give the repository's name alone; its owner is the installation's";
            return Err(name.at.fault(why));
        }
        if let Some(empty) = self.permissions.as_ref().filter(|map| map.0.is_empty()) {
            let why = "an empty map would narrow nothing; fill it or remove the key";
            return Err(empty.at.fault(why));
        }
        let permissions = self.permissions.iter().flat_map(|map| &map.0);
        let permissions = permissions.map(|(name, level)| match level.as_str() {
            "read" | "write" | "admin" => Ok((line(name)?, level.value.clone())),
            _ => Err(level.at.fault("expected `read`, `write` or `admin`")),
        });
        Ok(Source::GithubApp(secrets::GithubApp {
            api: reader.endpoint(&self.api_url, API, &self.ca_file)?,
            app_id: line(&self.app_id)?,
            installation_id: self.installation_id,
            private_key: reader.secret(&self.private_key)?,
            repositories: reader.narrowing(&self.repositories)?,
            permissions: permissions.collect::<Result<_, _>>()?,
        }))
    }
}
