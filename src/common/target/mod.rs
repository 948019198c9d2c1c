//! The only parser of a request's host, method and path. The policy judges a `Target`, and the
//! upstream request is built from that same `Target`.

mod escape;
mod host;
pub mod path;
#[cfg(test)]
mod tests;

use http::header::{CONNECTION, HOST, UPGRADE};
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Request, Version};

pub use escape::escape_target;
pub use host::{Host, Origin, Scheme, parse_authority, split_port};

use crate::common::Refusal;
use crate::common::headers::has_token;
use path::{PathReadings, Reading, ReadingChoices};

#[derive(Clone, Debug)]
pub struct Target {
    origin: Origin,
    method: Method,
    path_and_query: PathAndQuery,
    /// Empty when every origin interprets the path exactly as it is written.
    readings: Vec<Reading>,
    irregularity: Option<&'static str>,
    websocket: bool,
}

impl Target {
    /// `tunnel` is the origin that the connection is bound to, or `None` on the bare proxy port.
    pub fn parse(head: &Parts, tunnel: Option<&Origin>) -> Result<Self, Refusal> {
        if head.method == Method::CONNECT {
            let why = "CONNECT is only for opening a tunnel at the proxy port";
            return Err(Refusal::bad_request(why));
        }
        let origin = origin(head, tunnel)?;
        let path_and_query = path_and_query(head)?;
        let path = path_and_query.path();
        let (readings, irregularity) = if path::is_plain(path) {
            (Vec::new(), None)
        } else {
            let found = PathReadings::of(path).map_err(|what| {
                let why =
                    format!("the path holds {what}, so there is no telling how a server reads it");
                Refusal::AmbiguousPath(why.into())
            })?;
            (found.all, found.irregularity)
        };
        let websocket = head.version == Version::HTTP_11
            && head.method == Method::GET
            && has_token(&head.headers, &UPGRADE, "websocket")
            && has_token(&head.headers, &CONNECTION, "upgrade");
        Ok(Self {
            origin,
            method: head.method.clone(),
            path_and_query,
            readings,
            irregularity,
            websocket,
        })
    }

    /// The request that a client would make for `url`; `ws` and `wss` ask for a WebSocket.
    pub fn from_url(method: &str, url: &str, headers: &HeaderMap) -> Result<Self, Refusal> {
        if url.contains('#') {
            return Err(Refusal::AmbiguousPath("the URL holds a fragment".into()));
        }
        let (scheme, rest) = (url.split_once("://"))
            .ok_or_else(|| Refusal::bad_request("the URL must start with https:// or http://"))?;
        let (scheme, websocket) = match scheme {
            "ws" => (Scheme::Http, true),
            "wss" => (Scheme::Https, true),
            _ => (Scheme::parse(scheme)?, false),
        };
        let path = rest.trim_start_matches(|c| c != '/' && c != '?');
        let origin = Origin::parse(scheme, rest.strip_suffix(path).unwrap_or(rest))?;

        let (mut head, ()) = Request::new(()).into_parts();
        head.method = Method::try_from(method)
            .map_err(|_| Refusal::bad_request("the method is not valid"))?;
        head.uri =
            (format!("{origin}{}", escape_target(path.as_bytes())).parse()).map_err(|_| {
                Refusal::bad_request("the URL holds a character that must be percent-encoded")
            })?;
        head.headers = headers.clone();
        if websocket {
            let value = HeaderValue::from_static;
            head.headers.insert(CONNECTION, value("upgrade"));
            head.headers.insert(UPGRADE, value("websocket"));
        }
        Self::parse(&head, None)
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn method(&self) -> &Method {
        &self.method
    }

    pub fn path(&self) -> &str {
        self.path_and_query.path()
    }

    pub fn query(&self) -> Option<&str> {
        self.path_and_query.query()
    }

    /// The bytes as the client sent them, but for `escape_target`.
    pub fn path_and_query(&self) -> &PathAndQuery {
        &self.path_and_query
    }

    pub fn is_websocket(&self) -> bool {
        self.websocket
    }

    /// The ways in which origins may interpret the path, the standard one first. Never empty.
    pub fn readings(&self) -> impl Iterator<Item = (&str, ReadingChoices)> {
        let plain = (self.readings.is_empty()).then(|| (self.path(), ReadingChoices::default()));
        let others = self.readings.iter().map(|r| (&*r.text, r.choices));
        plain.into_iter().chain(others)
    }

    /// The request as an origin with just one reading takes it, for each reading of a path that is
    /// not plain.
    pub fn each_reading(&self) -> impl Iterator<Item = Self> {
        self.readings.iter().map(|reading| Self {
            origin: self.origin.clone(),
            method: self.method.clone(),
            path_and_query: self.path_and_query.clone(),
            readings: vec![reading.clone()],
            ..*self
        })
    }

    /// A backslash, a dot segment or a malformed escape in the path, in words.
    pub fn irregularity(&self) -> Option<&'static str> {
        self.irregularity
    }
}

/// The one origin that the tunnel, the request line and `Host` all name.
fn origin(head: &Parts, tunnel: Option<&Origin>) -> Result<Origin, Refusal> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let host = (hosts.next().map(HeaderValue::to_str).transpose())
        .map_err(|_| Refusal::bad_request("the Host header must be ASCII"))?;
    if hosts.next().is_some() {
        return Err(Refusal::bad_request("it has more than one Host header"));
    }
    let scheme = head.uri.scheme_str().map(Scheme::parse).transpose()?;
    let authority = head.uri.authority().map(|authority| authority.as_str());
    if host.is_none() && authority.is_none() && head.version != Version::HTTP_10 {
        return Err(Refusal::bad_request("it has no Host header"));
    }
    let origin = match (tunnel, scheme, authority) {
        (Some(tunnel), ..) => tunnel.clone(),
        (None, Some(scheme), Some(authority)) => Origin::parse(scheme, authority)?,
        _ => {
            let why = "this is a proxy, so a request needs CONNECT or a full URL; set HTTPS_PROXY";
            return Err(Refusal::bad_request(why));
        }
    };
    let mut agreed = scheme.is_none_or(|scheme| scheme == origin.scheme);
    for name in [authority, host].into_iter().flatten() {
        agreed &= origin.matches_authority(name)?;
    }
    if !agreed {
        let why = format!("it is bound for {origin}, but its URL or Host header says otherwise");
        return Err(Refusal::HostMismatch(why.into()));
    }
    Ok(origin)
}

fn path_and_query(head: &Parts) -> Result<PathAndQuery, Refusal> {
    let invalid = || Refusal::bad_request("the path must start with `/`");
    let sent = head.uri.path_and_query().ok_or_else(invalid)?;
    match sent.as_str().bytes().next() {
        Some(b'/') => Ok(sent.clone()),
        // RFC 9112 §3.2.1: an empty path is sent as `/`.
        Some(b'?') => (format!("/{}", sent.as_str()).parse()).map_err(|_| invalid()),
        _ => Err(invalid()),
    }
}
