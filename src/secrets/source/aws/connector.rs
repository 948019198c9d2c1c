//! Carries the AWS SDK's calls over the gateway's own dialler.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use http::{Request, Response};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

use super::client::aws_error;
use super::sts;
use crate::common::{Origin, Scheme};
use crate::net::upstream::{ApiClient, Dialer, UpstreamSettings};

#[derive(Clone)]
pub struct SdkConnector {
    dialer: Arc<Dialer>,
    roots: Arc<[CertificateDer<'static>]>,
    /// The SDK sets short ones for metadata services, which most machines do not have.
    connect_timeout: Option<Duration>,
    read_timeout: Option<Duration>,
    last_failure: Arc<Mutex<Option<FailedCall>>>,
}

/// A failure in our own words. The SDK's errors quote responses, which may hold a secret.
pub struct FailedCall {
    pub message: String,
    /// Of the SDK's calls, only those that assume a role are signed.
    pub was_signed: bool,
}

impl SdkConnector {
    pub fn new(dialer: Arc<Dialer>, roots: Vec<CertificateDer<'static>>) -> Self {
        Self {
            dialer,
            roots: roots.into(),
            connect_timeout: None,
            read_timeout: None,
            last_failure: Arc::default(),
        }
    }

    /// How the latest call failed, if it did.
    pub fn take_failure(&self) -> Option<FailedCall> {
        self.last_failure.lock().take()
    }

    async fn exchange(&self, request: HttpRequest) -> anyhow::Result<HttpResponse> {
        let request = request.try_into_http1x()?;
        let request = request.map(|body| Bytes::copy_from_slice(body.bytes().unwrap_or_default()));
        let was_signed = (request.headers().get("authorization"))
            .is_some_and(|value| value.as_bytes().starts_with(b"AWS4-"));
        let origin = ApiClient::origin_of(request.uri());
        let server = origin
            .as_ref()
            .map_or("an endpoint".into(), Origin::authority);
        let response = async { self.send(origin?, request).await }.await;
        let failure = match &response {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(rejection(response).to_string()),
            Err(error) => Some(error.to_string()),
        };
        *self.last_failure.lock() = failure.map(|why| FailedCall {
            message: format!("{server}: {why}"),
            was_signed,
        });
        Ok(response?.map(SdkBody::from).try_into()?)
    }

    async fn send(&self, to: Origin, request: Request<Bytes>) -> anyhow::Result<Response<Bytes>> {
        let mut settings = UpstreamSettings {
            address: Some((to.host.clone(), to.port)),
            roots: self.roots.to_vec(),
            bypasses_parent: is_local_service(&to),
            ..UpstreamSettings::default()
        };
        let connect = &mut settings.timeouts.connect;
        *connect = self.connect_timeout.unwrap_or(*connect);
        let limit = (self.read_timeout).map_or(Duration::MAX, |read| read.saturating_add(*connect));
        #[expect(clippy::disallowed_methods, reason = "AWS's own, or the operator's")]
        let api = ApiClient::with_settings(self.dialer.clone(), to, settings);
        let response = tokio::time::timeout(limit, api.call(request)).await;
        Ok(response.ok().context("no reply in time")??)
    }
}

impl HttpClient for SdkConnector {
    fn http_connector(
        &self,
        settings: &HttpConnectorSettings,
        _: &RuntimeComponents,
    ) -> SharedHttpConnector {
        SharedHttpConnector::new(Self {
            connect_timeout: settings.connect_timeout(),
            read_timeout: settings.read_timeout(),
            ..self.clone()
        })
    }
}

impl HttpConnector for SdkConnector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let this = self.clone();
        HttpConnectorFuture::new(async move {
            let response = this.exchange(request).await;
            response.map_err(|error| ConnectorError::io(anyhow!("{error}").into()))
        })
    }
}

impl fmt::Debug for SdkConnector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("SdkConnector")
    }
}

fn rejection(response: &Response<Bytes>) -> anyhow::Error {
    let kind = response.headers().get("x-amzn-errortype");
    match kind.and_then(|kind| kind.to_str().ok()) {
        Some(kind) => aws_error(response.status(), kind.split(':').next()),
        None => sts::rejection(response),
    }
}

/// A parent proxy would reach its own machine's metadata service, and see the keys. AWS's public
/// endpoints are all HTTPS.
fn is_local_service(origin: &Origin) -> bool {
    let is_local = |ip: IpAddr| match ip.to_canonical() {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_loopback(),
        IpAddr::V6(ip) => {
            let is_ec2 = matches!(ip.segments(), [0xfd00, 0xec2, ..]);
            is_ec2 || ip.is_unicast_link_local() || ip.is_loopback()
        }
    };
    origin.scheme == Scheme::Http
        || origin.host.as_str() == "localhost"
        || origin.host.ip().is_some_and(is_local)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_endpoints_go_through_a_parent_proxy() {
        for (url, is_local) in [
            ("http://169.254.169.254", true),
            ("https://169.254.170.23", true),
            ("https://[fd00:ec2::254]", true),
            ("https://localhost:8443", true),
            ("http://credentials.pod.test", true),
            ("https://sts.eu-west-1.amazonaws.com", false),
        ] {
            let origin = ApiClient::origin_of(&url.parse().unwrap()).unwrap();
            assert_eq!(is_local_service(&origin), is_local, "{url}");
        }
    }
}
