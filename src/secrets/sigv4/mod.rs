//! AWS Signature Version 4: re-signs a sandbox's request with the real keys. See `docs/aws.md`.
//!
//! Nothing of the client's signature is read or kept. Service and region come from the policy, and
//! the time from our clock.

mod canonical;
mod chunks;
mod incoming;
mod signer;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

use http::Request;
use http_body::Body as _;

pub(super) use signer::{RequestSigner, sha256};

use super::lease::{FieldMasking, LeaseField, LeaseFields};
use crate::common::body::buffer;
use crate::common::{BODY_LIMIT, Body, Refusal, Secret, Target};
use chunks::ResignedChunks;
use incoming::PayloadSigning;

const ACCESS_KEY_ID: &str = "access_key_id";
const SECRET_ACCESS_KEY: &str = "secret_access_key";
const SESSION_TOKEN: &str = "session_token";

#[derive(Clone, Debug, PartialEq)]
pub struct AwsKeys {
    /// Not a secret: AWS shows it in ordinary responses.
    pub access_key_id: String,
    pub secret_access_key: Secret,
    pub session_token: Option<Secret>,
}

/// Returns the signed request. Nothing that is signed may change afterwards. `owner` is the id of
/// the sandbox that is charged for a buffered body.
pub async fn resign(
    request: Request<Body>,
    target: &Target,
    keys: &AwsKeys,
    service: &str,
    region: &str,
    owner: &str,
) -> Result<Request<Body>, Refusal> {
    let (mut head, mut body) = request.into_parts();
    incoming::refuse_unsignable(&head, target.origin().host.as_str(), service)?;
    incoming::drop_presigning(&mut head)?;
    let payload = PayloadSigning::of(&head.headers)?;
    let hash = match &payload {
        PayloadSigning::Declared(hash) => hash.clone(),
        PayloadSigning::SignedChunks { trailer: false } => incoming::SIGNED_CHUNKS.to_owned(),
        PayloadSigning::SignedChunks { trailer: true } => {
            incoming::SIGNED_CHUNKS_AND_TRAILER.to_owned()
        }
        PayloadSigning::Undeclared if body.is_end_stream() => sha256(b""),
        // As with a presigned URL. An object may be far too large to buffer.
        PayloadSigning::Undeclared if is_s3(service) => incoming::UNSIGNED.to_owned(),
        PayloadSigning::Undeclared => {
            let whole = buffer::read(body, BODY_LIMIT, owner).await?;
            let hash = sha256(whole.bytes());
            body = whole.into_body();
            hash
        }
    };
    let signer = RequestSigner::new(keys, service, region, SystemTime::now());
    let signature = signer.sign(&mut head, &target.origin().authority(), &hash)?;
    if let PayloadSigning::SignedChunks { trailer } = payload {
        let signer = signer.into_chunk_signer(signature);
        body = Body::new(ResignedChunks::begin(body, signer, trailer).await?);
    }
    Ok(Request::from_parts(head, body))
}

/// These services have their own rules for paths and payloads.
fn is_s3(service: &str) -> bool {
    matches!(service, "s3" | "s3-object-lambda" | "s3-outposts")
}

impl AwsKeys {
    #[expect(clippy::disallowed_methods, reason = "a key's id is not secret")]
    pub(super) fn from_fields(fields: &LeaseFields) -> Option<Self> {
        Some(Self {
            access_key_id: fields.get(ACCESS_KEY_ID)?.expose().into(),
            secret_access_key: fields.get(SECRET_ACCESS_KEY)?.clone(),
            session_token: fields.get(SESSION_TOKEN).cloned(),
        })
    }
}

impl From<AwsKeys> for LeaseFields {
    fn from(keys: AwsKeys) -> Self {
        use FieldMasking::{Masked, MaskedWithHexDump, Public};
        let id = LeaseField::new(ACCESS_KEY_ID, Secret::new(keys.access_key_id), Public);
        // When S3 rejects a signature it quotes the session token twice, once as a hex dump.
        let token = |token| LeaseField::new(SESSION_TOKEN, token, MaskedWithHexDump);
        Self {
            primary: LeaseField::new(SECRET_ACCESS_KEY, keys.secret_access_key, Masked),
            others: Vec::from_iter([id].into_iter().chain(keys.session_token.map(token))),
        }
    }
}
