//! The store's records of shared access tokens, of the processes that read them, and of their
//! acknowledgements.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::secrets::lease::fetched::Validity;
use crate::secrets::lease::gate::MAX_DRAIN;
use crate::store::{MergeRule, Store, StoreError};

/// The key is `GRANT/VARIANT`.
pub const KIND: &str = "access_token";
const READER_KIND: &str = "access_token_reader";
const ACK_KIND: &str = "access_token_ack";

pub const READER_TTL: Duration = Duration::from_secs(300);
const ACK_TTL: Duration = Duration::from_secs(30);
const ACK_TIMEOUT: Duration = MAX_DRAIN.saturating_add(Duration::from_secs(1));
const ACK_POLL_INTERVAL: Duration = Duration::from_millis(15);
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
        let pause = format!("{:032x}", fastrand::u128(..));
        self.pause = Some(pause.clone());
        store.put(KIND, key, self, Some(self.keep_until())).await?;
        let acknowledged = timeout(ACK_TIMEOUT, wait_for_acks(store, &pause)).await;
        acknowledged.unwrap_or_else(|_| {
            tracing::warn!("an access token is replaced without a replica that does not answer");
            Ok(())
        })
    }

    pub async fn resume(&mut self, store: &Store, key: &str) -> Result<(), StoreError> {
        self.pause = None;
        store.put(KIND, key, self, Some(self.keep_until())).await
    }

    /// Deletes every access token of a grant.
    pub async fn delete_all(store: &Store, grant_id: &str) -> Result<(), StoreError> {
        for entry in store.list::<Self>(KIND).await? {
            if grant_of(&entry.key) == grant_id {
                store.delete(KIND, &entry.key).await?;
            }
        }
        Ok(())
    }
}

pub fn grant_of(key: &str) -> &str {
    key.split_once('/').map_or(key, |(grant_id, _)| grant_id)
}

/// A process registers before it reads any token, so a writer that misses it has been read by it.
pub async fn register_reader(store: &Store) -> Result<(), StoreError> {
    let expires = Some(SystemTime::now() + READER_TTL);
    store.put(READER_KIND, store.owner(), &true, expires).await
}

pub async fn unregister_reader(store: &Store) -> Result<(), StoreError> {
    store.delete(READER_KIND, store.owner()).await.map(drop)
}

pub async fn acknowledge(store: &Store, pause: &str) -> Result<(), StoreError> {
    let (key, expires) = (ack_key(pause, store.owner()), SystemTime::now() + ACK_TTL);
    store.put(ACK_KIND, &key, &true, Some(expires)).await
}

async fn wait_for_acks(store: &Store, pause: &str) -> Result<(), StoreError> {
    for reader in store.list::<bool>(READER_KIND).await? {
        let (reader, ack) = (&reader.key, ack_key(pause, &reader.key));
        while reader != store.owner()
            && store.get::<bool>(ACK_KIND, &ack).await?.is_none()
            && store.get::<bool>(READER_KIND, reader).await?.is_some()
            && store.is_running(reader).await?
        {
            sleep(ACK_POLL_INTERVAL).await;
        }
    }
    Ok(())
}

fn ack_key(pause: &str, reader: &str) -> String {
    format!("{pause}/{reader}")
}
