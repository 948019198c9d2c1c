//! An OAuth2 grant that every process on one store shares: its refresh token and access tokens.
//!
//! A server treats the reuse of a replaced refresh token as theft and revokes the whole grant, and
//! some revoke the old access token at each refresh. So one process refreshes, under a lock:
//!
//! 1. It pauses the old access token, and waits for every process to drain its requests.
//! 2. It calls the server, and saves the new refresh token.
//! 3. It saves the new access token as paused, and waits for every process to mask it.
//! 4. It resumes, and the requests that waited go out with the new token.
//!
//! The records are named and encrypted by the first refresh token, the seed, which every process
//! has and the store does not. A new seed is a new grant.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::http_client::secret_at;
use super::token_endpoint::access_token;
use crate::common::Secret;
use crate::secrets::lease::{
    AccessTokenRecord, FetchedSecret, LeaseManager, SealingKey, SharedToken, SharedTokens, grant_id,
};
use crate::store::{MergeRule, Store, StoreError};

const KIND: &str = "refresh_token";
/// Well above the timeouts of everything that happens under the lock.
const LOCK_TTL: Duration = Duration::from_secs(60);
const MASK_RETENTION: Duration = Duration::from_secs(24 * 3600);
/// A 401 does not replace a younger token, however many sandboxes and processes report one.
const MIN_AGE: Duration = Duration::from_secs(5);
const SLOW_PROVIDER: Duration = Duration::from_secs(2);

pub struct Grant {
    seed: Secret,
    sealing_key: SealingKey,
    id: String,
}

/// A store that has lost data must not bring a replaced token back into use.
pub fn merge_refresh_tokens() -> MergeRule {
    MergeRule::newest(KIND)
}

impl Grant {
    pub fn new(seed: &Secret) -> Self {
        Self {
            seed: seed.clone(),
            sealing_key: SealingKey::from_secret(seed),
            id: grant_id(seed),
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Shares the access token of the token response that began the grant.
    pub async fn start(
        &self,
        store: &Store,
        variant: &str,
        response: &Value,
    ) -> anyhow::Result<()> {
        let key = self.access_key(variant);
        let mut record = self.seal(&key, response, SystemTime::now(), None)?;
        record.pause(store, &key).await?;
        Ok(record.resume(store, &key).await?)
    }

    /// Erases the grant from the store, and returns its latest refresh token.
    pub async fn forget(&self, store: &Store) -> anyhow::Result<Secret> {
        (self.erase(store, AccessTokenRecord::keys_of(store, &self.id))).await
    }

    /// Like `forget`, but cheap enough for every supplied value, most of which began no grant.
    pub async fn forget_if_begun(&self, shared: &SharedTokens) -> anyhow::Result<()> {
        let access_keys = || async { shared.catch_up().await.map(|()| shared.keys_of(&self.id)) };
        let is_rotated = shared.store.get::<String>(KIND, &self.id).await?.is_some();
        if is_rotated || !access_keys().await?.is_empty() {
            self.erase(&shared.store, access_keys()).await?;
        }
        Ok(())
    }

    async fn erase(
        &self,
        store: &Store,
        access_keys: impl Future<Output = Result<Vec<String>, StoreError>>,
    ) -> anyhow::Result<Secret> {
        let lock = store.lock(&self.lock_name(), LOCK_TTL).await?;
        let erased = async {
            let latest = self.stored_refresh_token(store).await;
            store.erase(KIND, &self.id).await?;
            for key in access_keys.await? {
                AccessTokenRecord::delete(store, &key).await?;
            }
            Ok(latest.unwrap_or_else(|_| self.seed.clone()))
        };
        let erased = erased.await;
        lock.unlock().await;
        erased
    }

    /// The shared access token, which is refreshed first if it is due. `variant` tells apart the
    /// grant's access tokens, for example by scope. `call` spends a refresh token at the server.
    pub async fn access_token<F: Future<Output = anyhow::Result<Value>>>(
        &self,
        leases: &LeaseManager,
        variant: &str,
        ttl: Option<Duration>,
        call: impl FnOnce(Secret) -> F,
    ) -> anyhow::Result<FetchedSecret> {
        let shared = leases.shared_tokens().context("it needs the store")?;
        let key = self.access_key(variant);
        if let Some(fetched) = self.adopt(shared, &key).await? {
            return Ok(fetched);
        }
        let local_lock = shared.local_lock(&self.id);
        let _local_guard = local_lock.lock().await;
        if let Some(fetched) = self.adopt(shared, &key).await? {
            return Ok(fetched);
        }
        let lock = shared.store.lock(&self.lock_name(), LOCK_TTL).await?;
        let refreshed = async {
            shared.catch_up().await?;
            if shared.get(&key).is_none_or(|token| is_due(&token)) {
                self.refresh(leases, shared, &key, ttl, call).await?;
                shared.catch_up().await?;
            }
            self.open(&key, shared.get(&key).context("its grant has ended")?)
        };
        let fetched = refreshed.await;
        lock.unlock().await;
        fetched
    }

    async fn adopt(
        &self,
        shared: &SharedTokens,
        key: &str,
    ) -> anyhow::Result<Option<FetchedSecret>> {
        shared.catch_up().await?;
        let token = shared.get(key).filter(|token| !is_due(token));
        token.map(|token| self.open(key, token)).transpose()
    }

    async fn refresh<F: Future<Output = anyhow::Result<Value>>>(
        &self,
        leases: &LeaseManager,
        shared: &SharedTokens,
        key: &str,
        ttl: Option<Duration>,
        call: impl FnOnce(Secret) -> F,
    ) -> anyhow::Result<()> {
        let (store, mut old) = (&shared.store, shared.get(key));
        let mut called_at = None;
        let issued = async {
            let spent = self.latest_refresh_token(leases, store).await?;
            if let Some(old) = old.as_mut().filter(|old| !old.record.is_provider_slow) {
                old.gate.set_paused(true);
                let (paused, ()) = tokio::join!(old.record.pause(store, key), old.gate.drained());
                paused?;
            }
            // A shutdown might not wait for the new refresh token to be saved.
            ensure!(!leases.closing.is_cancelled(), "the gateway is stopping");
            let requested_at = SystemTime::now();
            called_at = Some(Instant::now());
            let response = call(spent.clone()).await?;
            if let Ok(next) = secret_at(&response, "/refresh_token") {
                self.save_refresh_token(leases, store, spent, next).await?;
            }
            self.seal(key, &response, requested_at, ttl)
        };
        let mut record = match (issued.await, old) {
            (Ok(record), _) => record,
            (Err(error), None) => return Err(error),
            (Err(error), Some(mut old)) => {
                old.gate.set_paused(false);
                let is_slow = called_at.map(|at| at.elapsed() > SLOW_PROVIDER);
                old.record.is_provider_slow = is_slow.unwrap_or(old.record.is_provider_slow);
                // If this fails too, the pause ends by itself.
                let _ = old.record.resume(store, key).await;
                return Err(error);
            }
        };
        record.pause(store, key).await?;
        // This process masks the token too, before any other may send it.
        shared.catch_up().await?;
        Ok(record.resume(store, key).await?)
    }

    fn seal(
        &self,
        key: &str,
        response: &Value,
        requested_at: SystemTime,
        ttl: Option<Duration>,
    ) -> anyhow::Result<AccessTokenRecord> {
        let (token, validity) = access_token(response, requested_at, ttl)?;
        let now = SystemTime::now();
        Ok(AccessTokenRecord {
            sealed: self.sealing_key.encrypt(key, &token)?,
            issued_at: now,
            validity: ttl.map_or(validity, |ttl| validity.capped_at(now + ttl)),
            pause: None,
            is_provider_slow: false,
        })
    }

    fn open(&self, key: &str, shared: SharedToken) -> anyhow::Result<FetchedSecret> {
        let token = self.sealing_key.decrypt(key, &shared.record.sealed);
        let token = token.context("the saved access token is damaged")?;
        // A 401 for a token that was too young to replace is forgotten.
        shared.gate.set_rejected(false);
        Ok(FetchedSecret {
            gate: Some(shared.gate),
            ..FetchedSecret::new(token, shared.record.validity)
        })
    }

    async fn stored_refresh_token(&self, store: &Store) -> anyhow::Result<Secret> {
        match store.get::<String>(KIND, &self.id).await? {
            Some(entry) => (self.sealing_key.decrypt(KIND, &entry.value))
                .context("the saved refresh token is damaged; give the gateway a new one"),
            None => Ok(self.seed.clone()),
        }
    }

    async fn latest_refresh_token(
        &self,
        leases: &LeaseManager,
        store: &Store,
    ) -> anyhow::Result<Secret> {
        let mut token = self.stored_refresh_token(store).await?;
        // A write that seemed to fail may have succeeded, and a replica may have rotated since.
        let unsaved = leases.unsaved_refresh_tokens.lock().remove(&self.id);
        if let Some((spent, next)) = unsaved.filter(|(spent, _)| *spent == token) {
            (self.save_refresh_token(leases, store, spent, next.clone())).await?;
            token = next;
        }
        let until = SystemTime::now() + MASK_RETENTION;
        leases.masks.mask_until(&token, until);
        Ok(token)
    }

    /// If the store fails, the token is kept in memory: it may be the only one that still works.
    async fn save_refresh_token(
        &self,
        leases: &LeaseManager,
        store: &Store,
        spent: Secret,
        token: Secret,
    ) -> anyhow::Result<()> {
        let unsaved = &leases.unsaved_refresh_tokens;
        let rotation = (spent, token.clone());
        unsaved.lock().insert(self.id.clone(), rotation);
        let sealed = self.sealing_key.encrypt(KIND, &token)?;
        let saved = store.put(KIND, &self.id, &sealed, None).await;
        saved.context("cannot save the new refresh token")?;
        unsaved.lock().remove(&self.id);
        Ok(())
    }

    fn access_key(&self, variant: &str) -> String {
        let variant = self.sealing_key.record_name(&format!("variant {variant}"));
        format!("{}/{variant}", self.id)
    }

    fn lock_name(&self) -> String {
        format!("{KIND}/{}", self.id)
    }
}

fn is_due(token: &SharedToken) -> bool {
    let (record, now) = (&token.record, SystemTime::now());
    record.validity.refresh_at <= now
        || (token.gate.is_rejected() && record.issued_at + MIN_AGE <= now)
}
