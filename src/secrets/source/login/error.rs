//! The failure of a login that is neither the server's fault nor the policy's.

/// The login was declined or abandoned, or its answer is not to be believed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoginRefused(pub String);
