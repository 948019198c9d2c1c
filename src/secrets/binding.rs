//! What a stored value is bound to.

use std::collections::BTreeSet;
use std::path::PathBuf;

use std::sync::Arc;

/// How one policy uses a `stored` or `login` secret. The policy gets only a value that was stored
/// for every one of these destinations.
#[derive(Clone, Debug, PartialEq)]
pub struct StoreBinding {
    pub name: Arc<str>,
    pub kind: StoredKind,
    /// The policy file, which tells one project's value from another's.
    pub policy: Option<PathBuf>,
    /// Everywhere that the value, or anything made from it, can go. Each text is stored, so its
    /// wording is a released format.
    pub destinations: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StoredKind {
    Stored,
    Login,
}

impl StoreBinding {
    /// The command that gives the secret a value.
    pub fn command(&self) -> String {
        match self.kind {
            StoredKind::Stored => format!("keystile secret set {}", self.name),
            StoredKind::Login => format!("keystile login {}", self.name),
        }
    }
}
