//! The `vault` block, and a secret that comes from there.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::reader::{self, Reader, Text, line, optional, optional_line};
use crate::config::error::{Fault, Position};
use crate::config::yaml::{At, Map};
use crate::secrets::{Datum, Source, Token, VaultLogin, VaultMethod, VaultPath, VaultSettings};

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VaultSecret {
    /// The path as `vault kv get`, `vault read` or `vault write` takes it.
    path: Text,
    /// The field of the reply that holds the value.
    field: Text,
    /// Makes the call a write with this body, even if it is empty.
    data: Option<Map<At<Value>>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Vault {
    /// The server's URL, such as `https://vault.corp.example:8200`.
    address: Option<Text>,
    /// The namespace of every path.
    namespace: Option<Text>,
    /// A PEM file of CA certificates to trust for the server.
    ca_file: Option<Text>,
    /// A file that holds the token.
    token_file: Option<Text>,
    /// How to log in, in place of a token.
    auth: Option<At<VaultAuth>>,
}

/// Exactly one of these.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct VaultAuth {
    /// With a service-account token, by default the pod's own.
    kubernetes: Option<JwtAuth>,
    /// With a role id and a secret id.
    approle: Option<AppRoleAuth>,
    /// With any JWT that Vault trusts.
    jwt: Option<JwtAuth>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct JwtAuth {
    /// The role in Vault.
    role: Text,
    /// A file that holds the JWT. It is read afresh for each login.
    token_file: Option<Text>,
    /// The name of a secret that holds the JWT.
    token: Option<Text>,
    /// Where under `auth/` the method is mounted. Default: its name.
    mount: Option<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct AppRoleAuth {
    /// The role's id.
    role_id: Text,
    /// The name of a secret that holds the secret id.
    secret_id: Option<Text>,
    /// Where under `auth/` the method is mounted. Default: approle.
    mount: Option<Text>,
}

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
            return Err(file.at.fault("give `token_file` or `auth`, not both"));
        }
        let address = optional(&self.address, |text| match reader::url(text)?.query() {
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
            token: token.ok_or(auth.at.fault("`jwt` needs `token_file` or `token`"))?,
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
            return Err(auth
                .at
                .fault("give one of `kubernetes`, `approle` and `jwt`"));
        }
    };
    let mount = optional_line(mount)?;
    let mount = mount.as_deref().unwrap_or(name).trim_matches('/');
    Ok(VaultLogin {
        mount: mount.strip_prefix("auth/").unwrap_or(mount).into(),
        method,
    })
}
