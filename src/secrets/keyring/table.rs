//! Builds the entries of a policy's secrets, reusing those that a reload leaves unchanged.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::entry::Entry;
use crate::policy::{Inject, Policy};
use crate::scan::mask::Live;
use crate::secrets::lease::{ActiveSecrets, Issuer, Job, Leases, Masks, SlotSummary, VAULT_TOKEN};
use crate::secrets::source::{self, Local, Needs, Vault};
use crate::secrets::{Name, Source, Spec, Specs};

pub struct Ring {
    pub leases: Arc<Leases>,
    pub entries: HashMap<Name, Arc<Entry>>,
    vault: Option<Arc<Vault>>,
}

impl Ring {
    pub fn new(leases: &Arc<Leases>, specs: &Specs, policy: &Policy, old: Option<&Self>) -> Self {
        let credentials = || policy.services().iter().flat_map(|s| &s.credential);
        let sent = credentials()
            .map(|credential| &*credential.secret)
            .collect();
        let mut builder = Builder {
            specs,
            sent,
            local: &Local::new(specs, policy),
            old,
            kept: HashSet::new(),
            ring: Self {
                leases: leases.clone(),
                entries: HashMap::new(),
                vault: None,
            },
        };
        for name in specs.secrets.keys() {
            builder.add(name);
        }
        let ring = builder.ring;
        for credential in credentials() {
            if let Inject::Basic { user } = &credential.inject
                && let Some(entry) = ring.entries.get(&credential.secret)
            {
                entry.job.masks.add_user(user);
            }
        }
        ring
    }

    pub fn masks<'a>(&self, names: impl Iterator<Item = &'a Name>) -> Option<Live> {
        let entries = names.filter_map(|name| self.entries.get(name));
        Masks::union(&entries.map(|entry| &*entry.job.masks).collect::<Vec<_>>())
    }
}

impl ActiveSecrets for Ring {
    fn source(&self, name: &str) -> Option<&dyn Issuer> {
        match name {
            VAULT_TOKEN => Some(self.vault.as_ref()?.login()),
            _ => Some(&*self.entries.get(name)?.job.issuer),
        }
    }

    fn summaries(&self) -> Vec<(&str, SlotSummary)> {
        let entries = self.entries.iter();
        Vec::from_iter(entries.map(|(name, entry)| (&**name, entry.summary())))
    }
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
    /// Adds a secret after the secrets that it depends on.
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
            // The replaced secret's values may still be valid, so they stay masked.
            masks: replaced
                .map(|old| old.job.masks.clone())
                .unwrap_or_default(),
            leases: leases.clone(),
            tasks: leases.keepers.clone(),
        });
        Entry::new(spec, job)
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
