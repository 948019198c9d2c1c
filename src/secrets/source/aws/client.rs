//! The gateway's own calls to an AWS API.

use std::fmt::Display;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::anyhow;
use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri};

use crate::common::{Origin, Scheme, parse_authority};
use crate::net::upstream::{ApiClient, Dialer};
use crate::secrets::SourceEndpoint;
use crate::secrets::sigv4::{AwsKeys, RequestSigner, sha256};
use crate::secrets::source::http_client::extra_roots;

/// Calls are minutes apart, so each fetch makes a new client and no connection is kept.
pub struct AwsClient {
    api: ApiClient,
    host: String,
    path: String,
    region: String,
}

impl AwsClient {
    #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
    pub fn new(
        endpoint: &SourceEndpoint,
        region: &str,
        dialer: &Arc<Dialer>,
    ) -> anyhow::Result<Self> {
        let url: Uri = endpoint.url.parse()?;
        let api =
            ApiClient::new(dialer.clone(), &url, extra_roots(endpoint)?).map_err(message_only)?;
        let scheme = Scheme::parse(url.scheme_str().unwrap_or_default()).map_err(message_only)?;
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let (host, port) = parse_authority(authority).map_err(message_only)?;
        let port = port.unwrap_or(scheme.default_port());
        Ok(Self {
            api,
            host: Origin { scheme, host, port }.authority(),
            path: url.path().to_owned(),
            region: region.to_owned(),
        })
    }

    /// With no `keys`, the call goes unsigned.
    pub async fn post(
        &self,
        service: &str,
        keys: Option<&AwsKeys>,
        headers: &[(&str, &str)],
        body: String,
    ) -> anyhow::Result<Response<Bytes>> {
        let request = (headers.iter()).fold(Request::post(&self.path), |request, (name, value)| {
            request.header(*name, *value)
        });
        let request = request.body(Bytes::from(body)).map_err(message_only)?;
        let (mut head, body) = request.into_parts();
        if let Some(keys) = keys {
            RequestSigner::new(keys, service, &self.region, SystemTime::now())
                .sign(&mut head, &self.host, &sha256(&body))
                .map_err(message_only)?;
        }
        let response = self.api.call(Request::from_parts(head, body)).await;
        response.map_err(message_only)
    }
}

/// AWS's messages may quote the request, and so a secret. Only the error code is kept, and only if
/// it looks like one, such as `AccessDenied`.
pub fn aws_error(status: StatusCode, code: Option<&str>) -> anyhow::Error {
    let is_code =
        |code: &&str| (1..=64).contains(&code.len()) && code.chars().all(char::is_alphabetic);
    let code = code.filter(is_code).unwrap_or("no error code");
    anyhow!("AWS answered {status} ({code})")
}

/// Drops the error's chain of causes.
fn message_only(error: impl Display) -> anyhow::Error {
    anyhow!("{error}")
}
