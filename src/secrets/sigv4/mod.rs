//! AWS Signature Version 4: signing a sandbox's request afresh with the real keys, and the
//! gateway's own calls to STS and Secrets Manager. `docs/aws.md` has the rules.
//!
//! Nothing of the client's signature is read or kept. Service and region come from the policy, and
//! the time from our clock.

mod canonical;
mod chunks;
mod endpoint;
mod forms;
pub mod secrets_manager;
mod signer;
pub mod sts;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

use http::Request;
use http_body::Body as _;

pub use endpoint::{Endpoint, Error, default_url};

use crate::common::body::BODY_LIMIT;
use crate::common::body::Body;
use crate::common::body::buffer;
use crate::common::refusal::Refusal;
use crate::common::secret::Secret;
use crate::common::target::Target;
use chunks::Chunks;
use forms::Payload;
use signer::{Signer, sha256};

#[derive(Clone, Debug, PartialEq)]
pub struct Keys {
    /// A name, not a secret: AWS shows it in ordinary replies.
    pub access_key_id: String,
    pub secret_access_key: Secret,
    pub session_token: Option<Secret>,
}

/// The request as it must go to the target's origin. Nothing signed may change afterwards.
/// `owner` is the sandbox's id, to which a body that must be held is charged.
pub async fn resign(
    request: Request<Body>,
    target: &Target,
    keys: &Keys,
    service: &str,
    region: &str,
    owner: &str,
) -> Result<Request<Body>, Refusal> {
    let (mut head, mut body) = request.into_parts();
    forms::refuse_unsignable(&head, target.origin().host.as_str(), service)?;
    forms::drop_presigning(&mut head)?;
    let payload = Payload::of(&head.headers)?;
    let hash = match &payload {
        Payload::Declared(hash) => hash.clone(),
        Payload::SignedChunks { trailer: false } => forms::SIGNED_CHUNKS.to_owned(),
        Payload::SignedChunks { trailer: true } => forms::SIGNED_CHUNKS_AND_TRAILER.to_owned(),
        Payload::Undeclared if body.is_end_stream() => sha256(b""),
        // As with a presigned URL. An object may be far too large to hold.
        Payload::Undeclared if is_s3(service) => forms::UNSIGNED.to_owned(),
        Payload::Undeclared => {
            let whole = buffer::read(body, BODY_LIMIT, owner).await?;
            let hash = sha256(whole.bytes());
            body = whole.into_body();
            hash
        }
    };
    let signer = Signer::new(keys, service, region, SystemTime::now());
    let signature = signer.sign(&mut head, &target.origin().authority(), &hash)?;
    if let Payload::SignedChunks { trailer } = payload {
        body = Body::new(Chunks::begin(body, signer.chain(signature), trailer).await?);
    }
    Ok(Request::from_parts(head, body))
}

/// These services have their own rules for paths and payloads.
fn is_s3(service: &str) -> bool {
    matches!(service, "s3" | "s3-object-lambda" | "s3-outposts")
}

impl Keys {
    /// Everything to mask in replies. When S3 rejects a signature it quotes the session token
    /// twice, the second time as hex bytes with spaces between them.
    #[expect(clippy::disallowed_methods, reason = "spelled out for masking")]
    pub fn echoes(&self) -> Vec<Secret> {
        /// Keeps the hex of a long token within what can be masked.
        const MAX_PIECE: usize = 1024;

        let mut echoes = vec![self.secret_access_key.clone()];
        if let Some(token) = &self.session_token {
            echoes.push(token.clone());
            let token = token.expose().as_bytes();
            let pieces = token.len() / MAX_PIECE + 1;
            echoes.extend(token.chunks(token.len() / pieces + 1).map(|piece| {
                let bytes: Vec<_> = piece.iter().map(|byte| hex::encode([*byte])).collect();
                Secret::new(bytes.join(" "))
            }));
        }
        echoes
    }
}
