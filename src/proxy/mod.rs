//! The data path. A `listener` accepts a connection, a `session` speaks HTTP on it, and every
//! request and tunnel then goes through `pipeline`, which is the security argument.

mod authenticated;
mod client;
mod exchange;
mod headers;
mod listener;
mod loopback;
mod namespace;
mod peer;
mod pipeline;
mod quota;
mod refusal_format;
mod report;
mod scope;
mod session;
mod upload_window;
mod watchdog;

#[cfg(compile_fail)]
#[path = "../../tests/compile_fail/pipeline.rs"]
mod compile_fail;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

pub use client::ClientRegistry;
#[cfg(any(test, fuzzing))]
pub use listener::socks;
pub use listener::{BACKLOG, ListenerKind, Listeners, PublishedPort, accept};
pub use namespace::Namespace;
pub use pipeline::http::internal::HOST as INTERNAL_HOST;
pub use pipeline::postgres::PostgresSessions;
pub use quota::Quotas;
pub use watchdog::{watch_store, watchdog};

use crate::access::approval::ApprovalQueue;
use crate::access::decider::DeciderClients;
use crate::access::identity::Identities;
use crate::access::limits::Limits;
use crate::common::{Host, Origin, Refusal, Sandbox, Scheme};
use crate::net::tls::TlsInterceptor;
use crate::net::upstream::Dialer;
use crate::policy::{Policy, Remedy, Team};
use crate::scan::leak;
use crate::scan::mask::{self, LivePatterns, Masker, SecretPatterns};
use crate::secrets::{LeaseManager, SecretKeyring, SecretSpecs, SourceSpec};
use crate::store::Store;
use crate::telemetry::audit::{self, RequestId};
use crate::telemetry::metrics::Metrics;
use pipeline::OriginPools;

/// The state that all connections share.
pub struct Gateway {
    pub snapshot: ArcSwap<Snapshot>,
    pub interceptor: TlsInterceptor,
    pub audit: audit::AuditLog,
    pub metrics: Arc<Metrics>,
    pub identities: Arc<Identities>,
    pub store: Store,
    pub approvals: Arc<ApprovalQueue>,
    pub limits: Limits,
    /// For the gateway's own calls, such as webhooks.
    pub dialer: Arc<Dialer>,
    pub clients: ClientRegistry,
    pub quotas: Quotas,
    pub postgres: PostgresSessions,
    pub settings: ProxySettings,
    pub refusal_observer: OnceLock<RefusalObserver>,
}

/// Called before a refusal is recorded, with a suggested rule that the audit log must not hold.
pub type RefusalObserver = Box<dyn Fn(RequestId, &Refusal, Remedy) + Send + Sync>;

pub struct ProxySettings {
    /// If set, as under `run`, every client is this sandbox and needs no login.
    pub sandbox: Option<Arc<Sandbox>>,
    /// That sandbox's network namespace, if the gateway has access to it.
    pub namespace: Option<Arc<dyn Namespace>>,
    /// Whether a policy without roles may serve any client.
    pub allow_anonymous: bool,
    /// The proxy's URL as sandboxes see it, without a login.
    pub advertise: String,
    /// The uids that a loopback listener serves without a login. `None` means all.
    pub local_users: Option<Vec<u32>>,
    /// Where a large push waits for its proof.
    pub spool_folder: Arc<Path>,
    pub max_connections: usize,
    /// Caps one sandbox's connections, and its requests in flight.
    pub max_per_sandbox: Option<usize>,
    /// How long a client has to finish its request headers or its TLS handshake.
    pub head_timeout: Duration,
    /// How long a connection may stay open with no request.
    pub idle_timeout: Duration,
    /// Whether to print a line for each request on the terminal.
    pub console: bool,
}

/// One version of the policy, with its secrets and connection pools. A reload replaces it whole.
pub struct Snapshot {
    /// Increases with each reload, so that an open exchange can tell that it must be judged again.
    pub generation: u64,
    pub policy: Policy,
    pub keyring: SecretKeyring,
    /// Masks every secret, for text that the gateway logs or shows.
    pub all_secrets: Masker,
    /// The secrets that the leak guard searches for, apart from canaries.
    guarded_secrets: Vec<Arc<str>>,
    /// One for each team, since its placeholders are exempt in its own sandboxes only.
    leak_guards: Mutex<HashMap<Team, Arc<leak::LeakGuard>>>,
    deciders: DeciderClients,
    pools: OriginPools,
    /// The login to a parent proxy, whose error pages for plain HTTP may quote it.
    parent_login: Option<LivePatterns>,
}

impl Snapshot {
    /// Keeps the connections and secret values of `old` whose settings have not changed.
    pub fn new(
        policy: Policy,
        specs: &SecretSpecs,
        dialer: &Arc<Dialer>,
        leases: &Arc<LeaseManager>,
        old: Option<&Self>,
    ) -> Self {
        let keyring = SecretKeyring::new(leases, specs, &policy, old.map(|old| &old.keyring));
        // A user chooses a supplied value, and must not get other sandboxes' requests refused by it.
        let guarded = (specs.secrets.iter()).filter(|(name, spec)| {
            spec.source != SourceSpec::Supplied && !policy.canaries().contains(name)
        });
        Self {
            generation: old.map_or(0, |old| old.generation + 1),
            all_secrets: keyring.masker_for_all(),
            guarded_secrets: guarded.map(|(name, _)| name.clone()).collect(),
            leak_guards: Mutex::default(),
            deciders: DeciderClients::default(),
            parent_login: (dialer.parent_login())
                .filter(|login| mask::why_unmaskable(login).is_none())
                .map(|login| Arc::new(ArcSwap::from_pointee(SecretPatterns::new(&[login])))),
            pools: OriginPools::new(&policy, dialer, old.map(|old| &old.pools)),
            policy,
            keyring,
        }
    }

    /// Masks the secrets that the policy can send to `host`.
    fn masker(&self, host: &Host) -> Masker {
        self.keyring.masker_for(self.policy.secrets_for(host))
    }

    fn response_masker(&self, origin: &Origin) -> Masker {
        let login = (self.parent_login.as_ref()).filter(|_| origin.scheme == Scheme::Http);
        self.masker(&origin.host).with(login.cloned())
    }

    pub fn leak_guard(&self, role: &str) -> Arc<leak::LeakGuard> {
        let team = self.policy.role(role).and_then(|role| role.team.clone());
        let services = self
            .policy
            .services()
            .iter()
            .filter(|it| it.is_visible_to(&team));
        let placeholders = services.flat_map(|service| &service.placeholders);
        let guard = || leak::LeakGuard {
            secrets: self.keyring.masker(self.guarded_secrets.iter()),
            canaries: self.keyring.masker(self.policy.canaries().iter()),
            placeholders: placeholders.map(|it| it.value.clone()).collect(),
        };
        let mut guards = self.leak_guards.lock();
        (guards.entry(team.clone()).or_insert_with(|| guard().into())).clone()
    }

    /// By default, the one sandbox of a policy without roles may use all connections, and a sandbox
    /// with a role half of them.
    pub fn cap_per_sandbox(&self, settings: &ProxySettings) -> usize {
        let default = match self.policy.is_anonymous() {
            true => settings.max_connections,
            false => quota::DEFAULT_CAP.min(settings.max_connections.div_ceil(2)),
        };
        settings.max_per_sandbox.unwrap_or(default)
    }
}
