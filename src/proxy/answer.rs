//! A refusal as a reply, in a form that the caller's own protocol will show.

use std::fmt::Display;

use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;

use super::body::Content;
use super::scope::Scope;
use crate::common::refusal::Refusal;
use crate::common::target::Target;
use crate::policy;
use crate::protocols::{self, git, graphql, mcp};
use crate::telemetry::audit::Id;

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
    Lfs,
    /// The AWS SDKs take a message from XML for S3, and from the top of a JSON body elsewhere.
    S3,
    Aws,
}

const JSON: &str = "application/json";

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
        } else if starts(CONTENT_TYPE, "application/vnd.git-lfs") {
            Protocol::Lfs
        } else if starts(AUTHORIZATION, "AWS4-") {
            let signed = head
                .headers
                .get(AUTHORIZATION)
                .and_then(|value| value.to_str().ok());
            if signed.is_some_and(|value| value.contains("/s3/aws4_request")) {
                Protocol::S3
            } else {
                Protocol::Aws
            }
        } else {
            Protocol::Json
        };
        Self {
            protocol,
            in_tunnel: !matches!(scope, Scope::Proxy),
        }
    }

    pub fn refuse(self, refusal: &Refusal, id: Id) -> Response<Content> {
        self.reply(refusal, id).map(Content::of)
    }

    /// For a request under rules of `protocol`, whose clients show a refusal only in its own terms.
    pub fn refuse_action(
        self,
        protocol: Option<policy::Protocol>,
        target: &Target,
        body: &protocols::Body,
        refusal: &Refusal,
        id: Id,
    ) -> Response<Content> {
        let reason = one_line(refusal, id);
        let own = match protocol {
            Some(policy::Protocol::Git) => match git::read(target, body) {
                Ok(git::Git::Push(push)) => Some((
                    StatusCode::OK,
                    "application/x-git-receive-pack-result",
                    push.refusal(&reason),
                )),
                _ => None,
            },
            // The 2024 transport, known by this parameter, ignores the body of a POST's 200.
            Some(policy::Protocol::Mcp)
                if target.query().is_some_and(|query| {
                    ["sessionId=", "session_id="]
                        .iter()
                        .any(|name| query.contains(name))
                }) =>
            {
                None
            }
            Some(policy::Protocol::Mcp) => {
                let errors = mcp::read(target, body)
                    .ok()
                    .and_then(|mcp| mcp.refusal(&reason));
                errors.map(|errors| (StatusCode::OK, JSON, errors.into()))
            }
            Some(policy::Protocol::Graphql) => {
                let errors = graphql::refusal(refusal.code(), &reason);
                Some((
                    self.status(refusal),
                    "application/graphql-response+json",
                    errors.into(),
                ))
            }
            None => None,
        };
        match own {
            Some((status, kind, body)) => self.wrap(refusal, status, kind, body).map(Content::of),
            None => self.refuse(refusal, id),
        }
    }

    fn reply(self, refusal: &Refusal, id: Id) -> Response<Vec<u8>> {
        let (code, status, line) = (refusal.code(), self.status(refusal), one_line(refusal, id));
        let mut error = json!({ "code": code, "message": refusal.message(), "rule": refusal.rule(), "request_id": id });
        if let (Some(approval), Some(error)) = (refusal.approval(), error.as_object_mut()) {
            error.insert("approval_id".into(), approval.into());
        }
        let (status, kind, body) = match self.protocol {
            Protocol::Json => (status, JSON, json!({ "error": error }).to_string()),
            Protocol::Aws => (
                status,
                JSON,
                json!({ "__type": code, "message": line, "error": error }).to_string(),
            ),
            Protocol::S3 => {
                let message = quick_xml::escape::escape(&line);
                (
                    status,
                    "application/xml",
                    format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>"),
                )
            }
            Protocol::Lfs => (
                status,
                "application/vnd.git-lfs+json",
                json!({ "message": line }).to_string(),
            ),
            Protocol::Git => (status, "text/plain; charset=utf-8", line),
            Protocol::Grpc => {
                const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
                let mut reply = self.wrap(refusal, StatusCode::OK, "application/grpc", Vec::new());
                set(&mut reply, "grpc-status", grpc_status(refusal.status()));
                set(
                    &mut reply,
                    "grpc-message",
                    utf8_percent_encode(&line, ESCAPED),
                );
                return reply;
            }
        };
        self.wrap(refusal, status, kind, (body + "\n").into())
    }

    fn status(self, refusal: &Refusal) -> StatusCode {
        match refusal {
            Refusal::Unauthenticated(_) if self.in_tunnel => StatusCode::FORBIDDEN,
            _ => refusal.status(),
        }
    }

    /// Adds the headers that every form of a refusal has.
    fn wrap(
        self,
        refusal: &Refusal,
        status: StatusCode,
        kind: &str,
        body: Vec<u8>,
    ) -> Response<Vec<u8>> {
        let mut reply = Response::new(body);
        *reply.status_mut() = status;
        set(&mut reply, "content-type", kind);
        set(&mut reply, "keystile-refusal", refusal.code());
        set(
            &mut reply,
            "proxy-status",
            format_args!("keystile; error={}", refusal.proxy_error()),
        );
        match refusal {
            Refusal::Unauthenticated(_) if !self.in_tunnel => set(
                &mut reply,
                "proxy-authenticate",
                r#"Basic realm="keystile""#,
            ),
            Refusal::RateLimited { retry_after, .. } => set(
                &mut reply,
                "retry-after",
                retry_after.as_millis().div_ceil(1000).max(1),
            ),
            Refusal::BudgetSpent(_) | Refusal::SecretMissing(_) => {
                set(&mut reply, "x-should-retry", false);
            }
            _ => {}
        }
        reply
    }
}

fn set(reply: &mut Response<Vec<u8>>, name: &'static str, value: impl Display) {
    if let Ok(value) = HeaderValue::try_from(value.to_string()) {
        reply.headers_mut().insert(name, value);
    }
}

fn one_line(refusal: &Refusal, id: Id) -> String {
    format!("{} ({}, request {id})", refusal.message(), refusal.code())
}

pub fn plain(refusal: &Refusal, id: Id) -> Response<Content> {
    PLAIN.refuse(refusal, id)
}

/// A whole HTTP/1.1 reply, for a connection that has no readable request to answer.
pub fn on_the_wire(refusal: &Refusal, id: Id) -> Vec<u8> {
    let (head, body) = PLAIN.reply(refusal, id).into_parts();
    let mut text = format!("HTTP/1.1 {}\r\n", head.status);
    for (name, value) in &head.headers {
        text += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    text += &format!(
        "content-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    );
    [text.into(), body].concat()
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
