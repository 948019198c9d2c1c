//! The record of a stored value, and which record a policy gets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::secrets::binding::{StoreBinding, StoredKind};
use crate::secrets::lease::SecretUnset;
use crate::store::StoreEntry;

pub type StoredEntry = StoreEntry<StoredRecord>;

/// A released format: add fields, never rename them.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredRecord {
    pub name: Arc<str>,
    pub kind: StoredKind,
    pub policy: Option<String>,
    pub destinations: BTreeSet<String>,
    pub set_at: SystemTime,
    /// When a login can give no more tokens, if that is known.
    pub expires_at: Option<SystemTime>,
    /// `None` marks a removal, so that another project's value does not take the place of this one.
    pub(super) sealed: Option<String>,
}

impl StoredRecord {
    pub fn has_value(&self) -> bool {
        self.sealed.is_some()
    }

    pub fn is_expired(&self) -> bool {
        self.expires_at.is_some_and(|end| end <= SystemTime::now())
    }

    /// Authenticated with the value, so that editing the record cannot redirect it.
    pub(super) fn context(&self) -> String {
        json!([super::KIND, self.name, self.kind, self.destinations]).to_string()
    }

    pub(super) fn is_named(&self, binding: &StoreBinding) -> bool {
        self.name == binding.name && self.kind == binding.kind
    }

    fn serves(&self, binding: &StoreBinding) -> bool {
        let wanted = &binding.destinations;
        self.has_value() && !wanted.is_empty() && wanted.is_subset(&self.destinations)
    }
}

/// The record under `own_key` decides. Without one, the policy gets the value of the only other
/// project that stored it for all of these destinations.
pub fn select(
    mut entries: Vec<StoredEntry>,
    own_key: &str,
    binding: &StoreBinding,
) -> Result<StoredEntry, SecretUnset> {
    entries.retain(|entry| entry.value.is_named(binding));
    if entries.iter().any(|entry| entry.key == own_key) {
        entries.retain(|entry| entry.key == own_key);
    }
    let is_stored = entries.iter().any(|entry| entry.value.has_value());
    entries.retain(|entry| entry.value.serves(binding));
    let why = match (entries.pop(), entries.is_empty()) {
        (Some(entry), true) => return Ok(entry),
        (Some(_), false) => "has a value in several other projects, and none in this one",
        (None, _) if is_stored => "was stored for other hosts or settings than this policy's",
        (None, _) if binding.kind == StoredKind::Login => "has no login yet",
        (None, _) => "is not set",
    };
    Err(unset(binding, why))
}

pub fn unset(binding: &StoreBinding, why: &'static str) -> SecretUnset {
    SecretUnset {
        name: binding.name.clone(),
        why,
        command: binding.command(),
    }
}
