//! The device authorization grant (RFC 8628).

use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use url::Url;

use super::error::LoginRefused;
use super::registration::DEVICE_GRANT;
use super::servers::https_url;
use crate::common::Secret;
use crate::net::upstream::ApiError;
use crate::secrets::source::http_client::{seconds_at, secret_at};
use crate::secrets::source::token_endpoint::{TokenForm, error_code, field};

/// The default interval, and what `slow_down` adds to it.
const INTERVAL: Duration = Duration::from_secs(5);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const EXPIRED: &str = "the code expired before it was entered";

pub struct DeviceRequest {
    pub url: Url,
    pub user_code: String,
    device_code: Secret,
    interval: Duration,
    lifetime: Duration,
}

impl DeviceRequest {
    /// Reads the response of `endpoint`.
    pub fn new(response: &Value, endpoint: &str) -> anyhow::Result<Self> {
        let text = |name: &str| response.get(name).and_then(Value::as_str);
        // Google calls it `verification_url`.
        let url = text("verification_uri").or(text("verification_url"));
        let url = url.context("the reply has no `verification_uri`")?;
        // Plain HTTP only where the policy itself names that server so.
        let endpoint = Url::parse(endpoint)?;
        let own = Url::parse(url).ok();
        let own = own.filter(|url| url.scheme() == "http" && url.origin() == endpoint.origin());
        let interval = seconds_at(response, "/interval").unwrap_or(INTERVAL);
        Ok(Self {
            url: own.map_or_else(|| https_url(url), Ok)?,
            user_code: (text("user_code").context("the reply has no `user_code`")?).into(),
            device_code: secret_at(response, "/device_code")?,
            interval: interval.max(MIN_INTERVAL),
            lifetime: seconds_at(response, "/expires_in").unwrap_or(Duration::MAX),
        })
    }

    /// Polls the token endpoint until the user has answered.
    pub async fn wait<F: Future<Output = anyhow::Result<Value>>>(
        mut self,
        request_token: impl Fn(TokenForm) -> F,
    ) -> anyhow::Result<Value> {
        let started = Instant::now();
        while started.elapsed() < self.lifetime {
            sleep(self.interval).await;
            let code = ("device_code", self.device_code.clone());
            let error = match request_token(vec![field("grant_type", DEVICE_GRANT), code]).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            match error_code(&error) {
                Some("authorization_pending") => {}
                Some("slow_down") => self.interval = self.interval.saturating_add(INTERVAL),
                Some("expired_token") => break,
                Some("access_denied") => bail!(LoginRefused(error.to_string())),
                // §3.5: back off after a timeout.
                _ if matches!(error.downcast_ref(), Some(ApiError::Timeout(_))) => {
                    self.interval = self.interval.saturating_mul(2);
                }
                _ => return Err(error),
            }
        }
        bail!(LoginRefused(EXPIRED.into()))
    }
}
