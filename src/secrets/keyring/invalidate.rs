//! Drops a secret's values on demand, so that they are fetched anew.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use super::SecretKeyring;
use crate::secrets::SecretSpec;
use crate::secrets::lease::FetchFailure;

impl SecretKeyring {
    pub fn spec(&self, name: &str) -> Option<&SecretSpec> {
        Some(&self.table.entries.get(name)?.spec)
    }

    /// From now on no request gets this secret's current values, or any that were made from them.
    /// A secret is invalidated after all that it needs, so that it cannot read their old values.
    pub fn invalidate(&self, name: &str) {
        let entries = &self.table.entries;
        let mut names = BTreeSet::from([name]);
        while !names.is_empty() {
            for entry in names.iter().filter_map(|name| entries.get(*name)) {
                entry.invalidate();
            }
            if let Some(vault) = &self.table.vault
                && let Some(login) = vault.settings.needs().and_then(|it| self.entry(it))
                && names.contains(&*login.config.name)
            {
                vault.invalidate_token();
            }
            let is_dependent =
                |spec: &SecretSpec| spec.needs.iter().any(|it| names.contains(&**it));
            let dependents = entries
                .iter()
                .filter(|(_, entry)| is_dependent(&entry.spec));
            names = dependents.map(|(name, _)| &**name).collect();
        }
        self.table.leases.changes.fetch_add(1, Ordering::SeqCst);
    }

    /// Invalidates a secret, and waits for its new value unless each sandbox has its own.
    pub async fn refetch(&self, name: &str) -> Result<(), FetchFailure> {
        self.invalidate(name);
        match self.entry(name).and_then(|entry| entry.shared()) {
            Some(slot) => slot.lease().await.map(drop),
            None => Ok(()),
        }
    }
}
