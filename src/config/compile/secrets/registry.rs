//! Compiles a `registry` secret: a token from a container registry's token service.

use super::context::{Reader, line, optional_line};
use crate::common::spanned::{Fault, Position};
use crate::config::settings::secrets::Registry;
use crate::secrets::{self, Endpoint, Source};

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
