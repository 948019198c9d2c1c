//! A secret that a container registry's token service mints.

use schemars::JsonSchema;
use serde::Deserialize;

use super::reader::{Reader, Text, line, optional_line};
use crate::config::error::{Fault, Position};
use crate::config::yaml::List;
use crate::secrets::{self, Endpoint, Source};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Registry {
    /// The token service's URL, from the registry's `WWW-Authenticate` header.
    realm: Text,
    /// The `service` in the same header.
    service: Option<Text>,
    /// Without it and `password`, the token is an anonymous one.
    username: Option<Text>,
    /// The name of a secret that holds the password.
    password: Option<Text>,
    /// As in `repository:acme/app:pull`.
    #[serde(default)]
    scope: List<String>,
    /// A PEM file of CA certificates to trust for the token service.
    ca_file: Option<Text>,
}

impl Registry {
    pub fn compile(&self, at: Position, reader: &mut Reader) -> Result<Source, Fault> {
        let login = match (&self.username, &self.password) {
            (Some(user), Some(password)) => Some((line(user)?, reader.secret(password)?)),
            (None, None) => None,
            _ => return Err(at.fault("`username` and `password` go together")),
        };
        Ok(Source::Registry(secrets::Registry {
            realm: Endpoint {
                url: reader.url(&self.realm)?,
                ca_file: reader.path(&self.ca_file)?,
            },
            service: optional_line(&self.service)?,
            login,
            scopes: reader.narrowing(&self.scope)?,
        }))
    }
}
