//! The flags that find a running gateway, and an operator's token for it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use http::{HeaderValue, Uri};

use super::StateFlags;
use crate::app::admin::{AdminEndpointFile, TOKEN_FILE};
use crate::app::local_url;
use crate::cli::admin_client::AdminClient;
use crate::common::text_file;
use crate::net::tls::{self, TrustRoots};
use crate::net::upstream::{ApiClient, Dialer};

const TOKEN_VARIABLE: &str = "KEYSTILE_ADMIN_TOKEN";
const MAX_TOKEN_FILE: u64 = 64 * 1024;
const DEFAULT_ADDRESS: &str = "127.0.0.1:9901";
const FORMAT_HINT: &str = "--admin takes HOST:PORT or a URL such as https://gateway:9901";

#[derive(Clone, clap::Args)]
pub struct AdminFlags {
    /// The gateway's admin listener: HOST:PORT, or an https URL [default: 127.0.0.1:9901]
    #[arg(long, env = "KEYSTILE_ADMIN", value_name = "ADDR", global = true)]
    admin: Option<String>,
    /// CA of the admin listener's certificate, beside the system's
    #[arg(long, env = "KEYSTILE_ADMIN_CA_FILE", value_name = "FILE")]
    #[arg(global = true)]
    admin_ca_file: Option<PathBuf>,
    /// File with an operator's token [default: the variable KEYSTILE_ADMIN_TOKEN, else admin-token
    /// in the state folder]
    #[arg(long, env = "KEYSTILE_ADMIN_TOKEN_FILE", value_name = "FILE")]
    #[arg(global = true)]
    admin_token_file: Option<PathBuf>,
    #[command(flatten)]
    pub state: StateFlags,
}

impl AdminFlags {
    /// A client with an operator's token.
    pub fn client(&self) -> anyhow::Result<AdminClient> {
        let variable = std::env::var(TOKEN_VARIABLE).ok();
        let variable = variable.filter(|token| !token.is_empty());
        match (&self.admin_token_file, variable) {
            (Some(path), _) => self.client_with_token_in(path),
            (None, Some(token)) => self.client_with(&token),
            (None, None) => {
                let token = read_token(&self.state.dir()?.join(TOKEN_FILE));
                self.client_with(&token.context(
                    "found no admin token; pass the gateway's --state-dir, or --admin-token-file",
                )?)
            }
        }
    }

    /// As `client`, but without `--admin` it uses any running gateway of the state folder.
    pub fn client_for_any_gateway(&self) -> anyhow::Result<AdminClient> {
        let find = || AdminEndpointFile::find(&self.state.dir().ok()?);
        let mut flags = self.clone();
        flags.admin = flags.admin.or_else(find);
        flags.client()
    }

    /// As `client_for_any_gateway`, with a client for each. Never empty.
    pub fn clients_for_all_gateways(&self) -> anyhow::Result<Vec<AdminClient>> {
        let dir = self.state.dir().ok().filter(|_| self.admin.is_none());
        let client_at = |url| {
            Self {
                admin: Some(url),
                ..self.clone()
            }
            .client()
        };
        let found = dir.iter().flat_map(|dir| AdminEndpointFile::find_all(dir));
        match found.map(client_at).collect::<anyhow::Result<Vec<_>>>()? {
            none if none.is_empty() => Ok(vec![self.client()?]),
            clients => Ok(clients),
        }
    }

    /// Whether `--admin` was given or a gateway is running in the state folder.
    pub fn finds_gateway(&self) -> bool {
        self.admin.is_some()
            || (self.state.dir()).is_ok_and(|dir| AdminEndpointFile::find(&dir).is_some())
    }

    pub fn client_without_token(&self) -> anyhow::Result<AdminClient> {
        self.client_with("none")
    }

    pub fn client_with_token_in(&self, path: &Path) -> anyhow::Result<AdminClient> {
        self.client_with(&read_token(path)?)
    }

    #[expect(clippy::disallowed_methods, reason = "a client of the admin API")]
    fn client_with(&self, token: &str) -> anyhow::Result<AdminClient> {
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .context("a token is one line of text")?;
        authorization.set_sensitive(true);
        let base_url = self.base_url()?;
        ensure!(
            self.admin_ca_file.is_none() || base_url.starts_with("https://"),
            "with --admin-ca-file, --admin must be an https URL"
        );
        let url: Uri = base_url.parse().ok().context(FORMAT_HINT)?;
        let roots = self.admin_ca_file.as_deref().map(tls::read_certificates);
        let dialer = Arc::new(Dialer::new(TrustRoots::system(), None, None, Vec::new()));
        let api = ApiClient::new(dialer, &url, roots.transpose()?.unwrap_or_default());
        Ok(AdminClient {
            api: api.ok().context(FORMAT_HINT)?,
            base_url,
            authorization,
        })
    }

    fn base_url(&self) -> anyhow::Result<String> {
        let given = self.admin.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let given = given.trim_end_matches('/');
        let Ok(address) = given.parse::<SocketAddr>() else {
            let scheme = if given.contains("://") { "" } else { "http://" };
            return Ok(format!("{scheme}{given}"));
        };
        ensure!(
            address.port() != 0,
            "--admin needs the port that `serve` printed"
        );
        // `serve` shares this variable, so it may hold a wildcard address: use loopback then.
        Ok(local_url(address, false))
    }
}

fn read_token(path: &Path) -> anyhow::Result<String> {
    text_file::read(path, MAX_TOKEN_FILE).with_context(|| format!("cannot read {}", path.display()))
}
