//! The `secrets` and `vault` blocks as they are written.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::common::spanned::{List, Map, Spanned, present};

/// Exactly one source, with any options.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Secret", deny_unknown_fields)]
pub struct SecretSyntax {
    /// A variable in the gateway's environment.
    pub env: Option<Spanned<String>>,
    /// A file that holds the value. A change is picked up without a restart.
    pub file: Option<Spanned<String>>,
    /// A field of a stored or dynamic secret in Vault or OpenBao.
    pub vault: Option<VaultSecretSyntax>,
    /// A program that prints the value, and its arguments. No shell is involved.
    #[serde(default)]
    pub command: List<String>,
    /// An access token from an OAuth2 server.
    pub oauth2: Option<Spanned<OAuth2Syntax>>,
    /// An installation token of a GitHub App.
    pub github_app: Option<GithubAppSyntax>,
    /// A bearer token for a container registry.
    pub registry: Option<Spanned<RegistrySyntax>>,
    /// AWS keys, for `inject: { sigv4: ... }`.
    pub aws: Option<Spanned<AwsSyntax>>,
    /// A value in AWS Secrets Manager.
    pub aws_secrets_manager: Option<SecretsManagerSyntax>,
    /// Keys of the JSON that a `command` prints. Each is then named as `NAME.FIELD`.
    #[serde(default)]
    pub fields: List<String>,
    /// The only hosts to which this secret, or anything made from it, may go. Default: any.
    #[serde(default)]
    pub hosts: List<String>,
    /// A value that `keystile secret set` keeps in the store.
    pub stored: Option<Spanned<bool>>,
    /// The access token of an OAuth login, which `keystile login` keeps in the store.
    pub login: Option<Spanned<LoginSyntax>>,
    /// A value that is given for each sandbox when it is created.
    pub supplied: Option<Spanned<bool>>,
    /// The longest that a value is used before its source is asked again, such as 5m.
    pub ttl: Option<Spanned<String>>,
    /// Who shares a value. Default: gateway, unless it is made from a secret that is per sandbox.
    pub per: Option<Spanned<PerSyntax>>,
    /// How long a `command` may run. Default: 10s.
    pub timeout: Option<Spanned<String>>,
    /// Let the source be an `http://` URL that is not on loopback.
    pub insecure_http: Option<Spanned<bool>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename = "Per", rename_all = "snake_case")]
pub enum PerSyntax {
    /// All sandboxes share one value.
    Gateway,
    /// Each sandbox has its own, which is revoked when the sandbox ends.
    Sandbox,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "VaultSecret", deny_unknown_fields)]
pub struct VaultSecretSyntax {
    /// The path as `vault kv get`, `vault read` or `vault write` takes it.
    pub path: Spanned<String>,
    /// The field of the reply that holds the value.
    pub field: Option<Spanned<String>>,
    /// Several fields of one lease, in place of `field`. Each is then named as `NAME.FIELD`.
    #[serde(default)]
    pub fields: List<String>,
    /// Makes the call a write with this body, even if it is empty.
    pub data: Option<Map<Spanned<Value>>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Vault", deny_unknown_fields)]
pub struct VaultSyntax {
    /// The server's URL, such as `https://vault.corp.example:8200`.
    pub address: Option<Spanned<String>>,
    /// The namespace of every path.
    pub namespace: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust for the server.
    pub ca_file: Option<Spanned<String>>,
    /// A PEM file with the certificate chain that the gateway shows to the server.
    pub client_cert: Option<Spanned<String>>,
    /// A PEM file with that certificate's private key.
    pub client_key: Option<Spanned<String>>,
    /// The name that the server's certificate must have. Default: the host in `address`.
    pub tls_server_name: Option<Spanned<String>>,
    /// A file that holds the token.
    pub token_file: Option<Spanned<String>>,
    /// How to log in, in place of a token.
    pub auth: Option<Spanned<VaultAuthSyntax>>,
}

/// Exactly one of these.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "VaultAuth", deny_unknown_fields)]
pub struct VaultAuthSyntax {
    /// With a service-account token, by default the pod's own.
    pub kubernetes: Option<JwtAuthSyntax>,
    /// With a role id and a secret id.
    pub approle: Option<AppRoleAuthSyntax>,
    /// With any JWT that Vault trusts.
    pub jwt: Option<JwtAuthSyntax>,
    /// With the client certificate.
    pub cert: Option<CertAuthSyntax>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "CertAuth", deny_unknown_fields)]
pub struct CertAuthSyntax {
    /// The role in Vault. Default: any that the certificate matches.
    pub role: Option<Spanned<String>>,
    /// Where under `auth/` the method is mounted. Default: cert.
    pub mount: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "JwtAuth", deny_unknown_fields)]
pub struct JwtAuthSyntax {
    /// The role in Vault.
    pub role: Spanned<String>,
    /// A file that holds the JWT. It is read afresh for each login.
    pub token_file: Option<Spanned<String>>,
    /// The name of a secret that holds the JWT.
    pub token: Option<Spanned<String>>,
    /// Where under `auth/` the method is mounted. Default: its name.
    pub mount: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "AppRoleAuth", deny_unknown_fields)]
pub struct AppRoleAuthSyntax {
    /// The role's id.
    pub role_id: Spanned<String>,
    /// The name of a secret that holds the secret id.
    pub secret_id: Option<Spanned<String>>,
    /// Where under `auth/` the method is mounted. Default: approle.
    pub mount: Option<Spanned<String>>,
}

/// The grant is client credentials, unless `refresh_token`, `jwt_bearer` or `token_exchange` is set.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "OAuth2", deny_unknown_fields)]
pub struct OAuth2Syntax {
    /// The token endpoint. A Google service-account file names its own.
    pub token_url: Option<Spanned<String>>,
    /// The client's id.
    pub client_id: Option<Spanned<String>>,
    /// The name of a secret that holds the client's secret.
    pub client_secret: Option<Spanned<String>>,
    /// A JWT with which the client authenticates, in place of `client_secret`.
    pub client_assertion: Option<Spanned<ClientAssertionSyntax>>,
    /// Where the client's secret goes. Default: basic.
    pub client_auth: Option<ClientAuthSyntax>,
    /// What to ask for. Default: the server's choice.
    #[serde(default)]
    pub scopes: List<String>,
    /// Sent as the `audience` parameter.
    pub audience: Option<Spanned<String>>,
    /// Sent as the `resource` parameter.
    pub resource: Option<Spanned<String>>,
    /// The name of a secret that holds the first refresh token.
    pub refresh_token: Option<Spanned<String>>,
    /// Prove who is asking with a signed JWT.
    pub jwt_bearer: Option<JwtBearerSyntax>,
    /// Trade another token for this one.
    pub token_exchange: Option<TokenExchangeSyntax>,
    /// Where to revoke an access token that is no longer needed.
    pub revocation_url: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust for the server.
    pub ca_file: Option<Spanned<String>>,
}

/// Exactly one of `private_key`, `token_file` and `token`.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "ClientAssertion", deny_unknown_fields)]
pub struct ClientAssertionSyntax {
    /// The name of a secret that holds a key in PEM, with which the gateway signs the JWT.
    pub private_key: Option<Spanned<String>>,
    /// The name of a secret that holds the key's certificate. Default: one in the key's own PEM.
    pub certificate: Option<Spanned<String>>,
    /// The JWT's `kid`.
    pub key_id: Option<Spanned<String>>,
    /// The JWT's `aud`. Default: the token endpoint.
    pub audience: Option<Spanned<String>>,
    /// RS256, PS256 or ES256. Default: by the key, and PS256 for an RSA key with a certificate.
    pub algorithm: Option<Spanned<String>>,
    /// A file that holds another issuer's JWT. It is read afresh for each call.
    pub token_file: Option<Spanned<String>>,
    /// The name of a secret that holds another issuer's JWT.
    pub token: Option<Spanned<String>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename = "ClientAuth", rename_all = "snake_case")]
pub enum ClientAuthSyntax {
    /// In the Authorization header.
    Basic,
    /// In the form.
    Post,
}

/// One of `mcp`, `issuer`, or `token_url` with `authorization_url` or `device_url`.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Login", deny_unknown_fields)]
pub struct LoginSyntax {
    /// A remote MCP server's URL, from which the other settings are discovered.
    pub mcp: Option<Spanned<String>>,
    /// The authorization server. Without `token_url`, its endpoints are discovered.
    pub issuer: Option<Spanned<String>>,
    /// The endpoint for a login by browser.
    pub authorization_url: Option<Spanned<String>>,
    /// The endpoint for a login by device code.
    pub device_url: Option<Spanned<String>>,
    /// The token endpoint.
    pub token_url: Option<Spanned<String>>,
    /// Where `keystile logout` revokes the login.
    pub revocation_url: Option<Spanned<String>>,
    /// The client's loopback redirect. Default: `http://127.0.0.1:PORT/callback`, on a free port.
    pub redirect_url: Option<Spanned<String>>,
    /// The client's id. Default: each login registers a client.
    pub client_id: Option<Spanned<String>>,
    /// The name of a secret that holds the client's secret.
    pub client_secret: Option<Spanned<String>>,
    /// Where the client's secret goes. Default: basic, unless the server's metadata rules that out.
    pub client_auth: Option<ClientAuthSyntax>,
    /// What to ask for. Default: what the MCP server names, or else the server's choice.
    #[serde(default)]
    pub scopes: List<String>,
    /// Sent as the `resource` parameter.
    pub resource: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust for the servers.
    pub ca_file: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "JwtBearer", deny_unknown_fields)]
pub struct JwtBearerSyntax {
    /// The name of a secret that holds a key in PEM, or a Google service-account file.
    pub private_key: Spanned<String>,
    /// The JWT's `kid`.
    pub key_id: Option<Spanned<String>>,
    /// The JWT's `iss`. Default: the service account, or else `client_id`.
    pub issuer: Option<Spanned<String>>,
    /// The JWT's `sub`. Default: the issuer, or none for a service account.
    pub subject: Option<Spanned<String>>,
    /// The JWT's `aud`. Default: the token endpoint.
    pub audience: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "TokenExchange", deny_unknown_fields)]
pub struct TokenExchangeSyntax {
    /// The name of a secret that holds the token to trade.
    pub subject_token: Spanned<String>,
    /// A URN, or the last word of a standard one, such as `access_token`. Default: jwt.
    pub subject_token_type: Option<Spanned<String>>,
    /// The name of a secret that holds the token of whoever acts for the subject.
    pub actor_token: Option<Spanned<String>>,
    /// Default: jwt.
    pub actor_token_type: Option<Spanned<String>>,
    /// Default: the server's choice.
    pub requested_token_type: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "GithubApp", deny_unknown_fields)]
pub struct GithubAppSyntax {
    /// The app's id, or its client id.
    #[schemars(extend("type" = ["integer", "string"]))]
    pub app_id: Spanned<String>,
    /// The number at the end of the installation's settings page.
    pub installation_id: u64,
    /// The name of a secret that holds the app's key in PEM.
    pub private_key: Spanned<String>,
    /// Names without their owner. Default: all that the installation has.
    #[serde(default)]
    pub repositories: List<String>,
    /// As in `{ contents: write }`. Default: all that the installation has.
    #[serde(default, deserialize_with = "present")]
    pub permissions: Option<Spanned<Map<Spanned<String>>>>,
    /// For GitHub Enterprise Server, `https://HOST/api/v3`.
    pub api_url: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust for the API.
    pub ca_file: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Registry", deny_unknown_fields)]
pub struct RegistrySyntax {
    /// The token service's URL, from the registry's `WWW-Authenticate` header.
    pub realm: Spanned<String>,
    /// The `service` in the same header.
    pub service: Option<Spanned<String>>,
    /// Without it and `password`, the token is an anonymous one.
    pub username: Option<Spanned<String>>,
    /// The name of a secret that holds the password.
    pub password: Option<Spanned<String>>,
    /// As in `repository:acme/app:pull`.
    #[serde(default)]
    pub scope: List<String>,
    /// A PEM file of CA certificates to trust for the token service.
    pub ca_file: Option<Spanned<String>>,
}

/// Keys, `web_identity`, a `profile`, or with none of these the AWS SDKs' default chain. With
/// `assume_role`, any of them is traded for a role's keys.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Aws", deny_unknown_fields)]
pub struct AwsSyntax {
    /// The name of a secret that holds the access key id.
    pub access_key_id: Option<Spanned<String>>,
    /// The name of a secret that holds the secret access key.
    pub secret_access_key: Option<Spanned<String>>,
    /// The name of a secret that holds a session token for those keys.
    pub session_token: Option<Spanned<String>>,
    /// Trade an OpenID Connect token for a role's keys.
    pub web_identity: Option<Spanned<AwsRoleSyntax>>,
    /// A profile in the AWS config and credentials files.
    #[serde(default, deserialize_with = "present")]
    pub profile: Option<Spanned<String>>,
    /// Trade the keys for a role's.
    pub assume_role: Option<Spanned<AwsRoleSyntax>>,
    /// The region of STS. Default: us-east-1.
    pub region: Option<Spanned<String>>,
    /// The URL of STS. Default: AWS's in that region.
    pub endpoint: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust for the endpoint.
    pub ca_file: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "AwsRoleBlock", deny_unknown_fields)]
pub struct AwsRoleSyntax {
    /// The role's ARN.
    pub role_arn: Spanned<String>,
    /// Shows in CloudTrail. Default: keystile.
    pub session_name: Option<Spanned<String>>,
    /// From 15m to 12h. Default: 1h.
    pub duration: Option<Spanned<String>>,
    /// For `assume_role` only.
    pub external_id: Option<Spanned<String>>,
    /// A policy document that narrows the role, in YAML or as JSON text.
    pub policy: Option<Spanned<Value>>,
    /// Managed policies that narrow the role.
    #[serde(default)]
    pub policy_arns: List<String>,
    /// For `web_identity`: a file that holds the token. It is read afresh each time.
    pub token_file: Option<Spanned<String>>,
    /// For `web_identity`: the name of a secret that holds the token.
    pub token: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "SecretsManager", deny_unknown_fields)]
pub struct SecretsManagerSyntax {
    /// The secret's name or ARN.
    pub id: Spanned<String>,
    /// For a value in JSON, the field to take.
    pub field: Option<Spanned<String>>,
    /// Several fields of one value, in place of `field`. Each is then named as `NAME.FIELD`.
    #[serde(default)]
    pub fields: List<String>,
    /// The name of an `aws` secret with which to read it.
    pub credentials: Spanned<String>,
    /// The secret's region.
    pub region: Spanned<String>,
    /// The URL of Secrets Manager. Default: AWS's in that region.
    pub endpoint: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust for the endpoint.
    pub ca_file: Option<Spanned<String>>,
}

impl SecretSyntax {
    /// Its `fields`, wherever its source has them.
    pub fn field_list(&self) -> &List<String> {
        match (&self.vault, &self.aws_secrets_manager) {
            (Some(vault), _) => &vault.fields,
            (_, Some(manager)) => &manager.fields,
            _ => &self.fields,
        }
    }

    pub fn is_supplied(&self) -> bool {
        self.supplied.as_deref() == Some(&true)
    }

    pub fn is_per_sandbox(&self) -> bool {
        self.per.as_deref() == Some(&PerSyntax::Sandbox)
    }
}
