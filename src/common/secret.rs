//! The type that holds a secret value: never printed, and zeroed when the last clone is dropped.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use secrecy::{ExposeSecret, SecretString};

#[derive(Clone)]
pub struct Secret(Arc<SecretString>);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(Arc::new(value.into().into()))
    }

    /// The value itself. Clippy bans this call, so each use carries an `expect` that says why.
    #[expect(clippy::disallowed_methods, reason = "the only accessor of the value")]
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PartialEq for Secret {
    #[expect(clippy::disallowed_methods, reason = "compared in constant time")]
    fn eq(&self, other: &Self) -> bool {
        verify_slices_are_equal(self.expose().as_bytes(), other.expose().as_bytes()).is_ok()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[secret]")
    }
}
