//! One policy's secrets.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use parking_lot::RwLock;
use prometheus::IntCounter;

use super::books::VAULT_TOKEN;
use super::grant::left;
use super::keeper::{Job, keep};
use super::lease::Lease;
use super::masks::Masks;
use super::slot::{Cause, Shared, Slot};
use super::source::{self, Issuer, Local, Needs, Vault};
use super::status::Status;
use super::tokens::Tokens;
use super::{Leases, Missing, MissingSecrets, Name, Source, Spec, Specs};
use crate::common::refusal::Refusal;
use crate::common::sandbox::Sandbox;
use crate::common::secret::Secret;
use crate::policy::{Inject, Policy, Role};
use crate::scan::mask::{Live, Masker};

pub struct Keyring {
    ring: Arc<Ring>,
    /// One for each of the policy's sets of secrets.
    masks: Vec<Option<Live>>,
    tokens: Tokens,
}

pub struct Ring {
    leases: Arc<Leases>,
    entries: HashMap<Name, Arc<Entry>>,
    vault: Option<Arc<Vault>>,
}

pub struct Entry {
    spec: Spec,
    job: Arc<Job>,
    slots: Slots,
    pub uses: Option<IntCounter>,
}

enum Slots {
    Shared(Arc<Slot>),
    /// By the sandbox's id.
    PerSandbox(Arc<RwLock<HashMap<Arc<str>, Arc<Slot>>>>),
}

impl Keyring {
    /// Starts reading the stored secrets; the others are minted when first needed. Whatever is
    /// unchanged since `old` carries over, and the rest is revoked when `old` is dropped.
    pub fn new(leases: &Arc<Leases>, specs: &Specs, policy: &Policy, old: Option<&Self>) -> Self {
        let credentials = || policy.services().iter().flat_map(|s| &s.credential);
        let sent = credentials()
            .map(|credential| &*credential.secret)
            .collect();
        let mut builder = Builder {
            specs,
            sent,
            local: &Local::new(specs, policy),
            old: old.map(|old| &*old.ring),
            kept: HashSet::new(),
            ring: Ring {
                leases: leases.clone(),
                entries: HashMap::new(),
                vault: None,
            },
        };
        for name in specs.secrets.keys() {
            builder.add(name);
        }
        let ring = Arc::new(builder.ring);
        for credential in credentials() {
            if let Inject::Basic { user } = &credential.inject
                && let Some(entry) = ring.entries.get(&credential.secret)
            {
                entry.job.masks.add_user(user);
            }
        }
        leases.put_in_force(&ring);
        let sets = policy.secret_sets().iter();
        Self {
            masks: sets.map(|set| ring.masks(set.iter())).collect(),
            tokens: Tokens::new(policy.roles()),
            ring,
        }
    }

    /// A secret's value, for the gateway's own use. It waits for a fetch that is under way.
    pub async fn value(&self, name: &str) -> Result<Secret, Refusal> {
        let unavailable = || Refusal::SecretUnavailable(name.into());
        let slot = self.entry(name).and_then(Entry::shared);
        let lease = slot.ok_or_else(unavailable)?.lease().await;
        Ok(lease.map_err(|_| unavailable())?.value.clone())
    }

    /// The same without waiting.
    pub fn current(&self, name: &str) -> Option<Secret> {
        Some(self.entry(name)?.shared()?.current()?.value.clone())
    }

    /// The roles' static tokens that may be `password`, in the policy's order.
    pub fn tokens_like(&self, password: &str) -> Vec<(&Role, &Name)> {
        let changes = self.ring.leases.changes.load(Ordering::SeqCst);
        let current = |name: &str| self.entry(name)?.shared()?.current();
        self.tokens.like(&Secret::new(password), changes, current)
    }

    /// For the `sets` that `Policy::secrets_for` gives.
    pub fn masker_for(&self, sets: impl Iterator<Item = usize>) -> Masker {
        sets.filter_map(|set| self.masks.get(set)?.clone())
            .collect()
    }

    /// For these secrets' values, whichever sandbox they belong to. It is costly to make: keep it.
    pub fn masker<'a>(&self, names: impl Iterator<Item = &'a Name>) -> Masker {
        self.ring.masks(names).into_iter().collect()
    }

    pub fn masker_for_all(&self) -> Masker {
        self.ring.leases.masker()
    }

    /// Ends when each stored secret has been read, or has failed to be, once.
    pub async fn settled(&self) {
        for entry in self.ring.entries.values() {
            if let Some(slot) = entry.shared() {
                slot.settled().await;
            }
        }
    }

    /// The missing secrets. From now on, a request that needs one is told not to retry.
    pub async fn give_up_on_missing(&self) -> MissingSecrets {
        (self.ring.leases.missing_is_final).store(true, Ordering::Relaxed);
        let local = self.ring.entries.values().filter(|entry| entry.is_local());
        join_all(
            local
                .filter_map(|entry| entry.shared())
                .map(|slot| slot.settled()),
        )
        .await;
        let names = self.ring.entries.keys();
        (names.filter_map(|name| Some((name.clone(), self.missing(name)?)))).collect()
    }

    /// For a request that needs this secret, and has not got it.
    pub(super) fn refusal(&self, name: &Name) -> Refusal {
        let is_final = self.ring.leases.missing_is_final.load(Ordering::Relaxed);
        match is_final && self.missing(name).is_some() {
            true => Refusal::SecretMissing(name.clone()),
            false => Refusal::SecretUnavailable(name.clone()),
        }
    }

    fn missing(&self, name: &Name) -> Option<Missing> {
        let entry = self.entry(name)?;
        if !entry.is_local() {
            return entry.spec.needs.iter().find_map(|need| self.missing(need));
        }
        let state = entry.shared()?.shared().state.borrow();
        let cause = state.failure.clone().filter(|_| state.live().is_none())?;
        let name = name.clone();
        Some(Missing { name, cause })
    }

    /// Ends when each secret that this sandbox could have has been fetched, or failed to be, once.
    pub async fn read_all(&self, sandbox: &Arc<Sandbox>) {
        let slots = self
            .fetchable(sandbox)
            .map(|(_, entry)| entry.slot(sandbox));
        join_all(slots.map(async |slot| slot.tried().await)).await;
    }

    /// Those of them that may have a value which no masker knows yet.
    pub fn unread(&self, sandbox: &Sandbox) -> Vec<Name> {
        let is_read = |slot: &Arc<Slot>| slot.shared().state.borrow().lease.is_some();
        let unread = self
            .fetchable(sandbox)
            .filter(|(_, entry)| match &entry.slots {
                Slots::Shared(slot) => !is_read(slot),
                Slots::PerSandbox(slots) => !slots.read().get(&sandbox.id).is_some_and(is_read),
            });
        let mut names: Vec<_> = unread.map(|(name, _)| name.clone()).collect();
        names.sort();
        names
    }

    fn fetchable(&self, sandbox: &Sandbox) -> impl Iterator<Item = (&Name, &Arc<Entry>)> {
        self.ring.entries.iter().filter(|(name, entry)| {
            let mut params = entry.spec.params.iter();
            params.all(|param| sandbox.params.contains_key(param)) && self.missing(name).is_none()
        })
    }

    pub fn status(&self) -> Vec<Status> {
        let uses = |name| Some(self.entry(name)?.uses.as_ref()?.get());
        (self.ring.slots())
            .map(|(name, slots)| Status::new(name, &slots, uses(name)))
            .collect()
    }

    pub(super) fn entry(&self, name: &str) -> Option<&Entry> {
        self.ring.entries.get(name).map(|entry| &**entry)
    }
}

impl Ring {
    fn masks<'a>(&self, names: impl Iterator<Item = &'a Name>) -> Option<Live> {
        let entries = names.filter_map(|name| self.entries.get(name));
        Masks::union(&entries.map(|entry| &*entry.job.masks).collect::<Vec<_>>())
    }

    pub fn issuer(&self, name: &str) -> Option<&dyn Issuer> {
        match name {
            VAULT_TOKEN => Some(self.vault.as_ref()?.login()),
            _ => Some(&*self.entries.get(name)?.job.issuer),
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = (&str, Vec<Arc<Shared>>)> {
        let shared = |slot: &Arc<Slot>| slot.shared().clone();
        self.entries.iter().map(move |(name, entry)| {
            let slots = match &entry.slots {
                Slots::Shared(slot) => vec![shared(slot)],
                Slots::PerSandbox(slots) => slots.read().values().map(shared).collect(),
            };
            (&**name, slots)
        })
    }
}

impl Entry {
    /// The value that `sandbox`'s requests carry.
    pub async fn lease(&self, sandbox: &Arc<Sandbox>) -> Result<Arc<Lease>, Cause> {
        let own;
        let slot = match &self.slots {
            Slots::Shared(slot) => slot,
            Slots::PerSandbox(_) if !sandbox.is_live() => return Err("its sandbox ended".into()),
            Slots::PerSandbox(_) => {
                own = self.slot(sandbox);
                &own
            }
        };
        slot.lease().await
    }

    fn slot(&self, sandbox: &Arc<Sandbox>) -> Arc<Slot> {
        match &self.slots {
            Slots::Shared(slot) => slot.clone(),
            Slots::PerSandbox(slots) => {
                let found = slots.read().get(&sandbox.id).cloned();
                found.unwrap_or_else(|| self.open(slots, sandbox))
            }
        }
    }

    fn is_local(&self) -> bool {
        matches!(self.spec.source, Source::Env(_) | Source::File(_))
    }

    fn open(
        &self,
        slots: &Arc<RwLock<HashMap<Arc<str>, Arc<Slot>>>>,
        sandbox: &Arc<Sandbox>,
    ) -> Arc<Slot> {
        let mut all = slots.write();
        let slot = all.entry(sandbox.id.clone()).or_insert_with(|| {
            let slot = start(&self.job, Some(sandbox.clone()));
            let ended = slot.shared().ended.clone();
            let (slots, sandbox) = (Arc::downgrade(slots), sandbox.clone());
            tokio::spawn(async move {
                ended.run_until_cancelled(end_of(&sandbox)).await;
                if let Some(slots) = slots.upgrade() {
                    slots.write().remove(&sandbox.id);
                }
                ended.cancel();
            });
            slot
        });
        slot.clone()
    }

    fn shared(&self) -> Option<&Arc<Slot>> {
        match &self.slots {
            Slots::Shared(slot) => Some(slot),
            Slots::PerSandbox(_) => None,
        }
    }
}

async fn end_of(sandbox: &Sandbox) {
    match sandbox.expires {
        Some(expires) => drop(tokio::time::timeout(left(expires), sandbox.ended()).await),
        None => sandbox.ended().await,
    }
}

fn start(job: &Arc<Job>, sandbox: Option<Arc<Sandbox>>) -> Arc<Slot> {
    Arc::new(keep(job, sandbox, &job.leases.closing))
}

struct Builder<'a> {
    specs: &'a Specs,
    sent: HashSet<&'a str>,
    local: &'a Local,
    old: Option<&'a Ring>,
    /// The entries that carry over from `old`.
    kept: HashSet<Name>,
    ring: Ring,
}

impl Builder<'_> {
    /// Adds a secret after those from which it is made.
    fn add(&mut self, name: &Name) {
        let spec = self.specs.secrets.get(name);
        let Some(spec) = spec.filter(|_| !self.ring.entries.contains_key(name)) else {
            return;
        };
        spec.needs.iter().for_each(|need| self.add(need));
        let sent = self.sent.contains(&**name);
        let old = self.old.and_then(|old| old.entries.get(name));
        let unchanged = |old: &&Arc<Entry>| {
            old.spec == *spec
                && old.job.sent == sent
                && (old.job.is_login
                    || !self.local.is_login(name)
                    || !matches!(spec.source, Source::File(_)))
                && spec.needs.iter().all(|need| self.kept.contains(need))
                && (!matches!(spec.source, Source::Vault(_)) || self.kept_vault().is_some())
        };
        let entry = match old.filter(unchanged) {
            Some(old) => {
                if matches!(spec.source, Source::Vault(_)) {
                    self.vault();
                }
                self.kept.insert(name.clone());
                old.clone()
            }
            None => Arc::new(self.entry(name, spec, sent, old.map(|old| &**old))),
        };
        self.ring.entries.insert(name.clone(), entry);
    }

    fn entry(&mut self, name: &Name, spec: &Spec, sent: bool, replaced: Option<&Entry>) -> Entry {
        let leases = self.ring.leases.clone();
        let needs = self.needs(spec.needs.iter());
        let local = self.local;
        let job = Arc::new(Job {
            is_login: local.is_login(name),
            name: name.clone(),
            issuer: source::issuer(name, spec, needs, local, &leases, || self.vault()),
            ttl: spec.ttl,
            sent,
            // What the name stood for before may still be valid.
            masks: replaced
                .map(|old| old.job.masks.clone())
                .unwrap_or_default(),
            leases: leases.clone(),
            tasks: leases.keepers.clone(),
        });
        let books = leases.books().filter(|_| sent);
        Entry {
            spec: spec.clone(),
            slots: match spec.per_sandbox {
                true => Slots::PerSandbox(Arc::default()),
                false => Slots::Shared(start(&job, None)),
            },
            job,
            uses: books.map(|books| books.uses.with_label_values(&[&**name])),
        }
    }

    fn vault(&mut self) -> Arc<Vault> {
        let vault = self.ring.vault.clone().or_else(|| self.kept_vault());
        let vault = vault.unwrap_or_else(|| {
            let needs = self.needs(self.specs.vault.needs().into_iter());
            Arc::new(Vault::start(&self.specs.vault, needs, &self.ring.leases))
        });
        self.ring.vault.insert(vault).clone()
    }

    fn kept_vault(&self) -> Option<Arc<Vault>> {
        let settings = &self.specs.vault;
        let same_need = settings.needs().is_none_or(|need| self.kept.contains(need));
        (self.old?.vault.clone()).filter(|vault| vault.settings == *settings && same_need)
    }

    fn needs<'a>(&self, names: impl Iterator<Item = &'a Name>) -> Needs {
        let slot = |name: &Name| self.ring.entries.get(name)?.shared().cloned();
        let slots = names.filter_map(|name| Some((name.clone(), slot(name)?)));
        Needs(slots.collect())
    }
}
