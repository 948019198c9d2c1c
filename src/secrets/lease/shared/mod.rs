//! This process's view of the tokens that all processes on one store share: the access tokens of
//! grants, and the values that were supplied for sandboxes.
//!
//! It follows the store's change feed, masks each token whose grant a secret here has, used or not,
//! and pauses the token's gate when its record says so.

mod ack;
mod record;
mod supplied;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use record::{AccessTokenRecord, grant_id, merge_access_tokens};
pub use supplied::{MAX_SUPPLIED_BYTES, SuppliedValues};

use super::gate::TokenGate;
use super::masks::MaskSet;
use super::seal::SealingKey;
use super::store::LeaseStore;
use crate::common::Secret;
use crate::common::runtime::tasks::supervised;
use crate::store::{ChangeCursor, Store, StoreChanges, StoreError};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const POLL_INTERVAL_WHILE_PAUSED: Duration = Duration::from_millis(20);
/// How often to try again the tokens of grants that no secret here had.
const UNKNOWN_GRANT_RETRY: Duration = Duration::from_secs(5);
/// A seed whose source is slow must not hold up the other grants.
const SEED_TIMEOUT: Duration = Duration::from_secs(1);

/// A secret whose values are the access tokens of grants.
pub trait GrantUser: Send + Sync {
    /// The first refresh token of the grant, if this secret has it.
    fn seed_of<'a>(&'a self, grant_id: &'a str) -> BoxFuture<'a, Option<Secret>>;

    /// The secret's own set, and that of all secrets.
    fn mask_sets(&self) -> [&MaskSet; 2];
}

pub struct SharedTokens {
    pub store: Store,
    pub supplied: SuppliedValues,
    users: Mutex<Vec<Weak<dyn GrantUser>>>,
    tokens: Mutex<HashMap<String, SharedToken>>,
    position: tokio::sync::Mutex<FeedPosition>,
    /// One task of this process at a time contends for a grant's lock in the store.
    local_locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    polling: Once,
}

#[derive(Clone)]
pub struct SharedToken {
    pub record: AccessTokenRecord,
    pub gate: Arc<TokenGate>,
    is_masked: bool,
}

#[derive(Default)]
struct FeedPosition {
    cursor: Option<ChangeCursor>,
    /// Every change made before this time has been applied.
    read: Option<Instant>,
    registered: Option<Instant>,
    retried_unknown: Option<Instant>,
}

impl SharedTokens {
    pub fn new(records: &Arc<LeaseStore>, all_masks: &Arc<MaskSet>) -> Arc<Self> {
        Arc::new(Self {
            store: records.store.clone(),
            supplied: SuppliedValues::new(records.clone(), all_masks.clone()),
            users: Mutex::default(),
            tokens: Mutex::default(),
            position: tokio::sync::Mutex::default(),
            local_locks: Mutex::default(),
            polling: Once::new(),
        })
    }

    pub fn add_user(&self, user: Weak<dyn GrantUser>) {
        self.users.lock().push(user);
        (self.tokens.lock().values_mut()).for_each(|token| token.is_masked = false);
    }

    /// Only a policy that has such secrets pays for the polling.
    pub fn start_polling(self: &Arc<Self>, tasks: &TaskTracker, closing: &CancellationToken) {
        self.polling.call_once(|| {
            let (this, closing) = (self.clone(), closing.clone());
            tasks.spawn(supervised("shared tokens", async move {
                closing.run_until_cancelled(this.poll()).await;
                let _ = ack::unregister_reader(&this.store).await;
            }));
        });
    }

    pub fn is_polling(&self) -> bool {
        self.polling.is_completed()
    }

    pub fn get(&self, key: &str) -> Option<SharedToken> {
        self.tokens.lock().get(key).cloned()
    }

    pub fn keys_of(&self, grant_id: &str) -> Vec<String> {
        let tokens = self.tokens.lock();
        let keys = tokens
            .keys()
            .filter(|key| record::grant_of(key) == grant_id);
        keys.cloned().collect()
    }

    pub fn local_lock(&self, grant_id: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.local_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = (locks.get(grant_id).and_then(Weak::upgrade)).unwrap_or_default();
        locks.insert(grant_id.into(), Arc::downgrade(&lock));
        lock
    }

    async fn poll(&self) {
        loop {
            // A failure reaches the log through the fetches that depend on the store.
            let _ = self.catch_up().await;
            let is_paused = self.tokens.lock().values().any(|it| it.gate.is_paused());
            sleep(match is_paused {
                true => POLL_INTERVAL_WHILE_PAUSED,
                false => POLL_INTERVAL,
            })
            .await;
        }
    }

    /// Applies every change made before this call. Concurrent callers share one read.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        let asked = Instant::now();
        let mut position = self.position.lock().await;
        if position.read > Some(asked) {
            return Ok(());
        }
        let started = Instant::now();
        let is_older = |time: Option<Instant>, age| time.is_none_or(|time| time.elapsed() > age);
        if self.is_polling() && is_older(position.registered, ack::READER_TTL / 5) {
            ack::register_reader(&self.store).await?;
            position.registered = Some(started);
        }
        let changes = self.store.changes(record::KIND, position.cursor).await?;
        // Read second, so that it has the seed of every token in `changes`.
        self.supplied.catch_up().await?;
        if changes.complete && position.cursor.is_some() {
            // The store may have lost the registration too.
            position.registered = None;
        }
        position.cursor = Some(changes.cursor);
        let mut to_mask: HashSet<_> = changes.put.iter().map(|it| it.key.clone()).collect();
        let pauses = self.apply(changes);
        if is_older(position.retried_unknown, UNKNOWN_GRANT_RETRY) {
            to_mask.extend(self.tokens.lock().keys().cloned());
            position.retried_unknown = Some(started);
        }
        for key in to_mask {
            self.mask(&key).await;
        }
        for (pause, gate) in pauses {
            let store = self.store.clone();
            tokio::spawn(async move {
                gate.drained().await;
                let _ = ack::acknowledge(&store, &pause, true).await;
            });
        }
        position.read = Some(started);
        Ok(())
    }

    /// Returns the pauses to acknowledge.
    fn apply(&self, changes: StoreChanges<AccessTokenRecord>) -> Vec<(String, Arc<TokenGate>)> {
        let (mut tokens, now) = (self.tokens.lock(), SystemTime::now());
        let put: HashMap<_, _> = (changes.put.into_iter().map(|it| (it.key, it.value))).collect();
        let deleted: HashSet<_> = changes.deleted.into_iter().collect();
        let is_gone = |key: &String, token: &mut SharedToken| match put.get(key) {
            Some(record) => record.sealed != token.record.sealed,
            None => changes.complete || deleted.contains(key) || token.record.keep_until() < now,
        };
        (tokens.extract_if(is_gone)).for_each(|(_, token)| token.gate.set_replaced());
        let mut pauses = Vec::new();
        for (key, record) in put {
            let token = tokens.entry(key).or_insert_with(|| SharedToken {
                record: record.clone(),
                gate: Arc::default(),
                is_masked: false,
            });
            token.gate.set_paused(record.pause.is_some());
            pauses.extend((record.pause.clone()).map(|pause| (pause, token.gate.clone())));
            token.record = record;
        }
        pauses
    }

    fn users(&self) -> Vec<Arc<dyn GrantUser>> {
        let mut users = self.users.lock();
        users.retain(|user| user.strong_count() > 0);
        users.iter().filter_map(Weak::upgrade).collect()
    }

    async fn mask(&self, key: &str) {
        let Some(SharedToken { record, .. }) = self.get(key).filter(|it| !it.is_masked) else {
            return;
        };
        for user in self.users() {
            let seed = timeout(SEED_TIMEOUT, user.seed_of(record::grant_of(key)));
            if let Ok(Some(seed)) = seed.await
                && let Some(token) = SealingKey::from_secret(&seed).decrypt(key, &record.sealed)
            {
                for masks in user.mask_sets() {
                    masks.mask_until(&token, record.keep_until());
                }
                if let Some(known) = self.tokens.lock().get_mut(key) {
                    known.is_masked = true;
                }
            }
        }
    }
}
