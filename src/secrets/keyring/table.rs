//! Builds the entries of a policy's secrets, reusing those that a reload leaves unchanged.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::entry::SecretEntry;
use crate::policy::{Inject, Policy};
use crate::scan::mask::LivePatterns;
use crate::secrets::lease::{
    ActiveSecrets, LeaseManager, MaskSet, RefreshConfig, SecretSource, SlotSummary, VAULT_TOKEN,
};
use crate::secrets::source::{self, LocalSources, SourceDependencies, VaultSession};
use crate::secrets::{SecretName, SecretSpec, SecretSpecs, SourceSpec};

pub struct SecretTable {
    pub leases: Arc<LeaseManager>,
    pub entries: HashMap<SecretName, Arc<SecretEntry>>,
    vault: Option<Arc<VaultSession>>,
}

impl SecretTable {
    pub fn new(
        leases: &Arc<LeaseManager>,
        specs: &SecretSpecs,
        policy: &Policy,
        old: Option<&Self>,
    ) -> Self {
        let credentials = || policy.services().iter().flat_map(|s| &s.credential);
        let mut builder = SecretTableBuilder {
            specs,
            injected: credentials().map(|it| &*it.secret).collect(),
            local: &LocalSources::new(specs, policy),
            old,
            reused: HashSet::new(),
            table: Self {
                leases: leases.clone(),
                entries: HashMap::new(),
                vault: None,
            },
        };
        for name in specs.secrets.keys() {
            builder.add(name);
        }
        let table = builder.table;
        for credential in credentials() {
            if let Inject::Basic { user } = &credential.inject
                && let Some(entry) = table.entries.get(&credential.secret)
            {
                entry.config.masks.add_basic_user(user);
            }
        }
        table
    }

    pub fn masks<'a>(&self, names: impl Iterator<Item = &'a SecretName>) -> Option<LivePatterns> {
        let entries = names.filter_map(|name| self.entries.get(name));
        let sets: Vec<_> = entries.map(|entry| &*entry.config.masks).collect();
        MaskSet::union(&sets)
    }
}

impl ActiveSecrets for SecretTable {
    fn source(&self, name: &str) -> Option<&dyn SecretSource> {
        match name {
            VAULT_TOKEN => Some(&*self.vault.as_ref()?.login.source),
            _ => Some(&*self.entries.get(name)?.config.source),
        }
    }

    fn summaries(&self) -> Vec<(&str, SlotSummary)> {
        let entries = self.entries.iter();
        Vec::from_iter(entries.map(|(name, entry)| (&**name, entry.summary())))
    }
}

struct SecretTableBuilder<'a> {
    specs: &'a SecretSpecs,
    injected: HashSet<&'a str>,
    local: &'a LocalSources,
    old: Option<&'a SecretTable>,
    /// The entries that carry over from `old`.
    reused: HashSet<SecretName>,
    table: SecretTable,
}

impl SecretTableBuilder<'_> {
    /// Adds a secret after the secrets that it depends on.
    fn add(&mut self, name: &SecretName) {
        let spec = self.specs.secrets.get(name);
        let Some(spec) = spec.filter(|_| !self.table.entries.contains_key(name)) else {
            return;
        };
        spec.needs.iter().for_each(|need| self.add(need));
        let injected = self.injected.contains(&**name);
        let old = self.old.and_then(|old| old.entries.get(name));
        let unchanged = |old: &&Arc<SecretEntry>| {
            old.spec == *spec
                && old.config.is_injected == injected
                && (old.config.is_login_token
                    || !self.local.is_login_token(name)
                    || !matches!(spec.source, SourceSpec::File(_)))
                && spec.needs.iter().all(|need| self.reused.contains(need))
                && (!matches!(spec.source, SourceSpec::Vault(_)) || self.reusable_vault().is_some())
        };
        let entry = match old.filter(unchanged) {
            Some(old) => {
                if matches!(spec.source, SourceSpec::Vault(_)) {
                    self.vault();
                }
                self.reused.insert(name.clone());
                old.clone()
            }
            None => Arc::new(self.entry(name, spec, injected, old.map(|old| &**old))),
        };
        self.table.entries.insert(name.clone(), entry);
    }

    fn entry(
        &mut self,
        name: &SecretName,
        spec: &SecretSpec,
        injected: bool,
        replaced: Option<&SecretEntry>,
    ) -> SecretEntry {
        let leases = self.table.leases.clone();
        let needs = self.needs(spec.needs.iter());
        let local = self.local;
        let config = Arc::new(RefreshConfig {
            is_login_token: local.is_login_token(name),
            name: name.clone(),
            source: source::build_source(name, spec, needs, local, &leases, || self.vault()),
            ttl: spec.ttl,
            is_injected: injected,
            // The replaced secret's values may still be valid, so they stay masked.
            masks: replaced.map_or_else(Arc::default, |old| old.config.masks.clone()),
            leases: leases.clone(),
            tasks: leases.refresh_tasks.clone(),
        });
        SecretEntry::new(spec, config)
    }

    fn vault(&mut self) -> Arc<VaultSession> {
        let vault = self.table.vault.clone().or_else(|| self.reusable_vault());
        let vault = vault.unwrap_or_else(|| {
            let settings = &self.specs.vault;
            let needs = self.needs(settings.needs().into_iter());
            Arc::new(VaultSession::start(settings, needs, &self.table.leases))
        });
        self.table.vault.insert(vault).clone()
    }

    fn reusable_vault(&self) -> Option<Arc<VaultSession>> {
        let settings = &self.specs.vault;
        let same_need = settings.needs().is_none_or(|it| self.reused.contains(it));
        (self.old?.vault.clone()).filter(|vault| vault.settings == *settings && same_need)
    }

    fn needs<'a>(&self, names: impl Iterator<Item = &'a SecretName>) -> SourceDependencies {
        let slot = |name: &SecretName| self.table.entries.get(name)?.shared().cloned();
        let slots = names.filter_map(|name| Some((name.clone(), slot(name)?)));
        SourceDependencies(slots.collect())
    }
}
