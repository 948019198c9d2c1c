//! Why a stream could not be searched or masked.

use crate::common::BoxError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the reply broke off: {0}")]
    Body(#[source] BoxError),
    #[error("a compressed reply holds a secret and cannot be rewritten")]
    Echo,
    #[error("the reply cannot be searched for secrets: {0}")]
    Unreadable(&'static str),
}
impl Error {
    pub(super) fn body(error: impl Into<BoxError>) -> Self {
        Self::Body(error.into())
    }
}
