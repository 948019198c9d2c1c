//! The value of `--store`. It may hold a password, so no message repeats any of it but the host.

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use percent_encoding::percent_decode_str;

use crate::common::Secret;

#[derive(Clone, Debug, Default)]
pub enum StoreLocation {
    #[default]
    Embedded,
    Redis(Secret),
}

/// A URL is validated when the store is opened, because clap's errors quote the rejected value.
impl FromStr for StoreLocation {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.trim() {
            "embedded" => Self::Embedded,
            url => Self::Redis(Secret::new(url)),
        })
    }
}

impl StoreLocation {
    /// The files that hold the password and the client's key.
    pub fn private_files(&self) -> [Option<PathBuf>; 2] {
        let server = match self {
            Self::Embedded => RedisServer::default(),
            Self::Redis(url) => RedisServer::of(url).unwrap_or_default(),
        };
        [server.password_file, server.client_key]
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct RedisServer {
    pub tls: bool,
    pub host: String,
    pub port: u16,
    pub database: u16,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// Set together with `client_key`.
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub prefix: String,
}

const SYNTAX_HINT: &str = "expected `embedded`, or redis://[USER@]HOST[:PORT][/DATABASE], or rediss:// \
                    for TLS; percent-encode special characters";
const OPTIONS_HINT: &str = "the options are password_file=FILE, ca_file=FILE, client_cert=FILE, \
                            client_key=FILE and prefix=TEXT";

impl RedisServer {
    #[expect(clippy::disallowed_methods, reason = "its password stays a secret")]
    pub fn of(url: &Secret) -> Result<Self, &'static str> {
        Self::parse(url.expose())
    }

    fn parse(url: &str) -> Result<Self, &'static str> {
        let uri: Uri = url.parse().map_err(|_| SYNTAX_HINT)?;
        let tls = match uri.scheme_str() {
            Some("redis") if !url.contains('#') => false,
            Some("rediss") if !url.contains('#') => true,
            _ => return Err(SYNTAX_HINT),
        };
        let authority = uri.authority().ok_or(SYNTAX_HINT)?.as_str();
        let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let host = uri.host().filter(|host| !host.is_empty());
        let host = host.ok_or(SYNTAX_HINT)?;
        let mut server = Self {
            tls,
            host: host.trim_matches(['[', ']']).to_owned(),
            port: match address == host {
                true => 6379,
                false => uri.port_u16().ok_or(SYNTAX_HINT)?,
            },
            database: match uri.path().trim_start_matches('/') {
                "" => 0,
                number => number.parse().map_err(|_| SYNTAX_HINT)?,
            },
            user: decode(user)?,
            password: decode(password)?.map(Secret::new),
            prefix: "keystile".to_owned(),
            ..Self::default()
        };
        for option in uri.query().into_iter().flat_map(|query| query.split('&')) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            match (name, decode(value)?) {
                ("prefix", Some(prefix)) => server.prefix = prefix,
                ("password_file", Some(path)) => server.password_file = Some(path.into()),
                ("ca_file", Some(path)) if tls => server.ca_file = Some(path.into()),
                ("client_cert", Some(path)) if tls => server.client_cert = Some(path.into()),
                ("client_key", Some(path)) if tls => server.client_key = Some(path.into()),
                ("ca_file" | "client_cert" | "client_key", Some(_)) => {
                    return Err("`ca_file`, `client_cert` and `client_key` need rediss://");
                }
                _ => return Err(OPTIONS_HINT),
            }
        }
        if server.client_cert.is_some() != server.client_key.is_some() {
            return Err("give both `client_cert` and `client_key`");
        }
        Ok(server)
    }
}

fn decode(text: &str) -> Result<Option<String>, &'static str> {
    let text = percent_decode_str(text).decode_utf8();
    let text = text.map_err(|_| SYNTAX_HINT)?;
    Ok(Some(text.into_owned()).filter(|text| !text.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_part() {
        let url = "rediss://me:p%40ss@[::1]:7000/3?ca_file=/a%20b.pem&prefix=x&password_file=p\
                   &client_cert=c&client_key=k";
        let expected = RedisServer {
            tls: true,
            host: "::1".into(),
            port: 7000,
            database: 3,
            user: Some("me".into()),
            password: Some(Secret::new("p@ss")),
            password_file: Some("p".into()),
            ca_file: Some("/a b.pem".into()),
            client_cert: Some("c".into()),
            client_key: Some("k".into()),
            prefix: "x".into(),
        };
        assert_eq!(RedisServer::parse(url), Ok(expected));
        assert_eq!(RedisServer::parse("redis://valkey").unwrap().port, 6379);
    }

    #[test]
    fn refuses_what_it_would_have_to_guess() {
        for url in [
            "",
            "valkey:6379",
            "http://valkey",
            "redis://valkey:99999",
            "redis://valkey/one",
            "redis://:pa/ss@valkey",
            "rediss://valkey/#insecure",
            "redis://valkey?ca_file=ca.pem",
            "redis://valkey?client_cert=c&client_key=k",
            "rediss://valkey?client_cert=c",
            "rediss://valkey?client_key=k",
            "redis://valkey?password=x",
        ] {
            assert!(RedisServer::parse(url).is_err(), "{url}");
        }
    }
}
