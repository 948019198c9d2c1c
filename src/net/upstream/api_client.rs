//! An HTTP client for the gateway's own calls to a server that the operator named, such as Vault.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use rustls::pki_types::CertificateDer;

use super::{Dialer, Pool, Requester, SendContext, UpstreamError, UpstreamSettings};
use crate::common::{Body, Origin, Scheme};
use crate::net::stream::BufferSize;

const MAX_RESPONSE: usize = 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct ApiClient {
    origin: Origin,
    pool: Pool,
    requester: Arc<Requester>,
    timeout: Duration,
}

/// No message includes bytes of the request or the response.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the address must be a URL such as https://host:port")]
    Url,
    #[error(transparent)]
    Failure(#[from] UpstreamError),
    #[error("the reply broke off or is larger than 1 MiB")]
    Response,
    #[error("no complete reply within {} s", .0.as_secs_f64())]
    Timeout(Duration),
}

impl ApiClient {
    /// A client for the origin of `url`, which trusts `roots` beside the system's.
    pub fn new(
        dialer: Arc<Dialer>,
        url: &Uri,
        roots: Vec<CertificateDer<'static>>,
    ) -> Result<Self, ApiError> {
        let origin = Self::origin_of(url)?;
        let settings = UpstreamSettings {
            address: Some((origin.host.clone(), origin.port)),
            roots,
            ..UpstreamSettings::default()
        };
        #[expect(clippy::disallowed_methods, reason = "the caller vouches for the URL")]
        Ok(Self::with_settings(dialer, origin, settings))
    }

    /// The address guard applies unless `settings` has an `address`.
    pub fn with_settings(dialer: Arc<Dialer>, origin: Origin, settings: UpstreamSettings) -> Self {
        Self {
            origin,
            pool: Pool::new(dialer, settings),
            requester: Arc::default(),
            timeout: TIMEOUT,
        }
    }

    /// Replaces the limit on each call's duration.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn origin_of(url: &Uri) -> Result<Origin, ApiError> {
        let (scheme, authority) = url.scheme_str().zip(url.authority()).ok_or(ApiError::Url)?;
        let origin = Scheme::parse(scheme).and_then(|it| Origin::parse(it, authority.as_str()));
        origin.map_err(|_| ApiError::Url)
    }

    /// Only the path and query of the request's URI are used.
    pub async fn call(&self, request: Request<Bytes>) -> Result<Response<Bytes>, ApiError> {
        self.pool.sweep(Instant::now());
        let (mut head, body) = request.into_parts();
        let body = Body::new(Full::new(body).map_err(Into::into));
        let context = SendContext {
            requester: &self.requester,
            buffers: BufferSize::Large,
            has_secret: true,
            sent: &AtomicBool::new(false),
        };
        let call = async {
            #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
            let sent = self
                .pool
                .send(context, &self.origin, &mut head, body, &drop);
            let (response, _connection) = sent.await?;
            let (head, body) = response.into_parts();
            let body = Limited::new(body, MAX_RESPONSE).collect().await;
            let body = body.map_err(|_| ApiError::Response)?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let result = tokio::time::timeout(self.timeout, call).await;
        result.unwrap_or(Err(ApiError::Timeout(self.timeout)))
    }
}
