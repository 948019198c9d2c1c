//! Compiles the `vault` block, and secrets that are read from Vault.

use serde_json::Value;

use super::context::{self, SecretContext};
use crate::common::Host;
use crate::common::spanned::{Diagnostic, Position, Spanned};
use crate::config::settings::{JwtAuthSyntax, VaultAuthSyntax, VaultSecretSyntax, VaultSyntax};
use crate::config::values::{line, optional, optional_line};
use crate::secrets::{
    IdentityToken, SourceSpec, VaultDataValue, VaultLogin, VaultMethod, VaultPath, VaultSettings,
};

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

impl VaultSecretSyntax {
    pub fn compile(&self, context: &mut SecretContext) -> Result<SourceSpec, Diagnostic> {
        if self.field.is_some() == self.fields.at.is_some() {
            let at = self.fields.at.unwrap_or(self.path.at);
            return Err(at.error("give `field` for one value, or else `fields` for several"));
        }
        let data = self.data.as_ref().map(|data| {
            let fields = data.0.iter();
            let fields = fields.map(|(k, v)| Ok((k.value.clone(), datum(v, v.at, context)?)));
            fields.collect::<Result<_, _>>()
        });
        Ok(SourceSpec::Vault(VaultPath {
            data: data.transpose()?,
            path: context.template(&line(&self.path)?, self.path.at)?,
            field: optional_line(&self.field)?,
        }))
    }
}

fn datum(
    value: &Value,
    at: Position,
    context: &mut SecretContext,
) -> Result<VaultDataValue, Diagnostic> {
    Ok(match value {
        Value::String(text) => VaultDataValue::Text(context.template(text, at)?),
        Value::Array(items) => {
            let items = items.iter().map(|item| datum(item, at, context));
            VaultDataValue::List(items.collect::<Result<_, _>>()?)
        }
        Value::Object(fields) => {
            let fields = (fields.iter()).map(|(k, v)| Ok((k.clone(), datum(v, at, context)?)));
            VaultDataValue::Map(fields.collect::<Result<_, _>>()?)
        }
        plain => VaultDataValue::Plain(plain.clone()),
    })
}

impl VaultSyntax {
    pub(super) fn compile(&self, context: &mut SecretContext) -> Result<VaultSettings, Diagnostic> {
        if let (Some(file), Some(_)) = (&self.token_file, &self.auth) {
            return Err(file.error("give `token_file` or `auth`, not both"));
        }
        if let (Some(one), None) | (None, Some(one)) = (&self.client_cert, &self.client_key) {
            return Err(one.error("give both `client_cert` and `client_key`"));
        }
        let server_name = optional(&self.tls_server_name, |name| match Host::parse(name) {
            Ok(_) => Ok(name.to_owned()),
            Err(_) => Err("expected a host's name, such as `vault.corp.example`"),
        })?;
        let address = optional(&self.address, |text| match context::url(text)?.query() {
            Some(_) => Err("Vault's address has no query"),
            None => Ok(text.to_owned()),
        });
        let login = self.auth.as_ref().map(|auth| login(auth, context));
        Ok(VaultSettings {
            address: address?,
            namespace: optional_line(&self.namespace)?,
            login: login.transpose()?,
            ca_file: context.path(&self.ca_file)?,
            client_cert: context.path(&self.client_cert)?,
            client_key: context.path(&self.client_key)?,
            server_name,
            token_file: context.path(&self.token_file)?,
        })
    }
}

fn login(
    auth: &Spanned<VaultAuthSyntax>,
    context: &mut SecretContext,
) -> Result<VaultLogin, Diagnostic> {
    let mut jwt = |typed: &JwtAuthSyntax, default: Option<IdentityToken>| {
        let token = context.token(&typed.token_file, &typed.token)?.or(default);
        Ok(VaultMethod::Jwt {
            role: line(&typed.role)?,
            token: token.ok_or(auth.error("`jwt` needs `token_file` or `token`"))?,
        })
    };
    let (name, mount, method) = match (&auth.kubernetes, &auth.approle, &auth.jwt, &auth.cert) {
        (Some(typed), None, None, None) => {
            let own = IdentityToken::File(POD_TOKEN.into());
            ("kubernetes", &typed.mount, jwt(typed, Some(own))?)
        }
        (None, Some(typed), None, None) => {
            let method = VaultMethod::AppRole {
                role_id: line(&typed.role_id)?,
                secret_id: context.optional_secret(&typed.secret_id)?,
            };
            ("approle", &typed.mount, method)
        }
        (None, None, Some(typed), None) => ("jwt", &typed.mount, jwt(typed, None)?),
        (None, None, None, Some(typed)) => {
            let role = optional_line(&typed.role)?;
            ("cert", &typed.mount, VaultMethod::Cert { role })
        }
        _ => {
            return Err(auth.error("give one of `kubernetes`, `approle`, `jwt` and `cert`"));
        }
    };
    let mount = optional_line(mount)?;
    let mount = mount.as_deref().unwrap_or(name).trim_matches('/');
    Ok(VaultLogin {
        mount: mount.strip_prefix("auth/").unwrap_or(mount).into(),
        method,
    })
}
