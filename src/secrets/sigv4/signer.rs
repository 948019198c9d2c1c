//! Computes the signatures of a request, and of its body's chunks and trailer.

use std::time::SystemTime;

use aws_lc_rs::{digest, hmac};
use http::header::{AUTHORIZATION, HOST};
use http::request::Parts;
use http::{HeaderName, HeaderValue};
use secrecy::zeroize::Zeroizing;

use super::canonical::CanonicalRequest;
use super::{AwsKeys, is_s3};
use crate::common::Refusal;

pub const CONTENT_SHA256: &str = "x-amz-content-sha256";
const ALGORITHM: &str = "AWS4-HMAC-SHA256";

pub struct RequestSigner<'a> {
    keys: &'a AwsKeys,
    is_s3: bool,
    scoped: ScopedKey,
}

/// A signing key for one day, region and service.
struct ScopedKey {
    key: hmac::Key,
    time: String,
    scope: String,
}

/// Each signature in a body covers the one before it, back to the request's.
pub struct ChunkSigner {
    scoped: ScopedKey,
    previous: String,
}

impl<'a> RequestSigner<'a> {
    #[expect(clippy::disallowed_methods, reason = "derives the signing key")]
    pub fn new(keys: &'a AwsKeys, service: &str, region: &str, now: SystemTime) -> Self {
        let time = humantime::format_rfc3339_seconds(now).to_string();
        let time = time.replace(['-', ':'], "");
        let (day, _) = time.split_once('T').unwrap_or_default();
        let scope = [day, region, service, "aws4_request"];
        let root = Zeroizing::new(["AWS4", keys.secret_access_key.expose()].concat());
        let key_of = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
        let key = scope.iter().fold(key_of(root.as_bytes()), |key, part| {
            key_of(hmac::sign(&key, part.as_bytes()).as_ref())
        });
        let scope = scope.join("/");
        Self {
            keys,
            is_s3: is_s3(service),
            scoped: ScopedKey { key, time, scope },
        }
    }

    /// Sets every header that belongs to the signature, and returns the signature.
    #[expect(clippy::disallowed_methods, reason = "sends the session token")]
    pub fn sign(&self, head: &mut Parts, host: &str, hash: &str) -> Result<String, Refusal> {
        let name = HeaderName::from_static;
        let headers = &mut head.headers;
        headers.insert(HOST, value(host)?);
        headers.insert(name("x-amz-date"), value(&self.scoped.time)?);
        headers.insert(name(CONTENT_SHA256), value(hash)?);
        match &self.keys.session_token {
            Some(token) => headers.insert(name("x-amz-security-token"), sensitive(token.expose())?),
            None => headers.remove("x-amz-security-token"),
        };
        let canonical = CanonicalRequest::of(head, self.is_s3, hash)?;
        let signature = self.scoped.sign("", &[&sha256(&canonical.text)]);
        let authorization = format!(
            "{ALGORITHM} Credential={}/{}, SignedHeaders={}, Signature={signature}",
            self.keys.access_key_id, self.scoped.scope, canonical.signed_headers,
        );
        (head.headers).insert(AUTHORIZATION, sensitive(&authorization)?);
        Ok(signature)
    }

    pub fn into_chunk_signer(self, request_signature: String) -> ChunkSigner {
        ChunkSigner {
            scoped: self.scoped,
            previous: request_signature,
        }
    }
}

impl ChunkSigner {
    pub fn chunk(&mut self, data: &[u8]) -> &str {
        let lines = [&*self.previous, &sha256(b""), &sha256(data)];
        self.previous = self.scoped.sign("-PAYLOAD", &lines);
        &self.previous
    }

    /// `fields` are the trailer's `name:value` lines, each ended by a line feed.
    pub fn trailer(&self, fields: &[u8]) -> String {
        (self.scoped).sign("-TRAILER", &[&self.previous, &sha256(fields)])
    }
}

impl ScopedKey {
    fn sign(&self, kind: &str, lines: &[&str]) -> String {
        let Self { key, time, scope } = self;
        let text = format!("{ALGORITHM}{kind}\n{time}\n{scope}\n{}", lines.join("\n"));
        hex::encode(hmac::sign(key, text.as_bytes()))
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

fn sensitive(text: &str) -> Result<HeaderValue, Refusal> {
    let mut value = value(text)?;
    value.set_sensitive(true);
    Ok(value)
}

fn value(text: &str) -> Result<HeaderValue, Refusal> {
    let why = "the gateway's AWS keys or region hold a control character";
    HeaderValue::try_from(text).map_err(|_| Refusal::UpstreamFailed(why.into()))
}
