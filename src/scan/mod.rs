//! Searches streams for secrets: masking in responses, and the leak guard on requests.

mod framing;
pub mod inflate;
pub mod leak;
pub mod mask;
pub mod pack;
mod queue;
mod websocket;

use crate::common::BoxError;

/// Why a stream could not be searched or masked.
#[derive(Debug, thiserror::Error)]
pub enum ScanError {
    #[error("the reply broke off: {0}")]
    Body(#[source] BoxError),
    #[error("a compressed reply holds a secret and cannot be rewritten")]
    Echo,
    #[error("the reply cannot be searched for secrets: {0}")]
    Unreadable(&'static str),
    /// With the header's value, which may hold a secret.
    #[error("the reply cannot be searched for secrets: its Content-Encoding is `{0}`")]
    UnknownCoding(String),
    #[error("too many compressed streams are being decoded at once")]
    NoMemory,
}

impl ScanError {
    /// The failure of an inner body, which may be that of its decoder.
    fn body(error: impl Into<BoxError>) -> Self {
        let error: BoxError = error.into();
        error.downcast().map_or_else(Self::Body, |own| *own)
    }
}
