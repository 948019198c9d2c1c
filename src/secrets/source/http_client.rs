//! The HTTP client and JSON helpers that the remote sources share.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::header::{ACCEPT, USER_AGENT};
use http::{HeaderValue, Response, Uri, request};
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tokio::sync::OnceCell;

use super::trimmed;
use crate::common::{Secret, text};
use crate::net::tls;
use crate::net::upstream::{ApiClient, Dialer};
use crate::secrets::SourceEndpoint;
use crate::secrets::lease::sensitive_header;

const AGENT: &str = concat!("keystile/", env!("CARGO_PKG_VERSION"));

pub struct SourceClient {
    pub endpoint: SourceEndpoint,
    dialer: Arc<Dialer>,
    api: OnceCell<ApiClient>,
}

/// A response whose body is null unless it is JSON.
pub struct SourceResponse(pub Response<Value>);

impl SourceClient {
    pub fn new(endpoint: SourceEndpoint, dialer: &Arc<Dialer>) -> Self {
        Self {
            endpoint,
            dialer: dialer.clone(),
            api: OnceCell::new(),
        }
    }

    /// A client that sends the calls for `url` through `api`.
    pub fn with_api(url: String, api: ApiClient, dialer: &Arc<Dialer>) -> Self {
        Self {
            endpoint: SourceEndpoint { url, ca_file: None },
            dialer: dialer.clone(),
            api: OnceCell::from(api),
        }
    }

    /// Calls the endpoint's URL with `suffix` after it.
    pub async fn call(
        &self,
        request: request::Builder,
        suffix: &str,
        body: String,
    ) -> anyhow::Result<SourceResponse> {
        let url = match suffix.starts_with('/') {
            true => self.endpoint.url.trim_end_matches('/'),
            false => &self.endpoint.url,
        };
        let url: Uri = (format!("{url}{suffix}").parse()).context("its address is not a URL")?;
        let mut request = request
            .uri(url.path_and_query().map_or("/", |target| target.as_str()))
            .header(USER_AGENT, AGENT)
            .body(Bytes::from(body))?;
        let json = HeaderValue::from_static("application/json");
        request.headers_mut().entry(ACCEPT).or_insert(json);
        let response = self.api().await?.call(request).await?;
        let parse = |body: Bytes| serde_json::from_slice(&body).unwrap_or_default();
        Ok(SourceResponse(response.map(parse)))
    }

    #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
    async fn api(&self) -> anyhow::Result<&ApiClient> {
        let connect = || async {
            let url = (self.endpoint.url.parse()).context("its address is not a URL")?;
            let roots = extra_roots(&self.endpoint)?;
            Ok(ApiClient::new(self.dialer.clone(), &url, roots)?)
        };
        self.api.get_or_try_init(connect).await
    }
}

impl SourceResponse {
    pub fn status(&self) -> u16 {
        self.0.status().as_u16()
    }

    /// Returns the body of a success, or an error that quotes the text at the `reasons` pointers.
    pub fn success(self, who: &str, reasons: &[&str]) -> anyhow::Result<Value> {
        if self.0.status().is_success() {
            return Ok(self.0.into_body());
        }
        Err(self.error(who, reasons))
    }

    pub fn error(&self, who: &str, reasons: &[&str]) -> anyhow::Error {
        let reasons = (reasons.iter()).filter_map(|at| self.0.body().pointer(at)?.as_str());
        let reasons = String::from_iter(reasons.map(|why| format!(": {}", sanitize_message(why))));
        anyhow!("{who} answered {}{reasons}", self.status())
    }
}

/// Shortens a server's message, and drops any word that could be a token.
pub fn sanitize_message(text: &str) -> String {
    let could_be_token = |part: &str| {
        part.len() >= 16 && part.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
    };
    let words = text.split_whitespace().take(40);
    let words = words.map(|word| if could_be_token(word) { "…" } else { word });
    let words: Vec<_> = words.map(|word| text::truncate(word, 100)).collect();
    words.join(" ")
}

pub fn secret_at(body: &Value, pointer: &str) -> anyhow::Result<Secret> {
    let text = body.pointer(pointer).and_then(Value::as_str);
    let name = pointer.rsplit('/').next().unwrap_or_default();
    trimmed(text.with_context(|| format!("the reply is not JSON with `{name}` in it"))?)
}

/// A number of seconds, which some servers put in quotes.
pub fn seconds_at(body: &Value, pointer: &str) -> Option<Duration> {
    let value = body.pointer(pointer)?;
    let seconds = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    Duration::try_from_secs_f64(seconds.max(0.0)).ok()
}

pub fn parse_rfc3339(text: &str) -> Option<SystemTime> {
    OffsetDateTime::parse(text, &Rfc3339).ok().map(Into::into)
}

#[expect(clippy::disallowed_methods, reason = "sent to the source")]
pub fn bearer(token: &Secret) -> anyhow::Result<HeaderValue> {
    Ok(sensitive_header(format!("Bearer {}", token.expose()))?)
}

/// The roots that `endpoint` trusts besides the system's.
pub fn extra_roots(endpoint: &SourceEndpoint) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let roots = endpoint.ca_file.as_deref().map(tls::read_certificates);
    Ok(roots.transpose()?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quote_drops_what_could_be_a_token() {
        let said = "1 error:\n\t* bad \"hvs.CAESIJ8sK2mQ9xW\" for invalid_client_metadata";
        let quoted = super::sanitize_message(said);
        assert_eq!(quoted, "1 error: * bad … for invalid_client_metadata");
    }
}
