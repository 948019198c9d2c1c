//! Logs in to a server. The password is used for SCRAM (RFC 5802) and for nothing else, whatever
//! the server asks for.

use std::io;

use aws_lc_rs::digest::{self, SHA256, SHA384, SHA512};
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use x509_parser::signature_algorithm::SignatureAlgorithm;

use super::connection::MessageStream;
use crate::common::Secret;
use crate::protocols::postgres::CancelKey;
use crate::protocols::postgres::message::{self, HEADER, error_field, take_string, take_u32};

/// The most that a server may send between the login and its first ReadyForQuery.
const MAX_GREETING: usize = 64 * 1024;

/// The details, for the operator.
#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error("the login broke off: {0}")]
    Io(#[from] io::Error),
    #[error("the server refused the login with SQLSTATE {sqlstate}: {text}")]
    Refused { sqlstate: String, text: String },
    #[error(
        "the server does not ask for SCRAM-SHA-256; set `password_encryption` and the method in \
         pg_hba.conf to scram-sha-256"
    )]
    NoScram,
    #[error("the server did not prove that it knows the password")]
    NoProof,
    #[error("the server sent a message that has no place in a login")]
    Unexpected,
}

/// What the server sends from its AuthenticationOk to its first ReadyForQuery or error.
#[derive(Default)]
pub struct StartupResponse {
    /// Not yet masked, and with zeros in place of the server's cancel key.
    pub bytes: Vec<u8>,
    /// The server's key, and the position in `bytes` of the four bytes that stand for its secret.
    pub key: Option<(CancelKey, usize)>,
}

/// `certificate` is the server's, if the connection has TLS.
pub async fn log_in(
    stream: &mut MessageStream,
    startup: &[u8],
    password: &Secret,
    certificate: Option<&[u8]>,
) -> Result<StartupResponse, LoginError> {
    stream.send(startup).await?;
    match authentication(stream).await? {
        // `trust` or `cert`. TLS has shown who the server is, and the password stays unused.
        (message::AUTH_OK, _) if certificate.is_some() => {}
        (message::AUTH_SASL, offered) => scram(stream, &offered, password, certificate).await?,
        _ => return Err(LoginError::NoScram),
    }
    let mut greeting = StartupResponse::default();
    while greeting.bytes.len() < MAX_GREETING {
        let (tag, mut body) = stream.receive().await?;
        match tag {
            b'K' => {
                let key = CancelKey::parse(&body).ok_or(LoginError::Unexpected)?;
                body = [key.process.to_be_bytes(), [0; 4]].concat();
                greeting.key = Some((key, greeting.bytes.len() + HEADER + 4));
            }
            b'S' | b'N' | b'E' | b'Z' => {}
            _ => break,
        }
        greeting.bytes.extend(message::encode(tag, &body));
        if matches!(tag, b'E' | b'Z') {
            return Ok(greeting);
        }
    }
    Err(LoginError::Unexpected)
}

async fn scram(
    stream: &mut MessageStream,
    mut offered: &[u8],
    password: &Secret,
    certificate: Option<&[u8]>,
) -> Result<(), LoginError> {
    let offered = Vec::from_iter(std::iter::from_fn(|| take_string(&mut offered)));
    let offers = |mechanism: &str| offered.contains(&mechanism.as_bytes());
    let (mechanism, binding) = match certificate.and_then(end_point_hash) {
        Some(hash) if offers(SCRAM_SHA_256_PLUS) => (
            SCRAM_SHA_256_PLUS,
            ChannelBinding::tls_server_end_point(hash),
        ),
        _ if !offers(SCRAM_SHA_256) => return Err(LoginError::NoScram),
        // This tells the server that we could bind, so it notices if its offer was removed.
        Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
        None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
    };
    #[expect(clippy::disallowed_methods, reason = "proved, and never sent")]
    let mut scram = ScramSha256::new(password.expose().as_bytes(), binding);
    let length = (scram.message().len() as u32).to_be_bytes();
    let first = [mechanism.as_bytes(), b"\0", &length, scram.message()].concat();
    stream.send(&message::encode(b'p', &first)).await?;

    let (message::AUTH_SASL_CONTINUE, challenge) = authentication(stream).await? else {
        return Err(LoginError::NoProof);
    };
    // Key derivation takes milliseconds.
    let derived = tokio::task::spawn_blocking(move || scram.update(&challenge).map(|()| scram));
    let mut scram = derived.await.map_err(io::Error::other)??;
    stream.send(&message::encode(b'p', scram.message())).await?;

    match authentication(stream).await? {
        (message::AUTH_SASL_FINAL, proof) if scram.finish(&proof).is_ok() => {}
        _ => return Err(LoginError::NoProof),
    }
    match authentication(stream).await? {
        (message::AUTH_OK, _) => Ok(()),
        _ => Err(LoginError::Unexpected),
    }
}

/// The code and the data of the next Authentication message.
async fn authentication(stream: &mut MessageStream) -> Result<(u32, Vec<u8>), LoginError> {
    let (tag, body) = stream.receive().await?;
    let mut rest = body.as_slice();
    let field = |code| String::from_utf8_lossy(error_field(&body, code).unwrap_or_default());
    match (tag, take_u32(&mut rest)) {
        (b'R', Some(code)) => Ok((code, rest.to_vec())),
        (b'E', _) => Err(LoginError::Refused {
            sqlstate: field(b'C').into_owned(),
            text: field(b'M').into_owned(),
        }),
        _ => Err(LoginError::Unexpected),
    }
}

/// `tls-server-end-point` (RFC 5929 §4.1): the certificate's hash, by the function of its signature.
/// `None` for a signature that names none, such as Ed25519.
fn end_point_hash(certificate: &[u8]) -> Option<Vec<u8>> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let signature = &parsed.signature_algorithm;
    let oid = match SignatureAlgorithm::try_from(signature) {
        Ok(SignatureAlgorithm::RSASSA_PSS(pss)) => pss.hash_algorithm_oid().to_id_string(),
        _ => signature.algorithm.to_id_string(),
    };
    // With RSA, with ECDSA, and alone.
    let algorithm = match oid.as_str() {
        "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" | "2.16.840.1.101.3.4.2.1" => &SHA256,
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" | "2.16.840.1.101.3.4.2.2" => &SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" | "2.16.840.1.101.3.4.2.3" => &SHA512,
        _ => return None,
    };
    Some(digest::digest(algorithm, certificate).as_ref().to_vec())
}
