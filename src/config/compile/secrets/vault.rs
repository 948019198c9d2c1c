//! Compiles the `vault` block, and secrets that are read from Vault.

use serde_json::Value;

use super::context::{self, Reader, line, optional_line};
use crate::common::spanned::{At, Fault, Position};
use crate::config::settings::secrets::{JwtAuth, Vault, VaultAuth, VaultSecret};
use crate::config::values::optional;
use crate::secrets::{Datum, Source, Token, VaultLogin, VaultMethod, VaultPath, VaultSettings};

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

impl VaultSecret {
    pub fn compile(&self, reader: &mut Reader) -> Result<Source, Fault> {
        let data = self.data.as_ref().map(|data| {
            let fields = data.0.iter();
            let fields = fields.map(|(k, v)| Ok((k.value.clone(), datum(v, v.at, reader)?)));
            fields.collect::<Result<_, _>>()
        });
        Ok(Source::Vault(VaultPath {
            data: data.transpose()?,
            path: reader.template(&line(&self.path)?, self.path.at)?,
            field: line(&self.field)?,
        }))
    }
}

fn datum(value: &Value, at: Position, reader: &mut Reader) -> Result<Datum, Fault> {
    Ok(match value {
        Value::String(text) => Datum::Text(reader.template(text, at)?),
        Value::Array(items) => {
            let items = items.iter().map(|item| datum(item, at, reader));
            Datum::List(items.collect::<Result<_, _>>()?)
        }
        Value::Object(fields) => {
            let fields = (fields.iter()).map(|(k, v)| Ok((k.clone(), datum(v, at, reader)?)));
            Datum::Map(fields.collect::<Result<_, _>>()?)
        }
        plain => Datum::Plain(plain.clone()),
    })
}

impl Vault {
    pub(super) fn compile(&self, reader: &mut Reader) -> Result<VaultSettings, Fault> {
        if let (Some(file), Some(_)) = (&self.token_file, &self.auth) {
            return Err(file.fault("give `token_file` or `auth`, not both"));
        }
        let address = optional(&self.address, |text| match context::url(text)?.query() {
            Some(_) => Err("Vault's address has no query"),
            None => Ok(text.to_owned()),
        });
        let login = self.auth.as_ref().map(|auth| login(auth, reader));
        Ok(VaultSettings {
            address: address?,
            namespace: optional_line(&self.namespace)?,
            login: login.transpose()?,
            ca_file: reader.path(&self.ca_file)?,
            token_file: reader.path(&self.token_file)?,
        })
    }
}

fn login(auth: &At<VaultAuth>, reader: &mut Reader) -> Result<VaultLogin, Fault> {
    let mut jwt = |typed: &JwtAuth, default: Option<Token>| {
        let token = reader.token(&typed.token_file, &typed.token)?.or(default);
        Ok(VaultMethod::Jwt {
            role: line(&typed.role)?,
            token: token.ok_or(auth.fault("`jwt` needs `token_file` or `token`"))?,
        })
    };
    let (name, mount, method) = match (&auth.kubernetes, &auth.approle, &auth.jwt) {
        (Some(typed), None, None) => {
            let own = Token::File(POD_TOKEN.into());
            ("kubernetes", &typed.mount, jwt(typed, Some(own))?)
        }
        (None, Some(typed), None) => {
            let method = VaultMethod::AppRole {
                role_id: line(&typed.role_id)?,
                secret_id: reader.optional_secret(&typed.secret_id)?,
            };
            ("approle", &typed.mount, method)
        }
        (None, None, Some(typed)) => ("jwt", &typed.mount, jwt(typed, None)?),
        _ => {
            return Err(auth.fault("give one of `kubernetes`, `approle` and `jwt`"));
        }
    };
    let mount = optional_line(mount)?;
    let mount = mount.as_deref().unwrap_or(name).trim_matches('/');
    Ok(VaultLogin {
        mount: mount.strip_prefix("auth/").unwrap_or(mount).into(),
        method,
    })
}
