//! Where each secret comes from, as the policy says. References only, never values.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Template;
use super::binding::StoreBinding;
use super::login_spec::LoginSpec;
use super::template::ParamSyntax;
use crate::common::Params;
use crate::policy::HostPattern;

/// The name of an entry under `secrets`. Where a value is meant, it may also be `NAME.FIELD`.
pub type SecretName = Arc<str>;

/// Whoever knows a container's credential URL may be able to get its keys.
const AWS_CHAIN_VARIABLES: [&str; 6] = [
    "AWS_SECRET_ACCESS_KEY",
    "SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SecretSpecs {
    /// Every dependency of these secrets is here too, and there is no dependency cycle.
    pub secrets: BTreeMap<SecretName, SecretSpec>,
    pub vault: VaultSettings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SecretSpec {
    pub source: SourceSpec,
    /// The longest that a value is used before its source is asked again.
    pub ttl: Option<Duration>,
    /// The fields that each fetch gives. Empty for a secret with one value.
    pub fields: Vec<String>,
    /// The only hosts to which it, or anything derived from it, may go.
    pub hosts: Option<Vec<HostPattern>>,
    /// Also true if a secret in `needs` is per sandbox.
    pub per_sandbox: bool,
    /// Includes those of `needs`.
    pub params: BTreeSet<String>,
    /// The entries that this one depends on.
    pub needs: BTreeSet<SecretName>,
    /// Present for the sources that keep their value in the store.
    pub binding: Option<StoreBinding>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SourceSpec {
    Env(String),
    File(PathBuf),
    Vault(VaultPath),
    Command(CommandSpec),
    OAuth2(Box<OAuth2Spec>),
    GithubApp(GithubAppSpec),
    Registry(RegistrySpec),
    Aws(Box<AwsSpec>),
    SecretsManager(SecretsManagerSpec),
    Stored,
    Login(Box<LoginSpec>),
    Supplied,
}

/// A server that the gateway itself calls.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceEndpoint {
    pub url: String,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VaultPath {
    pub path: Template,
    /// `None` if the secret has `fields`.
    pub field: Option<String>,
    /// Makes the call a write.
    pub data: Option<Vec<(String, VaultDataValue)>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VaultDataValue {
    Text(Template),
    List(Vec<VaultDataValue>),
    Map(Vec<(String, VaultDataValue)>),
    Plain(serde_json::Value),
}

/// The policy's `vault` block. Omitted settings come from `VAULT_*` and `BAO_*` variables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VaultSettings {
    pub address: Option<String>,
    pub namespace: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// Set together with `client_key`.
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub server_name: Option<String>,
    pub token_file: Option<PathBuf>,
    pub login: Option<VaultLogin>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VaultLogin {
    pub mount: String,
    pub method: VaultMethod,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VaultMethod {
    AppRole {
        role_id: String,
        secret_id: Option<SecretName>,
    },
    /// Also used for Kubernetes, which takes the same call.
    Jwt { role: String, token: IdentityToken },
    /// The connection's client certificate is the proof.
    Cert { role: Option<String> },
}

/// A token that proves who the gateway is.
#[derive(Clone, Debug, PartialEq)]
pub enum IdentityToken {
    File(PathBuf),
    Secret(SecretName),
}

#[derive(Clone, Debug, PartialEq)]
pub struct CommandSpec {
    pub program: PathBuf,
    pub arguments: Vec<Template>,
    pub folder: PathBuf,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OAuth2Spec {
    /// Optional only when a service-account file names the endpoint.
    pub token_url: Option<String>,
    pub revocation_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub client_id: Option<String>,
    pub client_secret: Option<SecretName>,
    pub client_assertion: Option<ClientAssertion>,
    /// The client's secret goes in the form, not in a header.
    pub secret_in_form: bool,
    pub scopes: Vec<Template>,
    pub audience: Option<String>,
    pub resource: Option<String>,
    pub flow: OAuth2Flow,
}

/// A JWT that stands in for a client's secret.
#[derive(Clone, Debug, PartialEq)]
pub enum ClientAssertion {
    Token(IdentityToken),
    Signed(SignedAssertion),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SignedAssertion {
    pub private_key: SecretName,
    pub certificate: Option<SecretName>,
    pub key_id: Option<String>,
    pub audience: Option<String>,
    pub algorithm: Option<jsonwebtoken::Algorithm>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum OAuth2Flow {
    ClientCredentials,
    RefreshToken(SecretName),
    JwtBearer(JwtBearerSpec),
    TokenExchange(TokenExchangeSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub struct JwtBearerSpec {
    pub private_key: SecretName,
    pub key_id: Option<String>,
    pub issuer: Option<String>,
    pub subject: Option<String>,
    pub audience: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenExchangeSpec {
    pub subject_token: SecretName,
    pub subject_token_type: String,
    /// The token and its type.
    pub actor: Option<(SecretName, String)>,
    pub requested_token_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GithubAppSpec {
    pub api: SourceEndpoint,
    pub app_id: String,
    pub installation_id: u64,
    pub private_key: SecretName,
    pub repositories: Vec<Template>,
    pub permissions: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RegistrySpec {
    pub realm: SourceEndpoint,
    pub service: Option<String>,
    /// User name and password.
    pub login: Option<(String, SecretName)>,
    pub scopes: Vec<Template>,
}

/// Has at most one of `keys`, `web_identity` and `profile`. With none, it is the default chain.
#[derive(Clone, Debug, PartialEq)]
pub struct AwsSpec {
    pub keys: Option<AwsKeyNames>,
    pub web_identity: Option<(IdentityToken, AwsRole)>,
    pub profile: Option<String>,
    pub assume_role: Option<AwsRole>,
    pub sts: SourceEndpoint,
    pub region: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AwsKeyNames {
    pub access_key_id: SecretName,
    pub secret_access_key: SecretName,
    pub session_token: Option<SecretName>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AwsRole {
    pub arn: String,
    pub session_name: Option<Template>,
    pub duration: Option<Duration>,
    pub external_id: Option<String>,
    /// An IAM policy document in JSON.
    pub policy: Option<Template>,
    pub policy_arns: Vec<Template>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SecretsManagerSpec {
    pub secret_id: Template,
    pub field: Option<String>,
    pub credentials: SecretName,
    pub endpoint: SourceEndpoint,
    pub region: String,
}

impl SecretSpecs {
    /// The secrets that are kept in the store.
    pub fn bindings(&self) -> impl Iterator<Item = &StoreBinding> {
        self.secrets.values().flat_map(|spec| &spec.binding)
    }

    /// The files that hold a secret, which a sandbox must not read.
    pub fn files(&self) -> Vec<&Path> {
        let own = self.secrets.values().filter_map(|spec| match &spec.source {
            SourceSpec::File(path) => Some(path),
            SourceSpec::Aws(aws) => aws.web_identity.as_ref()?.0.file(),
            SourceSpec::OAuth2(oauth2) => match oauth2.client_assertion.as_ref()? {
                ClientAssertion::Token(token) => token.file(),
                ClientAssertion::Signed(_) => None,
            },
            _ => None,
        });
        let login = match self.vault.login.as_ref().map(|login| &login.method) {
            Some(VaultMethod::Jwt { token, .. }) => token.file(),
            _ => None,
        };
        let all = own.chain(&self.vault.token_file).chain(login);
        all.map(PathBuf::as_path).collect()
    }

    /// The files that a `command` names. The gateway runs them, so a sandbox must not change them.
    pub fn programs(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for spec in self.secrets.values() {
            if let SourceSpec::Command(command) = &spec.source {
                let literal =
                    |text: &Template| text.fill(&Params::new(), ParamSyntax::Argument).ok();
                let arguments = command.arguments.iter().filter_map(literal);
                files.extend(arguments.map(|text| command.folder.join(text)));
                files.push(command.program.clone());
            }
        }
        files.retain(|path| path.is_absolute() && path.is_file());
        files
    }

    /// The folders whose contents decide what a `command` secret runs: its working folder, the
    /// folders of its program and scripts, and every folder on PATH.
    pub fn command_folders(&self) -> Vec<PathBuf> {
        let own = self.secrets.values().filter_map(|spec| match &spec.source {
            SourceSpec::Command(command) => Some(command.folder.clone()),
            _ => None,
        });
        let mut folders: Vec<_> = own.collect();
        if !folders.is_empty() {
            let path = std::env::var_os("PATH").unwrap_or_default();
            folders.extend((self.programs().iter()).filter_map(|file| Some(file.parent()?.into())));
            folders.extend(std::env::split_paths(&path));
        }
        folders
    }

    /// The variables that hold a secret, which a sandbox must not inherit.
    pub fn variables(&self) -> Vec<&str> {
        let own = self.secrets.values().filter_map(|spec| match &spec.source {
            SourceSpec::Env(name) => Some(name.as_str()),
            _ => None,
        });
        let mut sources = self.secrets.values().map(|spec| &spec.source);
        let uses_chain = sources.any(|it| matches!(it, SourceSpec::Aws(aws) if aws.uses_chain()));
        let aws = AWS_CHAIN_VARIABLES.into_iter().filter(|_| uses_chain);
        own.chain(["VAULT_TOKEN", "BAO_TOKEN"]).chain(aws).collect()
    }
}

impl SecretSpec {
    pub fn env(name: &str) -> Self {
        Self {
            source: SourceSpec::Env(name.into()),
            ttl: None,
            fields: Vec::new(),
            hosts: None,
            per_sandbox: false,
            params: BTreeSet::new(),
            needs: BTreeSet::new(),
            binding: None,
        }
    }

    /// The names in `${name}`, which the sandbox's role must supply.
    pub fn params(&self) -> &BTreeSet<String> {
        &self.params
    }

    /// Whether this is a set of signing keys, and not a value that is sent.
    pub fn is_aws(&self) -> bool {
        matches!(self.source, SourceSpec::Aws(_))
    }
}

impl OAuth2Spec {
    /// The secrets with which the client authenticates.
    pub fn client_secrets(&self) -> Vec<&SecretName> {
        match &self.client_assertion {
            Some(ClientAssertion::Token(IdentityToken::Secret(name))) => vec![name],
            Some(ClientAssertion::Signed(signed)) => {
                Vec::from_iter(signed.certificate.iter().chain([&signed.private_key]))
            }
            _ => Vec::from_iter(&self.client_secret),
        }
    }
}

impl AwsSpec {
    /// Whether the first keys are found as AWS's SDKs find them.
    pub fn uses_chain(&self) -> bool {
        self.keys.is_none() && self.web_identity.is_none()
    }
}

impl AwsKeyNames {
    pub fn all(&self) -> Vec<&str> {
        let keys = [&self.access_key_id, &self.secret_access_key].into_iter();
        Vec::from_iter(keys.chain(&self.session_token).map(|name| &**name))
    }
}

impl IdentityToken {
    fn file(&self) -> Option<&PathBuf> {
        match self {
            Self::File(path) => Some(path),
            Self::Secret(_) => None,
        }
    }
}

impl SourceSpec {
    /// This source's key in the policy file.
    pub fn policy_key(&self) -> &'static str {
        match self {
            Self::Env(_) => "env",
            Self::File(_) => "file",
            Self::Vault(_) => "vault",
            Self::Command(_) => "command",
            Self::OAuth2(_) => "oauth2",
            Self::GithubApp(_) => "github_app",
            Self::Registry(_) => "registry",
            Self::Aws(_) => "aws",
            Self::SecretsManager(_) => "aws_secrets_manager",
            Self::Stored => "stored",
            Self::Login(_) => "login",
            Self::Supplied => "supplied",
        }
    }
}

impl VaultSettings {
    /// The secret that the login needs.
    pub fn needs(&self) -> Option<&SecretName> {
        match &self.login.as_ref()?.method {
            VaultMethod::AppRole { secret_id, .. } => secret_id.as_ref(),
            VaultMethod::Jwt { token, .. } => match token {
                IdentityToken::Secret(name) => Some(name),
                IdentityToken::File(_) => None,
            },
            VaultMethod::Cert { .. } => None,
        }
    }
}

pub fn default_aws_url(service: &str, region: &str) -> String {
    let china = if region.starts_with("cn-") { ".cn" } else { "" };
    format!("https://{service}.{region}.amazonaws.com{china}")
}
