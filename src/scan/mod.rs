//! Searches streams for secrets: masking in responses, and the leak guard on requests.

mod framing;
pub mod inflate;
pub mod leak;
pub mod mask;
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
}

impl ScanError {
    fn body(error: impl Into<BoxError>) -> Self {
        Self::Body(error.into())
    }
}
