//! The values that were supplied for sandboxes: one record in the store for each sandbox, and this
//! process's decrypted view of all of them, which it masks.
//!
//! The records have no expiry, since the grants that they began must be erased with them. They stay
//! out of the state folder's copy of the store.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::ack;
use super::record::grant_id;
use crate::common::Secret;

use crate::secrets::lease::masks::MaskSet;
use crate::secrets::lease::schemes::bare_forms;
use crate::secrets::lease::store::LeaseStore;
use crate::secrets::supplied::check_value;
use crate::store::{ChangeCursor, StoreError};

const KIND: &str = "supplied";
/// For the values of all live sandboxes, and again for those that are still masked after theirs.
pub const MAX_SUPPLIED_BYTES: usize = 8 << 20;
/// What a shorter value counts as.
const MIN_COST: usize = 256;
/// A user's token outlives the sandbox, and an origin may still echo it.
const MASK_RETENTION: Duration = Duration::from_secs(24 * 3600);

/// `None` for a value that was encrypted under another `lease-key`.
type ValuesByName = BTreeMap<String, Option<Secret>>;

#[derive(Serialize, Deserialize)]
struct SuppliedRecord {
    sealed: BTreeMap<String, String>,
    /// Each process acknowledges this id once it has masked the values.
    ack_id: String,
    created: SystemTime,
}

pub struct SuppliedValues {
    records: Arc<LeaseStore>,
    all_masks: Arc<MaskSet>,
    /// The feed's cursor, and the time before which every change has been applied.
    position: tokio::sync::Mutex<Option<(ChangeCursor, Instant)>>,
    state: Mutex<SuppliedState>,
}

#[derive(Default)]
struct SuppliedState {
    by_sandbox: HashMap<Arc<str>, ValuesByName>,
    /// Each distinct value and how often it was supplied, by the id of the grant that it would begin.
    distinct: HashMap<String, (Secret, usize)>,
    bytes: usize,
    /// The values of ended sandboxes, oldest first.
    retired: VecDeque<(SystemTime, Secret)>,
    retired_bytes: usize,
    masks_by_name: HashMap<Arc<str>, Arc<MaskSet>>,
}

impl SuppliedValues {
    pub fn new(records: Arc<LeaseStore>, all_masks: Arc<MaskSet>) -> Self {
        Self {
            records,
            all_masks,
            position: tokio::sync::Mutex::default(),
            state: Mutex::default(),
        }
    }

    /// Keeps every sandbox's value of the secret `name` in `masks`.
    pub fn mask_in(&self, name: &Arc<str>, masks: &Arc<MaskSet>) {
        let mut state = self.state.lock();
        state.masks_by_name.insert(name.clone(), masks.clone());
        let values = state.by_sandbox.values();
        for value in values.filter_map(|values| values.get(&**name)?.as_ref()) {
            forms(value).for_each(|form| masks.pin(&form));
        }
    }

    /// `Some(None)` if there is a value that this process cannot decrypt.
    pub fn get(&self, sandbox_id: &str, name: &str) -> Option<Option<Secret>> {
        let state = self.state.lock();
        state.by_sandbox.get(sandbox_id)?.get(name).cloned()
    }

    pub fn seed_of(&self, grant_id: &str) -> Option<Secret> {
        Some(self.state.lock().distinct.get(grant_id)?.0.clone())
    }

    pub fn sandbox_ids(&self) -> Vec<Arc<str>> {
        self.state.lock().by_sandbox.keys().cloned().collect()
    }

    pub fn values_of(&self, sandbox_id: &str) -> Vec<Secret> {
        let state = self.state.lock();
        let own = state.by_sandbox.get(sandbox_id).into_iter();
        own.flat_map(|values| values.values().flatten())
            .cloned()
            .collect()
    }

    /// The values of this sandbox that no other sandbox has.
    pub fn exclusive_to(&self, sandbox_id: &str) -> Vec<Secret> {
        let (own, state) = (self.values_of(sandbox_id), self.state.lock());
        let is_exclusive = |value: &&Secret| {
            let here = own.iter().filter(|other| other == value).count();
            (state.distinct.get(&grant_id(value))).is_some_and(|(_, count)| *count == here)
        };
        own.iter().filter(is_exclusive).cloned().collect()
    }

    pub fn has_room_for<'a>(&self, values: impl Iterator<Item = &'a Secret>) -> bool {
        self.state.lock().bytes + values.map(cost).sum::<usize>() <= MAX_SUPPLIED_BYTES
    }

    /// Returns once every process masks the values: false if one of them cannot decrypt them.
    pub async fn put(
        &self,
        sandbox_id: &str,
        values: &BTreeMap<Arc<str>, Secret>,
    ) -> anyhow::Result<bool> {
        let (store, key) = (&self.records.store, self.records.sealing_key().await?);
        let (mut sealed, ack_id) = (BTreeMap::new(), ack::new_id());
        for (name, value) in values {
            let value = key.encrypt(&context(sandbox_id, name), value)?;
            sealed.insert(name.to_string(), value);
        }
        let record = SuppliedRecord {
            sealed,
            ack_id,
            created: SystemTime::now(),
        };
        store.put(KIND, sandbox_id, &record, None).await?;
        self.catch_up().await?;
        Ok(ack::wait_for_all(store, &record.ack_id).await?)
    }

    pub async fn erase(&self, sandbox_id: &str) -> Result<(), StoreError> {
        self.records.store.erase(KIND, sandbox_id).await?;
        self.catch_up().await
    }

    /// Applies every change made before this call. Concurrent callers share one read.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        let (store, asked) = (&self.records.store, Instant::now());
        let mut position = self.position.lock().await;
        if position.is_some_and(|(_, read)| read > asked) {
            return Ok(());
        }
        let (started, cursor) = (Instant::now(), position.map(|(cursor, _)| cursor));
        let changes = store.changes::<SuppliedRecord>(KIND, cursor).await?;
        let mut gone = Vec::from_iter(changes.deleted.into_iter().map(Arc::from));
        if changes.complete {
            let listed: HashSet<_> = changes.put.iter().map(|entry| &*entry.key).collect();
            let known = self.sandbox_ids().into_iter();
            gone.extend(known.filter(|id| !listed.contains(&**id)));
        }
        gone.iter().for_each(|id| self.remove(id));
        self.drop_old_masks();
        for (id, record) in changes.put.into_iter().map(|it| (it.key, it.value)) {
            if self.state.lock().by_sandbox.contains_key(&*id) {
                continue;
            }
            let values = self.decrypt(&id, &record).await;
            let is_readable = self.insert(&id, values);
            // Nobody waits for the older records of a full listing.
            if !changes.complete || record.created + ack::ACK_TTL > SystemTime::now() {
                let store = store.clone();
                tokio::spawn(async move {
                    let _ = ack::acknowledge(&store, &record.ack_id, is_readable).await;
                });
            }
        }
        *position = Some((changes.cursor, started));
        Ok(())
    }

    async fn decrypt(&self, sandbox_id: &str, record: &SuppliedRecord) -> ValuesByName {
        let key = self.records.sealing_key().await.ok();
        let open = |(name, sealed): (&String, &String)| {
            let value = key.and_then(|key| key.decrypt(&context(sandbox_id, name), sealed));
            (name.clone(), value)
        };
        record.sealed.iter().map(open).collect()
    }

    /// Returns false if a secret of this process's policy has a value that it cannot decrypt.
    fn insert(&self, sandbox_id: &str, values: ValuesByName) -> bool {
        let (mut state, mut is_readable) = (self.state.lock(), true);
        for (name, value) in &values {
            let own = state.masks_by_name.get(name.as_str()).cloned();
            let Some(value) = value else {
                is_readable &= own.is_none();
                continue;
            };
            for form in forms(value) {
                (own.iter().chain([&self.all_masks])).for_each(|masks| masks.pin(&form));
                state.bytes += cost(&form);
                state.distinct.entry(grant_id(&form)).or_insert((form, 0)).1 += 1;
            }
        }
        if !is_readable {
            tracing::error!(
                "the values of the sandbox {sandbox_id} were supplied under another `lease-key`, \
                 so they are neither sent nor masked here; give every replica the same file"
            );
        }
        state.by_sandbox.insert(sandbox_id.into(), values);
        is_readable
    }

    fn remove(&self, sandbox_id: &str) {
        let mut state = self.state.lock();
        let values = state.by_sandbox.remove(sandbox_id).unwrap_or_default();
        for value in values.values().flatten().flat_map(forms) {
            let id = grant_id(&value);
            state.bytes -= cost(&value);
            match state.distinct.get_mut(&id) {
                Some((_, count)) if *count > 1 => *count -= 1,
                _ => {
                    state.distinct.remove(&id);
                    state.retired_bytes += cost(&value);
                    state.retired.push_back((SystemTime::now(), value));
                }
            }
        }
    }

    fn drop_old_masks(&self) {
        let (state, now) = (&mut *self.state.lock(), SystemTime::now());
        while let Some((_, value)) = state.retired.pop_front_if(|(since, _)| {
            *since + MASK_RETENTION < now || state.retired_bytes > MAX_SUPPLIED_BYTES
        }) {
            state.retired_bytes -= cost(&value);
            if !state.distinct.contains_key(&grant_id(&value)) {
                let sets = state.masks_by_name.values().chain([&self.all_masks]);
                sets.for_each(|masks| masks.unpin(&value));
            }
        }
    }
}

/// The value, and any key inside it that is as safe to mask for everyone.
fn forms(value: &Secret) -> impl Iterator<Item = Secret> + use<> {
    let bare = bare_forms(value).into_iter();
    (bare.filter(|form| check_value(form).is_ok())).chain([value.clone()])
}

/// Binds a value to its sandbox and its secret, so that a copied record does not decrypt.
fn context(sandbox_id: &str, name: &str) -> String {
    format!("{KIND} {sandbox_id} {name}")
}

#[expect(clippy::disallowed_methods, reason = "only its length is read")]
fn cost(value: &Secret) -> usize {
    value.expose().len().max(MIN_COST)
}
