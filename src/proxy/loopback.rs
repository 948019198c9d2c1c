//! Under `run`, a request for one of the sandbox's own servers is sent back into the sandbox.
//! Nothing leaves it, so there is no verdict and no record.

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::BodyExt;

use super::client::ClientConnection;
use super::headers;
use super::namespace::{self, Namespace};
use crate::common::{Body, Host, Refusal, Scheme, parse_authority};
use crate::net::http1;
use crate::net::stream::{BoxedStream, BufferSize, StreamControls, TcpConnection};
use crate::policy::{HostMap, HostPattern};

pub struct LoopbackServer {
    namespace: Arc<dyn Namespace>,
    addresses: Vec<IpAddr>,
    port: u16,
}

/// The body of such a server's response. Only this file can make one, since it is not masked.
pub struct LoopbackBody(LoopbackParts);

pub enum LoopbackParts {
    Body(Body),
    WebSocket(BoxedStream),
}

impl LoopbackBody {
    pub fn into_parts(self) -> LoopbackParts {
        self.0
    }
}

impl LoopbackServer {
    /// `None` if a service lists the host and port. A lone `**` or `unmatched` does not count.
    pub fn at(client: &ClientConnection, host: &Host, port: u16) -> Option<Self> {
        let settings = &client.gateway.settings;
        let namespace = settings.namespace.as_ref()?;
        let addresses = Some(namespace.own_addresses(host)).filter(|own| !own.is_empty())?;
        let policy = &client.gateway.snapshot.load().policy;
        let mut listed = HostMap::default();
        (policy.services_of(&settings.sandbox.as_ref()?.role).iter())
            .flat_map(|service| &service.hosts)
            .filter(|pattern| pattern.port == port)
            .for_each(|HostPattern { names, .. }| listed.insert(names, ()));
        listed.get(host).next().is_none().then(|| Self {
            namespace: namespace.clone(),
            addresses,
            port,
        })
    }

    /// For a request with an absolute URL.
    pub fn named_by(client: &ClientConnection, uri: &Uri) -> Option<Self> {
        client.gateway.settings.namespace.as_ref()?;
        let scheme = Scheme::parse(uri.scheme_str()?).ok()?;
        let (host, port) = parse_authority(uri.authority()?.as_str()).ok()?;
        Self::at(client, &host, port.unwrap_or(scheme.default_port()))
    }

    pub async fn connect(&self) -> Result<BoxedStream, Refusal> {
        let port = self.port;
        let connected = namespace::connect(&self.namespace, &self.addresses, port).await;
        let stream = connected.map_err(|error| {
            let why = format!(
                "this host is the sandbox itself, where port {port} gave: {error}. A server \
                 outside must be listed in the policy"
            );
            Refusal::UpstreamFailed(why.into())
        })?;
        let controls = StreamControls::new(BufferSize::Large);
        Ok(Box::new(TcpConnection::new(stream, controls)))
    }

    pub async fn forward(
        self,
        client: &ClientConnection,
        request: Request<Body>,
    ) -> Result<Response<LoopbackBody>, Refusal> {
        let (mut head, body) = request.into_parts();
        let broke = || Refusal::UpstreamFailed("the sandbox's own server broke off".into());
        let why = "HTTPS to the sandbox's own server needs CONNECT";
        let host = (head.uri.authority())
            .filter(|_| head.uri.scheme() == Some(&http::uri::Scheme::HTTP))
            .and_then(|authority| HeaderValue::from_str(authority.as_str()).ok())
            .ok_or_else(|| Refusal::BadRequest(why.into()))?;
        let busy = client.busy();
        let websocket = headers::is_websocket(&head.headers);
        headers::strip_request(&mut head.headers, websocket);
        let mut server = http1::Http1Client::new(self.connect().await?, headers::MAX_HEAD);
        let response = server
            .send(&head, &host, body, &drop)
            .await
            .map_err(|_| broke())?;
        let (mut response, body) = response.into_parts();
        headers::strip_response(&mut response.headers);
        if response.status == StatusCode::SWITCHING_PROTOCOLS {
            let stream = server.upgrade().filter(|_| websocket).ok_or_else(broke)?;
            headers::offer_websocket(&mut response.headers);
            let body = LoopbackBody(LoopbackParts::WebSocket(stream));
            return Ok(Response::from_parts(response, body));
        }
        // The closure keeps the connection for as long as the body.
        let body = body.map_err(move |error| {
            let _kept = (&server, &busy);
            error
        });
        let body = LoopbackBody(LoopbackParts::Body(Body::new(body)));
        Ok(Response::from_parts(response, body))
    }
}
