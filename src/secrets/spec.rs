//! Where each secret comes from, as the policy says. References only, never values.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Template;
use super::template::Place;
use crate::common::sandbox::Params;

/// The name of another entry under `secrets`.
pub type Name = Arc<str>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Specs {
    /// Every dependency of these secrets is here too, and there is no dependency cycle.
    pub secrets: BTreeMap<Name, Spec>,
    pub vault: VaultSettings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub source: Source,
    /// The longest that a value is used before its source is asked again.
    pub ttl: Option<Duration>,
    pub per_sandbox: bool,
    pub params: BTreeSet<String>,
    /// The secrets that this one depends on.
    pub needs: BTreeSet<Name>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Env(String),
    File(PathBuf),
    Vault(VaultPath),
    Command(Command),
    OAuth2(Box<OAuth2>),
    GithubApp(GithubApp),
    Registry(Registry),
    Aws(Box<Aws>),
    SecretsManager(SecretsManager),
}

/// A server that the gateway itself calls.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub url: String,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VaultPath {
    pub path: Template,
    pub field: String,
    /// Makes the call a write.
    pub data: Option<Vec<(String, Datum)>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    Text(Template),
    List(Vec<Datum>),
    Map(Vec<(String, Datum)>),
    Plain(serde_json::Value),
}

/// The policy's `vault` block. Omitted settings come from `VAULT_*` and `BAO_*` variables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VaultSettings {
    pub address: Option<String>,
    pub namespace: Option<String>,
    pub ca_file: Option<PathBuf>,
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
        secret_id: Option<Name>,
    },
    /// Also used for Kubernetes, which takes the same call.
    Jwt { role: String, token: Token },
}

/// A token that proves who the gateway is.
#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    File(PathBuf),
    Secret(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub program: PathBuf,
    pub arguments: Vec<Template>,
    pub folder: PathBuf,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OAuth2 {
    /// Optional only when a service-account file names the endpoint.
    pub token_url: Option<String>,
    pub revocation_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub client_id: Option<String>,
    pub client_secret: Option<Name>,
    /// The client's secret goes in the form, not in a header.
    pub secret_in_form: bool,
    pub scopes: Vec<Template>,
    pub audience: Option<String>,
    pub resource: Option<String>,
    pub flow: Flow,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Flow {
    ClientCredentials,
    RefreshToken(Name),
    JwtBearer(JwtBearer),
    TokenExchange(TokenExchange),
}

#[derive(Clone, Debug, PartialEq)]
pub struct JwtBearer {
    pub private_key: Name,
    pub key_id: Option<String>,
    pub issuer: Option<String>,
    pub subject: Option<String>,
    pub audience: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenExchange {
    pub subject_token: Name,
    pub subject_token_type: String,
    /// The token and its type.
    pub actor: Option<(Name, String)>,
    pub requested_token_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GithubApp {
    pub api: Endpoint,
    pub app_id: String,
    pub installation_id: u64,
    pub private_key: Name,
    pub repositories: Vec<Template>,
    pub permissions: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Registry {
    pub realm: Endpoint,
    pub service: Option<String>,
    /// User name and password.
    pub login: Option<(String, Name)>,
    pub scopes: Vec<Template>,
}

/// Has either `keys` or `web_identity`.
#[derive(Clone, Debug, PartialEq)]
pub struct Aws {
    pub keys: Option<AwsKeys>,
    pub web_identity: Option<(Token, AwsRole)>,
    pub assume_role: Option<AwsRole>,
    pub sts: Endpoint,
    pub region: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AwsKeys {
    pub access_key_id: Name,
    pub secret_access_key: Name,
    pub session_token: Option<Name>,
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
pub struct SecretsManager {
    pub secret_id: Template,
    pub field: Option<String>,
    pub credentials: Name,
    pub endpoint: Endpoint,
    pub region: String,
}

impl Specs {
    /// The files that hold a secret, which a sandbox must not read.
    pub fn files(&self) -> Vec<&Path> {
        let own = self.secrets.values().filter_map(|spec| match &spec.source {
            Source::File(path) => Some(path),
            Source::Aws(aws) => aws.web_identity.as_ref()?.0.file(),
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
            if let Source::Command(command) = &spec.source {
                let literal = |text: &Template| text.fill(&Params::new(), Place::Argument).ok();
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
            Source::Command(command) => Some(command.folder.clone()),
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
            Source::Env(name) => Some(name.as_str()),
            _ => None,
        });
        own.chain(["VAULT_TOKEN", "BAO_TOKEN"]).collect()
    }
}

impl Spec {
    pub fn env(name: &str) -> Self {
        Self {
            source: Source::Env(name.into()),
            ttl: None,
            per_sandbox: false,
            params: BTreeSet::new(),
            needs: BTreeSet::new(),
        }
    }

    /// The names in `${name}`, which the sandbox's role must supply.
    pub fn params(&self) -> &BTreeSet<String> {
        &self.params
    }

    /// Whether this is a set of signing keys, and not a value that is sent.
    pub fn is_aws(&self) -> bool {
        matches!(self.source, Source::Aws(_))
    }
}

impl Token {
    fn file(&self) -> Option<&PathBuf> {
        match self {
            Self::File(path) => Some(path),
            Self::Secret(_) => None,
        }
    }
}

impl Source {
    /// This source's key in the policy file.
    pub fn key(&self) -> &'static str {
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
        }
    }
}

impl VaultSettings {
    /// The secret that the login needs.
    pub fn needs(&self) -> Option<&Name> {
        match &self.login.as_ref()?.method {
            VaultMethod::AppRole { secret_id, .. } => secret_id.as_ref(),
            VaultMethod::Jwt { token, .. } => match token {
                Token::Secret(name) => Some(name),
                Token::File(_) => None,
            },
        }
    }
}

pub fn default_url(service: &str, region: &str) -> String {
    let china = if region.starts_with("cn-") { ".cn" } else { "" };
    format!("https://{service}.{region}.amazonaws.com{china}")
}
