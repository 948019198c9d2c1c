//! A client of the admin API, for the commands that talk to a running gateway.

use std::fmt;
use std::io::{self, Write};
use std::num::NonZeroUsize;

use anyhow::Context;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{Outcome, runtime};
use crate::common::text::printable;
use crate::net::upstream::ApiClient;

pub struct AdminClient {
    pub api: ApiClient,
    /// The admin listener's URL, without a trailing slash.
    pub base_url: String,
    pub authorization: HeaderValue,
}

/// An error that the admin API returned.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ErrorResponse {
    status: StatusCode,
    message: String,
}

/// Runs a command's API calls and prints the text that they return. A 404 or 409 response gives
/// exit status 1.
pub fn run_and_print(
    calls: impl Future<Output = anyhow::Result<String>>,
) -> anyhow::Result<Outcome> {
    let print = async { Ok(io::stdout().write_all(calls.await?.as_bytes())?) };
    let Err(error) = runtime::block_on(NonZeroUsize::MIN, print) else {
        return Ok(Outcome::Yes);
    };
    match error_status(&error) {
        Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT) => {
            eprintln!("{error}");
            Ok(Outcome::No)
        }
        _ => Err(error),
    }
}

/// The status of the gateway's error response; `None` if the call failed for another reason.
pub fn error_status(error: &anyhow::Error) -> Option<StatusCode> {
    Some(error.downcast_ref::<ErrorResponse>()?.status)
}

impl AdminClient {
    pub async fn post(&self, path: &str, body: Value) -> anyhow::Result<Value> {
        self.call(Method::POST, path, Some(body)).await
    }

    /// Returns the response's JSON, or null for a 204.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> anyhow::Result<Value> {
        let base_url = &self.base_url;
        let request = Request::builder()
            .method(method)
            .uri(format!("{base_url}{path}"))
            .header(AUTHORIZATION, &self.authorization)
            .header(CONTENT_TYPE, "application/json")
            .body(body.map_or_else(Bytes::new, |body| body.to_string().into()))?;
        let response = (self.api.call(request).await)
            .with_context(|| format!("cannot reach the gateway at {base_url} (--admin)"))?;
        let status = response.status();
        if status == StatusCode::NO_CONTENT {
            return Ok(Value::Null);
        }
        let not_admin_api =
            || format!("{base_url} answered {status}, and not as an admin listener does");
        let json: Value = serde_json::from_slice(response.body())
            .ok()
            .with_context(not_admin_api)?;
        if status == StatusCode::ACCEPTED {
            eprintln!(
                "warning: this is in force on that gateway, but its store cannot be written. The \
                 gateway keeps trying; until then other replicas lack it, and a restart loses it"
            );
        }
        if status.is_success() {
            return Ok(json);
        }
        let message = json.pointer("/error/message").and_then(Value::as_str);
        let message = printable(message.with_context(not_admin_api)?);
        Err(ErrorResponse { status, message }.into())
    }

    /// Every item of a list, over all its pages.
    pub async fn list(&self, path: &str) -> anyhow::Result<Vec<Value>> {
        #[derive(serde::Deserialize)]
        struct Page {
            items: Vec<Value>,
            next: Option<String>,
        }
        let (mut items, mut next) = (Vec::new(), Some(String::new()));
        while let Some(after) = next {
            let separator = if path.contains('?') { '&' } else { '?' };
            let path = format!("{path}{separator}after={}", percent_encode(&after));
            let page: Page = serde_json::from_value(self.call(Method::GET, &path, None).await?)?;
            items.extend(page.items);
            next = page.next;
        }
        Ok(items)
    }
}

/// Escapes text for use as a path segment or a query value.
pub fn percent_encode(text: &str) -> impl fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}
