//! A policy with everything that runs for it. A reload swaps the whole.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::share::DEFAULT_CAP;
use crate::common::target::Host;
use crate::net::upstream::{Dialer, Pool, Settings};
use crate::policy::{Permit, Policy};
use crate::scan::leak;
use crate::scan::mask::Masker;
use crate::secrets::{Keyring, Leases, Specs};

pub struct Snapshot {
    /// Rises with each reload, so that an open exchange can tell that it must be judged again.
    pub generation: u64,
    pub policy: Policy,
    pub keyring: Keyring,
    /// For text that the gateway itself writes down.
    pub all_secrets: Masker,
    /// Names of the secrets that are not canaries.
    real_secrets: Vec<Arc<str>>,
    leak_guard: OnceLock<Arc<leak::Guard>>,
    pools: HashMap<Settings, Arc<Pool>>,
    by_service: Vec<Arc<Pool>>,
    /// For hosts that no service lists.
    unlisted: Arc<Pool>,
}

impl Snapshot {
    /// Keeps the connections and secret values of `old` whose settings have not changed.
    pub fn new(
        policy: Policy,
        specs: &Specs,
        dialer: &Arc<Dialer>,
        leases: &Arc<Leases>,
        old: Option<&Self>,
    ) -> Self {
        let mut pools = HashMap::new();
        let mut pool = |settings: &Settings| -> Arc<Pool> {
            let kept = || old.and_then(|old| old.pools.get(settings)).cloned();
            let fresh = || Arc::new(Pool::new(dialer.clone(), settings.clone()));
            pools
                .entry(settings.clone())
                .or_insert_with(|| kept().unwrap_or_else(fresh))
                .clone()
        };
        let by_service = policy
            .services()
            .iter()
            .map(|service| pool(&service.upstream))
            .collect();
        let unlisted = pool(&Settings::default());
        let keyring = Keyring::new(leases, specs, &policy, old.map(|old| &old.keyring));
        Self {
            generation: old.map_or(0, |old| old.generation + 1),
            all_secrets: keyring.masker_for_all(),
            real_secrets: specs
                .secrets
                .keys()
                .filter(|name| !policy.canaries().contains(name))
                .cloned()
                .collect(),
            leak_guard: OnceLock::new(),
            policy,
            keyring,
            pools,
            by_service,
            unlisted,
        }
    }

    pub fn pool(&self, permit: &Permit) -> &Pool {
        let own = permit
            .service()
            .and_then(|service| self.by_service.get(service.index));
        own.unwrap_or(&self.unlisted)
    }

    pub fn masker(&self, host: &Host) -> Masker {
        self.keyring.masker_for(self.policy.secrets_for(host))
    }

    pub fn leak_guard(&self) -> Arc<leak::Guard> {
        let placeholders = self
            .policy
            .services()
            .iter()
            .flat_map(|service| &service.placeholders);
        let guard = || leak::Guard {
            secrets: self.keyring.masker(self.real_secrets.iter()),
            canaries: self.keyring.masker(self.policy.canaries().iter()),
            placeholders: placeholders
                .map(|placeholder| placeholder.value.clone())
                .collect(),
        };
        self.leak_guard.get_or_init(|| guard().into()).clone()
    }

    /// A lone sandbox may have the whole gateway; one of several, no more than half.
    pub fn cap_per_sandbox(&self, settings: &super::Settings) -> usize {
        settings
            .max_per_sandbox
            .unwrap_or(if self.policy.roles().is_empty() {
                settings.max_connections
            } else {
                DEFAULT_CAP.min(settings.max_connections.div_ceil(2))
            })
    }

    pub fn sweep(&self, now: Instant) {
        self.pools.values().for_each(|pool| pool.sweep(now));
    }
}
