//! A lock between processes: a record that only one can create, and that expires.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::record::{Precondition, StoreWrite};
use super::{Store, StoreError};

const KIND: &str = "lock";

/// Held until `unlock` or its expiry.
#[must_use]
pub struct StoreLock {
    store: Store,
    name: String,
    revision: u64,
}

impl Store {
    /// Waits a little longer than `ttl`, which is enough to outlast a holder that died.
    pub async fn lock(&self, name: &str, ttl: Duration) -> Result<StoreLock, StoreError> {
        let deadline = Instant::now() + ttl + Duration::from_secs(2);
        loop {
            let expires = Some(SystemTime::now() + ttl);
            let claim = StoreWrite::put(KIND, name, Precondition::Absent, &self.owner(), expires)?;
            if let Some(revision) = self.write(claim).await? {
                return Ok(StoreLock {
                    store: self.clone(),
                    name: name.to_owned(),
                    revision,
                });
            }
            if Instant::now() > deadline {
                return Err(StoreError::Unavailable(format!(
                    "others keep the lock `{name}`"
                )));
            }
            sleep(Duration::from_millis(fastrand::u64(10..50))).await;
        }
    }
}

impl StoreLock {
    /// Leaves the lock alone if it expired and another took it.
    pub async fn unlock(self) {
        let release = StoreWrite::delete(KIND, &self.name, Precondition::Revision(self.revision));
        if let Err(error) = self.store.write(release).await {
            tracing::warn!("the lock `{}` is left to expire: {error}", self.name);
        }
    }
}
