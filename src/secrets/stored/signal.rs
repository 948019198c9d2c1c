//! Tells every gateway on a store to fetch a secret anew.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::store::{ChangeCursor, Store, StoreError};

const KIND: &str = "secret_signal";
/// How long a replica may be cut off from the store and still get the signal.
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// The fields of the `secret` audit record.
#[derive(Clone, Serialize, Deserialize)]
pub struct SecretSignal {
    pub action: SecretAction,
    pub secret: Arc<str>,
    pub operator: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SecretAction {
    Refresh,
    Set,
    Remove,
    Login,
    Logout,
}

#[derive(Serialize, Deserialize)]
struct SignalRecord {
    signal: SecretSignal,
    sender: String,
    sent_at: SystemTime,
}

/// The signals that other processes send.
pub struct SignalFeed {
    store: Store,
    started: SystemTime,
    cursor: Option<ChangeCursor>,
    /// The latest revision of each record, since the store may list them all again.
    seen: HashMap<String, u64>,
}

impl SecretSignal {
    /// How often a gateway looks for signals.
    pub const POLL: Duration = Duration::from_millis(250);

    pub async fn send(&self, store: &Store) -> Result<(), StoreError> {
        let key = serde_json::json!([self.secret, self.action]).to_string();
        let record = SignalRecord {
            signal: self.clone(),
            sender: store.owner().into(),
            sent_at: SystemTime::now(),
        };
        let expires = Some(record.sent_at + RETENTION);
        store.put(KIND, &key, &record, expires).await
    }
}

impl SignalFeed {
    /// Create it before the first fetch. It skips the signals that were sent earlier.
    pub fn new(store: Store) -> Self {
        Self {
            store,
            started: SystemTime::now(),
            cursor: None,
            seen: HashMap::new(),
        }
    }

    pub async fn poll(&mut self) -> Result<Vec<SecretSignal>, StoreError> {
        let changes = self.store.changes::<SignalRecord>(KIND, self.cursor);
        let mut changes = changes.await?;
        let is_first = self.cursor.replace(changes.cursor).is_none();
        changes.put.sort_by_key(|entry| entry.revision);
        let mut signals = Vec::new();
        for entry in changes.put {
            if self.seen.insert(entry.key, entry.revision) != Some(entry.revision)
                && entry.value.sender != self.store.owner()
                && (!is_first || entry.value.sent_at >= self.started)
            {
                signals.push(entry.value.signal);
            }
        }
        Ok(signals)
    }
}
