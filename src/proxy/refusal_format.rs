//! Turns a refusal into a response, in a format that the client will show to its user.

use std::fmt::Display;

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;

use super::scope::OriginScope;
use crate::common::{Refusal, Target};
use crate::protocols::git::GitClient;
use crate::protocols::{self, Protocol};
use crate::telemetry::audit::RequestId;

#[derive(Clone, Copy)]
pub struct RefusalFormat {
    client: ClientKind,
    /// The client believes that it is talking to the origin, so it could not act on a 407.
    in_tunnel: bool,
}

#[derive(Clone, Copy)]
enum ClientKind {
    Generic,
    Grpc,
    Git(GitClient),
    /// The AWS SDKs read an error from XML, between these tags, for S3 and the APIs that take a form.
    AwsXml(&'static str, &'static str),
    /// Elsewhere they read top-level JSON keys.
    Aws,
}

impl ClientKind {
    fn detect(head: &Parts) -> Self {
        let header = |name, prefix: &[u8]| {
            (head.headers.get(name)).filter(|value| value.as_bytes().starts_with(prefix))
        };
        if header(CONTENT_TYPE, b"application/grpc").is_some() {
            return Self::Grpc;
        }
        if let Some(client) = GitClient::detect(head) {
            return Self::Git(client);
        }
        match header(AUTHORIZATION, b"AWS4-").map(HeaderValue::to_str) {
            Some(Ok(signature)) if signature.contains("/s3/aws4_request") => Self::AwsXml("", ""),
            Some(Ok(signature)) if signature.contains("/ec2/aws4_request") => {
                Self::AwsXml("<Response><Errors>", "</Errors></Response>")
            }
            Some(_) if header(CONTENT_TYPE, b"application/x-www-form-urlencoded").is_some() => {
                Self::AwsXml("<ErrorResponse>", "</ErrorResponse>")
            }
            Some(_) => Self::Aws,
            None => Self::Generic,
        }
    }
}

const JSON: &str = "application/json";

impl RefusalFormat {
    pub const PLAIN: Self = Self {
        client: ClientKind::Generic,
        in_tunnel: false,
    };

    pub fn of(head: &Parts, scope: &OriginScope) -> Self {
        Self {
            client: ClientKind::detect(head),
            in_tunnel: !matches!(scope, OriginScope::Proxy),
        }
    }

    /// For a request under rules of `protocol`, whose clients show only that protocol's errors.
    pub fn refuse_action(
        self,
        protocol: Option<Protocol>,
        target: &Target,
        body: &protocols::BufferedBody,
        refusal: &Refusal,
        id: RequestId,
    ) -> Response<Vec<u8>> {
        let (code, reason) = (refusal.code(), one_line(refusal, id));
        let Some(own) = protocol.and_then(|p| p.refusal(target, body, code, &reason)) else {
            return self.refuse(refusal, id);
        };
        let status = own.status.unwrap_or(self.status(refusal));
        self.wrap(refusal, status, own.content_type, own.bytes)
    }

    pub fn refuse(self, refusal: &Refusal, id: RequestId) -> Response<Vec<u8>> {
        let (code, status, line) = (refusal.code(), self.status(refusal), one_line(refusal, id));
        let mut error = json!({ "code": code, "message": refusal.message(), "rule": refusal.rule(), "request_id": id });
        if let (Some(approval), Some(error)) = (refusal.approval(), error.as_object_mut()) {
            error.insert("approval_id".into(), approval.into());
        }
        let (content_type, body) = match self.client {
            ClientKind::Generic => (JSON, json!({ "error": error }).to_string()),
            ClientKind::Aws => {
                let body = json!({ "__type": code, "message": line, "error": error });
                (JSON, body.to_string())
            }
            ClientKind::AwsXml(before, after) => {
                let message = quick_xml::escape::escape(&line);
                let xml = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
                ("application/xml", [before, &xml, after].concat())
            }
            ClientKind::Git(client) => client.error_body(line),
            ClientKind::Grpc => {
                const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
                let mut response =
                    self.wrap(refusal, StatusCode::OK, "application/grpc", Vec::new());
                let message = utf8_percent_encode(&line, ESCAPED);
                set(&mut response, "grpc-status", grpc_status(refusal.status()));
                set(&mut response, "grpc-message", message);
                return response;
            }
        };
        self.wrap(refusal, status, content_type, (body + "\n").into())
    }

    fn status(self, refusal: &Refusal) -> StatusCode {
        match refusal {
            Refusal::Unauthenticated(_) if self.in_tunnel => StatusCode::FORBIDDEN,
            _ => refusal.status(),
        }
    }

    /// Adds the headers that every refusal has.
    fn wrap(
        self,
        refusal: &Refusal,
        status: StatusCode,
        content_type: &str,
        body: Vec<u8>,
    ) -> Response<Vec<u8>> {
        let mut response = Response::new(body);
        *response.status_mut() = status;
        set(&mut response, "content-type", content_type);
        set(&mut response, "keystile-refusal", refusal.code());
        let proxy_status = format!("keystile; error={}", refusal.proxy_error());
        set(&mut response, "proxy-status", proxy_status);
        match refusal {
            Refusal::Unauthenticated(_) if !self.in_tunnel => {
                let challenge = r#"Basic realm="keystile""#;
                set(&mut response, "proxy-authenticate", challenge);
            }
            Refusal::RateLimited { retry_after, .. } => {
                let seconds = retry_after.as_millis().div_ceil(1000).max(1);
                set(&mut response, "retry-after", seconds);
            }
            _ if refusal.is_permanent() => {
                set(&mut response, "x-should-retry", false);
            }
            _ => {}
        }
        response
    }
}

fn set(response: &mut Response<Vec<u8>>, name: &'static str, value: impl Display) {
    if let Ok(value) = HeaderValue::try_from(value.to_string()) {
        response.headers_mut().insert(name, value);
    }
}

fn one_line(refusal: &Refusal, id: RequestId) -> String {
    format!("{} ({}, request {id})", refusal.message(), refusal.code())
}

/// A serialised HTTP/1.1 response, for a connection that has no readable request to answer.
pub fn http1_bytes(refusal: &Refusal, id: RequestId) -> Vec<u8> {
    let (head, body) = RefusalFormat::PLAIN.refuse(refusal, id).into_parts();
    let mut text = format!("HTTP/1.1 {}\r\n", head.status);
    for (name, value) in &head.headers {
        text += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    let length = body.len();
    text += &format!("content-length: {length}\r\nconnection: close\r\n\r\n");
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
