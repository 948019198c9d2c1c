//! Compiles a `registry` secret: a token from a container registry's token service.

use super::context::{SecretContext, line, optional_line};
use crate::common::spanned::{Diagnostic, Position};
use crate::config::settings::secrets::Registry;
use crate::secrets::{self, SourceEndpoint, SourceSpec};

impl Registry {
    pub fn compile(
        &self,
        at: Position,
        context: &mut SecretContext,
    ) -> Result<SourceSpec, Diagnostic> {
        let login = match (&self.username, &self.password) {
            (Some(user), Some(password)) => Some((line(user)?, context.secret(password)?)),
            (None, None) => None,
            _ => return Err(at.error("`username` and `password` go together")),
        };
        Ok(SourceSpec::Registry(secrets::RegistrySpec {
            realm: SourceEndpoint {
                url: context.url(&self.realm)?,
                ca_file: context.path(&self.ca_file)?,
            },
            service: optional_line(&self.service)?,
            login,
            scopes: context.restriction_list(&self.scope)?,
        }))
    }
}
