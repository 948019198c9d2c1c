//! Compiles a `github_app` secret: an installation token.

use super::context::{SecretContext, line};
use crate::common::spanned::Diagnostic;
use crate::config::settings::secrets::GithubApp;
use crate::secrets::{self, SourceSpec};

const API: &str = "https://api.github.com";

impl GithubApp {
    pub fn compile(&self, context: &mut SecretContext) -> Result<SourceSpec, Diagnostic> {
        if let Some(name) = (self.repositories.items.iter()).find(|name| name.contains('/')) {
            let why = "give the repository's name alone; its owner is the installation's";
            return Err(name.error(why));
        }
        if let Some(empty) = self.permissions.as_ref().filter(|map| map.0.is_empty()) {
            let why = "an empty map would narrow nothing; fill it or remove the key";
            return Err(empty.error(why));
        }
        let permissions = self.permissions.iter().flat_map(|map| &map.0);
        let permissions = permissions.map(|(name, level)| match level.as_str() {
            "read" | "write" | "admin" => Ok((line(name)?, level.value.clone())),
            _ => Err(level.error("expected `read`, `write` or `admin`")),
        });
        Ok(SourceSpec::GithubApp(secrets::GithubAppSpec {
            api: context.endpoint(&self.api_url, API, &self.ca_file)?,
            app_id: line(&self.app_id)?,
            installation_id: self.installation_id,
            private_key: context.secret(&self.private_key)?,
            repositories: context.restriction_list(&self.repositories)?,
            permissions: permissions.collect::<Result<_, _>>()?,
        }))
    }
}
