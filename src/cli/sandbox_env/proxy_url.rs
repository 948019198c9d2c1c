//! The gateway's address as a sandbox sees it.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use anyhow::{Context, ensure};
use percent_encoding::percent_decode_str;

use crate::app;
use crate::common::Scheme;

const FORMAT_HINT: &str = "expected http://HOST:PORT, such as http://gateway:3128";

#[derive(Clone)]
pub struct ProxyUrl {
    scheme: Scheme,
    /// `user:password`, percent-encoded.
    login: Option<String>,
    /// IPv6 is in brackets.
    pub host: String,
    pub port: u16,
}

impl ProxyUrl {
    /// A wildcard address becomes loopback.
    pub fn from_listener(address: SocketAddr) -> anyhow::Result<Self> {
        ensure!(
            address.port() != 0,
            "with port 0 the address is not known until `serve` starts; pass --advertise"
        );
        app::local_url(address, false).parse()
    }

    /// Replaces the URL's login.
    pub fn with_login(&self, login: Option<String>) -> Self {
        Self {
            login,
            ..self.clone()
        }
    }

    /// The user name and password, decoded.
    pub fn login(&self) -> Option<[String; 2]> {
        let login = self.login.as_deref()?;
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        Some([user, password].map(|part| percent_decode_str(part).decode_utf8_lossy().into()))
    }
}

impl FromStr for ProxyUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let scheme = Scheme::parse(scheme).ok().context(FORMAT_HINT)?;
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let authority: http::uri::Authority = rest.parse().ok().context(FORMAT_HINT)?;
        let (login, address) = match rest.rsplit_once('@') {
            Some((login, address)) => (Some(login.to_owned()), address),
            None => (None, rest),
        };
        let host = authority.host();
        let port = if address == host {
            Some(scheme.default_port())
        } else {
            authority.port_u16()
        };
        ensure!(!host.is_empty(), FORMAT_HINT);
        Ok(Self {
            scheme,
            login,
            host: host.to_owned(),
            port: port.filter(|&port| port != 0).context(FORMAT_HINT)?,
        })
    }
}

/// Always includes the port: curl defaults to 1080, and most other clients to 80.
impl fmt::Display for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            login, host, port, ..
        } = self;
        let scheme = self.scheme.as_str();
        match login {
            Some(login) => write!(f, "{scheme}://{login}@{host}:{port}"),
            None => write!(f, "{scheme}://{host}:{port}"),
        }
    }
}
