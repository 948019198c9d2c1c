//! Rotating OAuth2 refresh tokens, each of which may replace the one before.
//!
//! A server treats the reuse of a replaced token as theft and revokes the whole grant. So the
//! latest token is kept in the store, and used only under a lock. It is encrypted with the first
//! token, which every replica has and the store does not; a new first token starts a new chain.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde_json::Value;

use super::http_client::secret_at;
use crate::common::Secret;
use crate::secrets::lease::{LeaseManager, SealingKey};
use crate::store::{MergeRule, Store};

const KIND: &str = "refresh_token";
/// Well above the timeouts of everything that happens under the lock.
const LOCK_TTL: Duration = Duration::from_secs(60);
const MASK_RETENTION: Duration = Duration::from_secs(24 * 3600);

struct RefreshTokenChain<'a> {
    leases: &'a LeaseManager,
    store: &'a Store,
    seed: Secret,
    sealing_key: SealingKey,
    key: String,
}

/// A store that has lost data must not bring a replaced token back into use.
pub fn merge_refresh_tokens() -> MergeRule {
    MergeRule::newest(KIND)
}

/// Passes the latest token to `call`, and saves any new token before returning the response.
pub async fn with_latest<F: Future<Output = anyhow::Result<Value>>>(
    leases: &LeaseManager,
    seed: Secret,
    call: impl FnOnce(Secret) -> F,
) -> anyhow::Result<Value> {
    let store = &leases.lease_store().context("it needs the store")?.store;
    let sealing_key = SealingKey::from_secret(&seed);
    let key = sealing_key.record_name(KIND);
    let lock = store.lock(&format!("{KIND}/{key}"), LOCK_TTL).await?;
    let chain = RefreshTokenChain {
        leases,
        store,
        seed,
        sealing_key,
        key,
    };
    let spent = async {
        let token = chain.latest().await?;
        let response = call(token.clone()).await?;
        if let Ok(next) = secret_at(&response, "/refresh_token") {
            chain.save(token, next).await?;
        }
        Ok(response)
    };
    let response = spent.await;
    lock.unlock().await;
    response
}

impl RefreshTokenChain<'_> {
    async fn latest(&self) -> anyhow::Result<Secret> {
        let mut token = match self.store.get::<String>(KIND, &self.key).await? {
            Some(entry) => (self.sealing_key.decrypt(KIND, &entry.value))
                .context("the saved refresh token is damaged; give the gateway a new one")?,
            None => self.seed.clone(),
        };
        // A write that seemed to fail may have succeeded, and a replica may have rotated since.
        let unsaved = self.leases.unsaved_refresh_tokens.lock().remove(&self.key);
        if let Some((spent, next)) = unsaved.filter(|(spent, _)| *spent == token) {
            self.save(spent, next.clone()).await?;
            token = next;
        }
        let until = SystemTime::now() + MASK_RETENTION;
        self.leases.masks.mask_until(&token, until);
        Ok(token)
    }

    /// If the store fails, the token is kept in memory: it may be the only one that still works.
    async fn save(&self, spent: Secret, token: Secret) -> anyhow::Result<()> {
        let unsaved = &self.leases.unsaved_refresh_tokens;
        let rotation = (spent, token.clone());
        unsaved.lock().insert(self.key.clone(), rotation);
        let sealed = self.sealing_key.encrypt(KIND, &token)?;
        let saved = self.store.put(KIND, &self.key, &sealed, None).await;
        saved.context("cannot save the new refresh token")?;
        unsaved.lock().remove(&self.key);
        Ok(())
    }
}
