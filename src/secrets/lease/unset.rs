//! The failure of a fetch that only the user can mend.

use std::sync::Arc;

use serde::Serialize;

/// The store has no usable value for a secret. The sandbox is shown this, so it names no host.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("the secret `{name}` {why}; run `{command}`")]
pub struct SecretUnset {
    pub name: Arc<str>,
    pub why: &'static str,
    pub command: String,
}
