//! PostgreSQL's wire protocol, version 3.0, without I/O. It has no rules: the database's grants
//! decide what a statement may do. `docs/postgres.md` describes the behaviour.

mod backend;
mod frontend;
pub mod message;
pub mod sql;
mod startup;
#[cfg(test)]
mod tests;

pub use backend::BackendMasker;
pub use frontend::{FrontendReader, Statement, StatementKind};
pub use message::CancelKey;
pub use startup::{MAX_NAME, Startup, StartupPacket};

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::common::{Host, Refusal, parse_authority};

pub const DEFAULT_PORT: u16 = 5432;
/// The scheme of a database's URL, and of its audit records.
pub const SCHEME: &str = "postgres";
pub const ALPN: &[u8] = b"postgresql";
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?');

/// One database on one server: what the policy judges of a session.
#[derive(Clone, Debug, PartialEq)]
pub struct DatabaseTarget {
    pub host: Host,
    pub port: u16,
    /// The name behind a slash.
    path: String,
}

impl DatabaseTarget {
    pub fn new(host: Host, port: u16, database: &str) -> Self {
        let path = format!("/{database}");
        Self { host, port, path }
    }

    /// `None` if the URL has another scheme. Its user and its query play no part in a verdict.
    pub fn from_url(url: &str) -> Option<Result<Self, Refusal>> {
        let (scheme, rest) = url.split_once("://")?;
        let parse = || {
            let malformed =
                || Refusal::bad_request("a database's URL is `postgres://HOST:PORT/DATABASE`");
            let rest = rest.split('?').next().unwrap_or_default();
            let (authority, name) = rest.split_once('/').ok_or_else(malformed)?;
            let (host, port) = parse_authority(authority.rsplit('@').next().unwrap_or_default())?;
            let name = percent_decode_str(name).decode_utf8();
            let name = name.ok().filter(|name| !name.is_empty());
            let name = name.ok_or_else(malformed)?;
            Ok(Self::new(host, port.unwrap_or(DEFAULT_PORT), &name))
        };
        matches!(scheme, SCHEME | "postgresql").then(parse)
    }

    pub fn database(&self) -> &str {
        self.path.get(1..).unwrap_or_default()
    }

    pub fn path(&self) -> &str {
        &self.path
    }
}

impl fmt::Display for DatabaseTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = utf8_percent_encode(self.database(), ESCAPED);
        match (self.host.as_str(), self.port) {
            (host, port) if host.contains(':') => write!(f, "{SCHEME}://[{host}]:{port}/{name}"),
            (host, port) => write!(f, "{SCHEME}://{host}:{port}/{name}"),
        }
    }
}
