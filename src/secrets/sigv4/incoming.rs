//! Determines how a client signed its request, and refuses the forms that cannot be re-signed.

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, Method};

use super::is_s3;
use super::signer::CONTENT_SHA256;
use crate::common::Refusal;

pub const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
const UNSIGNED_CHUNKS: &str = "STREAMING-UNSIGNED-PAYLOAD-TRAILER";
pub const SIGNED_CHUNKS: &str = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD";
pub const SIGNED_CHUNKS_AND_TRAILER: &str = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER";
const SIGNED_EVENTS: &str = "STREAMING-AWS4-HMAC-SHA256-EVENTS";

const PRESIGNING: [&str; 7] = [
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-signedheaders",
    "x-amz-security-token",
    "x-amz-signature",
];

/// Signature Version 2, which boto3 still presigns with in older regions. Without the first name,
/// the others are ordinary parameters.
const OLD_PRESIGNING: [&str; 5] = [
    "awsaccesskeyid",
    "signature",
    "expires",
    "signatureversion",
    "signaturemethod",
];

/// How `X-Amz-Content-Sha256` describes the body.
pub enum PayloadSigning {
    Undeclared,
    /// A digest that the origin checks, or an unsigned-payload marker. The body passes unchanged.
    Declared(String),
    SignedChunks {
        trailer: bool,
    },
}

impl PayloadSigning {
    pub fn of(headers: &HeaderMap) -> Result<Self, Refusal> {
        let mut values = headers.get_all(CONTENT_SHA256).iter();
        let Some(value) = values.next() else {
            return Ok(Self::Undeclared);
        };
        if values.next().is_some() {
            let why = "it has more than one X-Amz-Content-Sha256 header";
            return Err(Refusal::bad_request(why));
        }
        let value = value.to_str().unwrap_or_default();
        let is_digest = value.len() == 64 && value.bytes().all(|byte| byte.is_ascii_hexdigit());
        match value {
            SIGNED_CHUNKS => Ok(Self::SignedChunks { trailer: false }),
            SIGNED_CHUNKS_AND_TRAILER => Ok(Self::SignedChunks { trailer: true }),
            UNSIGNED | UNSIGNED_CHUNKS => Ok(Self::Declared(value.to_owned())),
            _ if is_digest => Ok(Self::Declared(value.to_owned())),
            _ => Err(Refusal::bad_request(
                "its X-Amz-Content-Sha256 is neither a SHA-256 digest nor a form that the \
                 gateway can sign",
            )),
        }
    }
}

pub fn refuse_unsignable(head: &Parts, host: &str, service: &str) -> Result<(), Refusal> {
    let query = head.uri.query().unwrap_or_default();
    let has = |name| {
        head.headers.contains_key(name) || query.split('&').any(|pair| is_named(pair, &[name]))
    };
    let starts = |name: &str, prefix: &str| {
        let values = head.headers.get_all(name).into_iter();
        (values.filter_map(|value| value.as_bytes().get(..prefix.len())))
            .any(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    };
    let why = if has("x-amz-region-set") || starts(CONTENT_SHA256, "STREAMING-AWS4-ECDSA") {
        "it is signed with SigV4a, which the gateway cannot re-sign; use a regional endpoint"
    } else if has("x-amz-s3session-token")
        || service == "s3express"
        || (host.contains(".s3express-") && host.contains(".amazonaws.com"))
    {
        // Its CreateSession call would hand the sandbox real keys.
        "it is for S3 Express, whose sessions the gateway cannot re-sign; use a general purpose \
         bucket"
    } else if starts(CONTENT_SHA256, SIGNED_EVENTS)
        || starts(CONTENT_TYPE.as_str(), "application/vnd.amazon.eventstream")
    {
        "its body is a signed event stream, which the gateway cannot re-sign"
    } else if is_s3(service)
        && head.method == Method::POST
        && starts(CONTENT_TYPE.as_str(), "multipart/form-data")
    {
        "it is an S3 form upload, whose credentials and object key are in the body; upload with PUT"
    } else if is_s3(service) && query.split('&').any(stands_for_header) {
        "its query sets an ACL, a grant or a copy source, which rules look for in headers; send it \
         as a header"
    } else {
        return Ok(());
    };
    Err(Refusal::bad_request(why))
}

/// A presigned URL becomes an ordinary request, so that it cannot act under a stranger's key.
pub fn drop_presigning(head: &mut Parts) -> Result<(), Refusal> {
    let Some(query) = head.uri.query() else {
        return Ok(());
    };
    let is_old = (query.split('&')).any(|pair| is_named(pair, &["awsaccesskeyid"]));
    let is_presigning =
        |pair: &str| is_named(pair, &PRESIGNING) || (is_old && is_named(pair, &OLD_PRESIGNING));
    let kept = Vec::from_iter(query.split('&').filter(|pair| !is_presigning(pair))).join("&");
    if kept.contains(';') {
        let why = "its query holds a `;`, which servers sign in different ways; write `%3B`";
        return Err(Refusal::bad_request(why));
    }
    if kept != query {
        let mark = if kept.is_empty() { "" } else { "?" };
        head.uri = (format!("{}{mark}{kept}", head.uri.path()).try_into())
            .map_err(|_| Refusal::bad_request("its query is malformed"))?;
    }
    Ok(())
}

/// S3 reads such parameters as if they were headers.
fn stands_for_header(pair: &str) -> bool {
    form_urlencoded::parse(pair.as_bytes()).any(|(name, _)| {
        let name = name.to_ascii_lowercase();
        name.starts_with("x-amz-grant-") || matches!(&*name, "x-amz-acl" | "x-amz-copy-source")
    })
}

fn is_named(pair: &str, names: &[&str]) -> bool {
    form_urlencoded::parse(pair.as_bytes())
        .any(|(sent, _)| names.iter().any(|name| sent.eq_ignore_ascii_case(name)))
}
