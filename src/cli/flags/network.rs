//! Flags that say how this process reaches other hosts.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};

use super::parse_name_server;
use crate::common::{Secret, text_file};
use crate::net::tls::TrustRoots;
use crate::net::upstream::{Dialer, ParentProxy, ParentProxyUrl};

const MAX_PASSWORD_FILE: u64 = 64 * 1024;

#[derive(clap::Args)]
pub struct NetworkFlags {
    /// Name server for origins' names [default: the system's]
    #[arg(long, env = "KEYSTILE_DNS", value_name = "ADDR", value_parser = parse_name_server)]
    pub dns: Option<SocketAddr>,
    /// Send all traffic through this proxy, such as http://user@proxy:8080
    #[arg(long, env = "KEYSTILE_PARENT_PROXY", value_name = "URL")]
    #[arg(hide_env_values = true)]
    parent_proxy: Option<String>,
    /// File that holds the parent proxy's password
    #[arg(long, env = "KEYSTILE_PARENT_PROXY_PASSWORD_FILE", value_name = "FILE")]
    #[arg(requires = "parent_proxy")]
    pub parent_proxy_password_file: Option<PathBuf>,
    /// Domains and networks to reach without the parent proxy, separated by commas
    #[arg(long, env = "KEYSTILE_PARENT_PROXY_EXCEPT", value_name = "LIST")]
    #[arg(value_delimiter = ',', requires = "parent_proxy")]
    parent_proxy_except: Vec<String>,
}

impl NetworkFlags {
    /// The dialler of a command that runs no gateway.
    pub fn dialer(&self) -> anyhow::Result<Arc<Dialer>> {
        let (trust, parent) = (TrustRoots::system(), self.parent()?);
        Ok(Arc::new(Dialer::new(trust, self.dns, parent, Vec::new())))
    }

    pub fn parent(&self) -> anyhow::Result<Option<ParentProxy>> {
        let url = self.parent_proxy.as_deref();
        let parent = url.map(|url| self.read_parent(url));
        parent.transpose().context("--parent-proxy")
    }

    /// Parsed here, since clap would repeat a bad URL, password and all, in its error.
    fn read_parent(&self, url: &str) -> anyhow::Result<ParentProxy> {
        let url: ParentProxyUrl = url.parse().map_err(|why: &str| anyhow!(why))?;
        let read = |path: &PathBuf| {
            text_file::read(path, MAX_PASSWORD_FILE).with_context(|| path.display().to_string())
        };
        let password = self.parent_proxy_password_file.as_ref().map(read);
        let password = password.transpose()?.map(|text| Secret::new(text.trim()));
        ParentProxy::new(url, password, &self.parent_proxy_except).map_err(|why| anyhow!(why))
    }
}
