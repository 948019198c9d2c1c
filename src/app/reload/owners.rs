//! Keeps, in the store, which team's file has which name, so that a restart or a new replica
//! settles a clash as the running gateway did.

use crate::config::{Config, Owners};
use crate::store::{MergeRule, Store, StoreError};

const KIND: &str = "team_names";

pub fn merge_rule() -> MergeRule {
    MergeRule::newest(KIND)
}

pub async fn load(store: &Store, config: &Config) -> Result<Owners, StoreError> {
    let entry = store.get(KIND, &key(config)).await?;
    Ok(entry.map(|entry| entry.value).unwrap_or_default())
}

/// In a task of its own, since a reload must not wait for the store.
pub fn save(store: &Store, config: &Config) {
    let (store, key, owners) = (store.clone(), key(config), config.history.owners.clone());
    tokio::spawn(async move {
        if let Err(error) = store.put(KIND, &key, &owners, None).await {
            tracing::warn!("the store was not told which team has which name: {error}");
        }
    });
}

fn key(config: &Config) -> String {
    String::from_iter(config.files.first().map(|(path, _)| path.to_string_lossy()))
}
