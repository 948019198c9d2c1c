//! The secrets that one policy's services use.

use std::collections::HashMap;
use std::sync::Arc;

use super::vault::Vault;
use super::{Slot, Specs};
use crate::mask::Masker;
use crate::metrics::Metrics;
use crate::policy::{Inject, Policy};
use crate::refusal::Refusal;
use crate::secret::Secret;
use crate::upstream::Dialer;

pub struct Keyring {
    slots: HashMap<Arc<str>, Arc<Slot>>,
    vault: Arc<Vault>,
}

impl Keyring {
    /// Starts fetching. Whatever is unchanged since `old` carries over, value and all.
    pub fn new(
        specs: &Specs,
        policy: &Policy,
        dialer: &Arc<Dialer>,
        metrics: &Arc<Metrics>,
        old: Option<&Self>,
    ) -> Self {
        let same_vault = old
            .map(|old| &old.vault)
            .filter(|vault| vault.settings == specs.vault);
        let vault = same_vault
            .cloned()
            .unwrap_or_else(|| Arc::new(Vault::new(specs.vault.clone(), dialer.clone())));
        let mut slots = HashMap::new();
        for (name, spec) in &specs.secrets {
            let slot = match old.and_then(|old| old.slots.get(name)) {
                Some(slot) if slot.spec == *spec && same_vault.is_some() => slot.clone(),
                replaced => Arc::new(Slot::start(
                    name.clone(),
                    spec.clone(),
                    replaced.map(|slot| slot.masks.clone()).unwrap_or_default(),
                    vault.clone(),
                    metrics.clone(),
                )),
            };
            slots.insert(name.clone(), slot);
        }
        for credential in policy.services().iter().flat_map(|s| &s.credential) {
            if let (Inject::Basic { user }, Some(slot)) =
                (&credential.inject, slots.get(&credential.secret))
            {
                slot.masks.add_user(user);
            }
        }
        Self { slots, vault }
    }

    /// A secret's value, for the gateway's own use. It waits for a fetch that is under way.
    pub async fn value(&self, name: &str) -> Result<Secret, Refusal> {
        let slot = self.slot(name);
        let slot = slot.ok_or_else(|| Refusal::SecretUnavailable(name.into()))?;
        Ok(slot.lease().await?.value.clone())
    }

    /// The same without waiting.
    pub fn current(&self, name: &str) -> Option<Secret> {
        Some(self.slot(name)?.current()?.value.clone())
    }

    pub fn slot(&self, name: &str) -> Option<&Slot> {
        self.slots.get(name).map(|slot| &**slot)
    }

    pub fn masker<'a>(&self, names: impl Iterator<Item = &'a Arc<str>>) -> Masker {
        names
            .filter_map(|name| self.slot(name))
            .map(|slot| slot.masks.live.clone())
            .collect()
    }

    pub fn masker_for_all(&self) -> Masker {
        self.masker(self.slots.keys())
    }

    /// Ends when each secret has been read, or has failed to be, once.
    pub async fn settled(&self) {
        for slot in self.slots.values() {
            let _ = slot.lease().await;
        }
    }
}
