//! The store's record of a shared access token.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::ack;
use crate::common::Secret;
use crate::secrets::lease::fetched::Validity;
use crate::secrets::lease::seal::SealingKey;
use crate::store::{MergeRule, Store, StoreError};

/// The key is `GRANT/VARIANT`.
pub const KIND: &str = "access_token";
/// Allows for clock skew.
const KEEP_AFTER_EXPIRY: Duration = Duration::from_secs(300);
const KEEP_WITHOUT_EXPIRY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Serialize, Deserialize)]
pub struct AccessTokenRecord {
    /// Encrypted under the grant's key, and bound to the record's key.
    pub sealed: String,
    pub issued_at: SystemTime,
    pub validity: Validity,
    /// While set, no process sends the token. Each acknowledges this id once it has masked the
    /// token and drained its requests.
    pub pause: Option<String>,
    /// The last refresh failed, and took so long that requests should not wait for the next.
    pub is_provider_slow: bool,
}

/// After a loss of data, a stored token may be one that has since been replaced.
pub fn merge_access_tokens() -> MergeRule {
    MergeRule::discard(KIND)
}

impl AccessTokenRecord {
    /// Until when the token may be valid, and so is masked and kept in the store.
    pub fn keep_until(&self) -> SystemTime {
        match self.validity.expires_at {
            Some(ends) => ends + KEEP_AFTER_EXPIRY,
            None => self.validity.usable_until + KEEP_WITHOUT_EXPIRY,
        }
    }

    /// Writes the record as paused, and waits for every other process to acknowledge that.
    pub async fn pause(&mut self, store: &Store, key: &str) -> Result<(), StoreError> {
        let pause = ack::new_id();
        self.pause = Some(pause.clone());
        store.put(KIND, key, self, Some(self.keep_until())).await?;
        ack::wait_for_all(store, &pause).await.map(drop)
    }

    pub async fn resume(&mut self, store: &Store, key: &str) -> Result<(), StoreError> {
        self.pause = None;
        store.put(KIND, key, self, Some(self.keep_until())).await
    }

    pub async fn keys_of(store: &Store, grant_id: &str) -> Result<Vec<String>, StoreError> {
        let keys = store.list::<Self>(KIND).await?.into_iter().map(|it| it.key);
        Ok(keys.filter(|key| grant_of(key) == grant_id).collect())
    }

    pub async fn delete(store: &Store, key: &str) -> Result<(), StoreError> {
        store.erase(KIND, key).await
    }
}

/// Names a grant after its first refresh token, and reveals nothing about that.
pub fn grant_id(seed: &Secret) -> String {
    SealingKey::from_secret(seed).record_name("refresh_token")
}

pub fn grant_of(key: &str) -> &str {
    key.split_once('/').map_or(key, |(grant_id, _)| grant_id)
}
