//! The store's errors, and the refusals that they become.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Instant;

use parking_lot::Mutex;

use crate::common::runtime::token_bucket::TokenBucket;
use crate::common::{Refusal, text};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store {} {why}", path.display())]
    File { path: PathBuf, why: String },
    #[error("cannot use {}, the state folder's copy of the store: {why}", path.display())]
    Copy { path: PathBuf, why: String },
    #[error("the store has lost data; see `keystile store accept`")]
    Lost,
    #[error("--store: {0}")]
    Setting(String),
    #[error("the store cannot be used: {0}")]
    Unavailable(String),
    #[error("the store's {kind} record `{}` is not readable", text::printable(key))]
    Record { kind: &'static str, key: String },
}

pub fn unavailable(why: impl Display) -> StoreError {
    StoreError::Unavailable(why.to_string())
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        if let StoreError::Lost = error {
            return Self::StoreLost;
        }
        // An outage fails every request that needs the store, so the warning is rate-limited.
        static WARNINGS: Mutex<Option<TokenBucket>> = Mutex::new(None);
        let now = Instant::now();
        let new_bucket = || TokenBucket::new(3, 1, now);
        if WARNINGS.lock().get_or_insert_with(new_bucket).take(now) {
            tracing::warn!("{error}");
        }
        Self::StoreUnavailable
    }
}
