//! Under `run`, a client that asks the proxy for one of the sandbox's own servers is led back to
//! it. Nothing leaves the sandbox, so there is no verdict and no record.

use std::net::IpAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;

use super::body::Content;
use super::client::Client;
use super::connect::Handoff;
use super::namespace::{self, Namespace};
use super::{answer, hop};
use crate::common::refusal::Refusal;
use crate::common::target::{Host, Scheme, parse_authority};
use crate::net::http1;
use crate::net::stream::{BufferSize, Controls, Stream, Tcp};
use crate::policy::{HostMap, HostPattern};
use crate::telemetry::audit::Id;

pub struct OwnServer {
    namespace: Arc<dyn Namespace>,
    addresses: Vec<IpAddr>,
    port: u16,
}

impl OwnServer {
    /// A service that lists the host and port takes them; a lone `**` or `unmatched` does not.
    pub fn at(client: &Client, host: &Host, port: u16) -> Option<Self> {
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
    pub fn named_by(client: &Client, head: &Parts) -> Option<Self> {
        client.gateway.settings.namespace.as_ref()?;
        let scheme = Scheme::parse(head.uri.scheme_str()?).ok()?;
        let (host, port) = parse_authority(head.uri.authority()?.as_str()).ok()?;
        Self::at(client, &host, port.unwrap_or(scheme.default_port()))
    }

    pub async fn connect(&self) -> Result<Stream, Refusal> {
        match namespace::connect(&self.namespace, &self.addresses, self.port).await {
            Ok(stream) => Ok(Box::new(Tcp::new(stream, Controls::new(BufferSize::Large)))),
            Err(error) => Err(Refusal::UpstreamFailed(
                format!(
                    "this host is the sandbox itself, where port {} gave: {error}. A server \
                     outside must be listed in the policy",
                    self.port
                )
                .into(),
            )),
        }
    }

    pub async fn forward(
        self,
        client: &Client,
        head: Parts,
        body: crate::common::body::Body,
    ) -> Response<Content> {
        let reply = self.exchange(client, head, body).await;
        reply.unwrap_or_else(|refusal| answer::plain(&refusal, Id::new()))
    }

    async fn exchange(
        self,
        client: &Client,
        mut head: Parts,
        body: crate::common::body::Body,
    ) -> Result<Response<Content>, Refusal> {
        let broke = || Refusal::UpstreamFailed("the sandbox's own server broke off".into());
        let host = (head.uri.authority())
            .filter(|_| head.uri.scheme() == Some(&http::uri::Scheme::HTTP))
            .and_then(|authority| HeaderValue::from_str(authority.as_str()).ok())
            .ok_or_else(|| {
                Refusal::BadRequest("HTTPS to the sandbox's own server needs CONNECT".into())
            })?;
        let busy = client.busy();
        let websocket = hop::is_websocket(&head.headers);
        hop::strip_request(&mut head.headers, websocket);
        let mut server = http1::Client::new(self.connect().await?, hop::MAX_HEAD);
        let reply = server.send(&head, &host, body).await.map_err(|_| broke())?;
        let (mut reply, body) = reply.into_parts();
        hop::strip_reply(&mut reply.headers);
        if reply.status == StatusCode::SWITCHING_PROTOCOLS {
            let stream = server.upgrade().filter(|_| websocket).ok_or_else(broke)?;
            hop::offer_websocket(&mut reply.headers);
            *client.handoff.lock() = Some(Handoff::Loopback(stream));
            return Ok(Response::from_parts(reply, Content::empty()));
        }
        // The closure keeps the connection for as long as the body.
        let body = body.map_err(move |error| {
            let _kept = (&server, &busy);
            error
        });
        let body = Content::Loopback(crate::common::body::Body::new(body));
        Ok(Response::from_parts(reply, body))
    }
}
