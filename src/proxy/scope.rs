//! Which origins the requests on a connection may address, given how it was opened.

use http::header::HOST;
use http::request::Parts;

use crate::common::{Host, Origin, Refusal, Scheme, Target, parse_authority};

pub enum OriginScope {
    /// The proxy port itself: CONNECT, and absolute URLs.
    Proxy,
    Tunnel(Origin),
    /// The TLS server name differs from the CONNECT host, so every request is refused.
    Mismatched(Origin),
    /// A redirected connection. A host or port that is unknown here comes from each request.
    Transparent {
        scheme: Scheme,
        host: Option<Host>,
        port: Option<u16>,
    },
}

impl OriginScope {
    pub fn parse(&self, head: &Parts) -> Result<Target, Refusal> {
        match self {
            Self::Proxy => Target::parse(head, None),
            Self::Tunnel(origin) => Target::parse(head, Some(origin)),
            Self::Mismatched(_) => Err(Refusal::HostMismatch(
                "TLS names another host than CONNECT did".into(),
            )),
            Self::Transparent { scheme, host, port } => {
                let named = head.uri.authority().map(|authority| authority.as_str());
                let named = named.or_else(|| head.headers.get(HOST)?.to_str().ok());
                let named = named.ok_or(Refusal::BadRequest("it has no Host header".into()))?;
                let (named_host, named_port) = parse_authority(named)?;
                let origin = Origin {
                    scheme: *scheme,
                    host: host.clone().unwrap_or(named_host),
                    port: port.or(named_port).unwrap_or(scheme.default_port()),
                };
                Target::parse(head, Some(&origin))
            }
        }
    }
}
