//! Lets a process wait until every other process on the store has seen one of its records.

use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};

use crate::secrets::lease::gate::MAX_DRAIN;
use crate::store::{Store, StoreError};

const READER_KIND: &str = "token_reader";
const ACK_KIND: &str = "token_ack";

pub const READER_TTL: Duration = Duration::from_secs(300);
pub const ACK_TTL: Duration = Duration::from_secs(30);
const ACK_TIMEOUT: Duration = MAX_DRAIN.saturating_add(Duration::from_secs(1));
const POLL_INTERVAL: Duration = Duration::from_millis(15);

/// The id that a record carries, and that its readers acknowledge.
pub fn new_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// A process registers before it reads, so it sees the record of any writer that missed it.
pub async fn register_reader(store: &Store) -> Result<(), StoreError> {
    let expires = Some(SystemTime::now() + READER_TTL);
    store.put(READER_KIND, store.owner(), &true, expires).await
}

pub async fn unregister_reader(store: &Store) -> Result<(), StoreError> {
    store.delete(READER_KIND, store.owner()).await.map(drop)
}

pub async fn acknowledge(store: &Store, id: &str, is_readable: bool) -> Result<(), StoreError> {
    let (key, expires) = (ack_key(id, store.owner()), SystemTime::now() + ACK_TTL);
    store.put(ACK_KIND, &key, &is_readable, Some(expires)).await
}

/// Returns false if a process could not decrypt the record. One that hangs is not waited for.
pub async fn wait_for_all(store: &Store, id: &str) -> Result<bool, StoreError> {
    let acknowledged = timeout(ACK_TIMEOUT, async {
        for reader in store.list::<bool>(READER_KIND).await? {
            if reader.key != store.owner() && !wait_for(store, id, &reader.key).await? {
                return Ok(false);
            }
        }
        Ok(true)
    });
    acknowledged.await.unwrap_or_else(|_| {
        tracing::warn!("a replica does not answer, so a new token is used without waiting for it");
        Ok(true)
    })
}

async fn wait_for(store: &Store, id: &str, reader: &str) -> Result<bool, StoreError> {
    loop {
        if let Some(ack) = store.get(ACK_KIND, &ack_key(id, reader)).await? {
            return Ok(ack.value);
        }
        let is_registered = store.get::<bool>(READER_KIND, reader).await?.is_some();
        if !is_registered || !store.is_running(reader).await? {
            return Ok(true);
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn ack_key(id: &str, reader: &str) -> String {
    format!("{id}/{reader}")
}
