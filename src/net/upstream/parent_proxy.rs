//! Reaches origins through a parent proxy, as many company networks require.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, Uri};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::UpstreamError;
use crate::common::{Body, Host, Origin, Scheme, Secret, parse_authority};
use crate::net::stream::BoxedStream;

pub struct ParentProxy {
    origin: Origin,
    pub(super) login: Option<HeaderValue>,
    names: Vec<Host>,
    networks: Vec<IpNet>,
}

/// `http[s]://[user[:password]@]host[:port]`
#[derive(Clone)]
pub struct ParentProxyUrl {
    origin: Origin,
    user: Option<String>,
    password: Option<Secret>,
}

impl FromStr for ParentProxyUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a URL such as http://user@proxy.corp.example:8080";
        let url: Uri = text.parse().map_err(|_| EXPECTED)?;
        let scheme = match (url.scheme_str(), url.path()) {
            (Some("http"), "/") => Scheme::Http,
            (Some("https"), "/") => Scheme::Https,
            _ => return Err(EXPECTED),
        };
        let authority = url.authority().ok_or(EXPECTED)?.as_str();
        let (login, host_and_port) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (host, port) = parse_authority(host_and_port).map_err(|_| EXPECTED)?;
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decoded = |text: &str| {
            (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned())
        };
        let port = port.unwrap_or(scheme.default_port());
        Ok(Self {
            origin: Origin { scheme, host, port },
            user: decoded(user),
            password: decoded(password).map(Secret::new),
        })
    }
}

impl ParentProxy {
    /// `except` has the syntax of `no_proxy`: a name also covers its subdomains.
    pub fn new(
        url: ParentProxyUrl,
        password: Option<Secret>,
        except: &[String],
    ) -> Result<Self, String> {
        let login = match (url.user, password.or(url.password)) {
            (None, None) => None,
            (None, Some(_)) => return Err("a password needs a user name in the URL".into()),
            (Some(user), password) => Some(basic(&user, password.as_ref())?),
        };
        let (mut names, mut networks) = (Vec::new(), Vec::new());
        let entries = except.iter().map(|entry| entry.trim());
        for entry in entries.filter(|entry| !entry.is_empty()) {
            if let Ok(network) = entry.parse() {
                networks.push(network);
                continue;
            }
            let invalid = |_| format!("the exception `{entry}` is neither a host nor a network");
            names.push(Host::parse(entry.trim_start_matches(['*', '.'])).map_err(invalid)?);
        }
        Ok(Self {
            origin: url.origin,
            login,
            names,
            networks,
        })
    }

    /// The login as it is sent. The parent's error pages may quote it.
    pub(super) fn encoded_login(&self) -> Option<Secret> {
        let value = self.login.as_ref()?.to_str().ok()?;
        value.strip_prefix("Basic ").map(Secret::new)
    }

    pub(super) fn origin(&self) -> &Origin {
        &self.origin
    }

    pub(super) fn is_used_for(&self, host: &Host) -> bool {
        let is_under = |name: &Host| {
            let rest = host.as_str().strip_suffix(name.as_str());
            rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        let is_within = |network: &IpNet| host.ip().is_some_and(|ip| network.contains(&ip));
        !self.names.iter().any(is_under) && !self.networks.iter().any(is_within)
    }

    pub(super) async fn open_tunnel(
        &self,
        stream: BoxedStream,
        host: &Host,
        port: u16,
    ) -> Result<BoxedStream, UpstreamError> {
        let broke = |error: hyper::Error| UpstreamError::Parent(format!("broke off: {error}"));
        let authority = format!("{host}:{port}");
        let mut request = Request::connect(&authority).header(HOST, &authority);
        if let Some(login) = &self.login {
            request = request.header(PROXY_AUTHORIZATION, login);
        }
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(broke)?;
        tokio::spawn(connection.with_upgrades());
        let request = request.body(Body::default())?;
        let response = sender.send_request(request).await.map_err(broke)?;
        let status = response.status();
        if !status.is_success() {
            return Err(UpstreamError::ParentStatus(status));
        }
        let tunnel = hyper::upgrade::on(response).await.map_err(broke)?;
        Ok(Box::new(TokioIo::new(tunnel)))
    }
}

#[expect(clippy::disallowed_methods, reason = "to log in to the parent")]
fn basic(user: &str, password: Option<&Secret>) -> Result<HeaderValue, String> {
    let pair = STANDARD.encode(format!("{user}:{}", password.map_or("", Secret::expose)));
    let mut value =
        HeaderValue::try_from(format!("Basic {pair}")).map_err(|error| error.to_string())?;
    value.set_sensitive(true);
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceptions_cover_a_name_with_all_below_it_and_networks() {
        let except = [".corp.test", "A.test", " 10.0.0.0/8", ""].map(String::from);
        let parent =
            ParentProxy::new("http://proxy.test:8080".parse().unwrap(), None, &except).unwrap();
        let is_used_for = |host| parent.is_used_for(&Host::parse(host).unwrap());
        let direct = ["corp.test", "x.y.corp.test", "a.test", "10.1.2.3"];
        assert!(!direct.into_iter().any(is_used_for));
        let proxied = ["nota.test", "corp.test.evil.test", "11.0.0.1"];
        assert!(proxied.into_iter().all(is_used_for));
    }
}
