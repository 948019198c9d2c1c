//! A refusal as a reply, in a form that the caller's own protocol will show.

use http::header::{CONTENT_TYPE, HeaderName, USER_AGENT};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;

use super::body::Content;
use super::scope::Scope;
use crate::audit::Id;
use crate::refusal::Refusal;

#[derive(Clone, Copy)]
pub struct Form {
    protocol: Protocol,
    /// The client believes that it is talking to the origin, so a 407 would mean nothing to it.
    in_tunnel: bool,
}

const PLAIN: Form = Form {
    protocol: Protocol::Json,
    in_tunnel: false,
};

#[derive(Clone, Copy)]
enum Protocol {
    Json,
    Grpc,
    /// git prints a plain-text body, and hides any other.
    Git,
}

impl Form {
    pub fn of(head: &Parts, scope: &Scope) -> Self {
        let starts = |name, prefix: &str| {
            head.headers
                .get(name)
                .is_some_and(|value: &HeaderValue| value.as_bytes().starts_with(prefix.as_bytes()))
        };
        let protocol = if starts(CONTENT_TYPE, "application/grpc") {
            Protocol::Grpc
        } else if starts(USER_AGENT, "git/")
            || head
                .uri
                .query()
                .is_some_and(|query| query.starts_with("service=git-"))
        {
            Protocol::Git
        } else {
            Protocol::Json
        };
        Self {
            protocol,
            in_tunnel: !matches!(scope, Scope::Proxy),
        }
    }

    pub fn refuse(self, refusal: &Refusal, id: Id) -> Response<Content> {
        self.reply(refusal, id)
            .map(|body| Content::Ours(body.into()))
    }

    fn reply(self, refusal: &Refusal, id: Id) -> Response<String> {
        let (code, message) = (refusal.code(), refusal.message());
        let mut headers = vec![
            ("keystile-refusal", code.to_owned()),
            (
                "proxy-status",
                format!("keystile; error={}", refusal.proxy_error()),
            ),
        ];
        let mut status = refusal.status();
        match refusal {
            Refusal::Unauthenticated(_) if self.in_tunnel => status = StatusCode::FORBIDDEN,
            Refusal::Unauthenticated(_) => {
                headers.push(("proxy-authenticate", r#"Basic realm="keystile""#.into()))
            }
            Refusal::RateLimited { retry_after, .. } => {
                headers.push((
                    "retry-after",
                    retry_after.as_millis().div_ceil(1000).max(1).to_string(),
                ));
            }
            Refusal::BudgetSpent(_) => headers.push(("x-should-retry", "false".into())),
            _ => {}
        }
        let (status, kind, body) = match self.protocol {
            Protocol::Json => {
                let error = json!({ "code": code, "message": message, "rule": refusal.rule(), "request_id": id });
                (
                    status,
                    "application/json",
                    format!("{}\n", json!({ "error": error })),
                )
            }
            Protocol::Git => (
                status,
                "text/plain; charset=utf-8",
                format!("{message} ({code}, request {id})\n"),
            ),
            Protocol::Grpc => {
                const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
                let message = format!("{message} ({code}, request {id})");
                headers.push(("grpc-status", grpc_status(refusal.status()).to_string()));
                headers.push((
                    "grpc-message",
                    utf8_percent_encode(&message, ESCAPED).to_string(),
                ));
                (StatusCode::OK, "application/grpc", String::new())
            }
        };
        let mut reply = Response::new(body);
        *reply.status_mut() = status;
        reply
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        let headers = headers.into_iter().filter_map(|(name, value)| {
            Some((HeaderName::from_static(name), value.try_into().ok()?))
        });
        reply
            .headers_mut()
            .extend::<Vec<(_, HeaderValue)>>(headers.collect());
        reply
    }
}

pub fn plain(refusal: &Refusal, id: Id) -> Response<Content> {
    PLAIN.refuse(refusal, id)
}

/// A whole HTTP/1.1 reply, for a connection on which hyper has no request to answer.
pub fn on_the_wire(refusal: &Refusal, id: Id) -> Vec<u8> {
    let (head, body) = PLAIN.reply(refusal, id).into_parts();
    let mut text = format!("HTTP/1.1 {}\r\n", head.status);
    for (name, value) in &head.headers {
        text += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    text += &format!(
        "content-length: {}\r\nconnection: close\r\n\r\n{body}",
        body.len()
    );
    text.into()
}

fn grpc_status(status: StatusCode) -> u8 {
    match status.as_u16() {
        400 | 421 => 3,       // INVALID_ARGUMENT
        504 => 4,             // DEADLINE_EXCEEDED
        403 => 7,             // PERMISSION_DENIED
        413 | 429 | 431 => 8, // RESOURCE_EXHAUSTED
        407 => 16,            // UNAUTHENTICATED
        _ => 14,              // UNAVAILABLE
    }
}
