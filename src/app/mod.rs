//! Wires the parts into a running gateway, and drains it at the end.

pub mod admin;
mod certificates;
mod client_access;
pub mod connector;
mod listen;
mod options;
mod reload;
mod secret_signals;
mod store_records;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwap;
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::access::approval::ApprovalQueue;
use crate::access::identity::Identities;
use crate::access::limits::Limits;
use crate::common::runtime::tasks::{supervised, supervised_forever};
use crate::common::{ANONYMOUS, Sandbox};
use crate::config::TeamHistory;
use crate::net::tls::{self, CertificateAuthority, TlsInterceptor};
use crate::net::upstream::Dialer;
use crate::net::{descriptors, dns};
use crate::proxy::{self, Gateway, ListenerKind, RefusalObserver, Snapshot};
use crate::scan::mask::Masker;
use crate::secrets::{LeaseManager, MissingSecrets, SignalFeed};
use crate::store::Store;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{audit, otlp};
use admin::{Admin, AdminEndpointFile};

pub use listen::{Listen, connection_cap, local_url};
pub use options::{AppOptions, PolicyValidator, default_state_dir};
pub use store_records::merge_rules;

/// How long start-up waits for the first value of each secret.
const FIRST_FETCH_TIMEOUT: Duration = Duration::from_secs(2);

/// How long shutdown waits for aborted connections to write their last audit records.
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long shutdown waits for the store, whose disk may be stalled.
const STORE_CLOSE_TIMEOUT: Duration = Duration::from_secs(8);

pub struct App {
    pub proxy_address: SocketAddr,
    pub admin_address: SocketAddr,
    /// Further listeners, each with its kind.
    pub other_addresses: Vec<(&'static str, SocketAddr)>,
    admin: Arc<Admin>,
    leases: Arc<LeaseManager>,
    export: Option<otlp::OtlpExport>,
    accepting: JoinSet<()>,
    closing: CancellationToken,
    reload: Arc<Notify>,
    _endpoint_file: Option<AdminEndpointFile>,
    background: JoinSet<()>,
}

impl App {
    pub async fn start(mut options: AppOptions) -> anyhow::Result<Self> {
        let mut config = options.source.load()?;
        (options.validate_policy)(&config)?;
        reload::check_tests(&config)?;
        client_access::configure(&mut options, &config.policy)?;
        options.proxy.sandbox = options.sandbox;
        let open = || CertificateAuthority::open(&options.state_dir, options.imported_ca.as_ref());
        let authority = Arc::new(options.authority.take().map_or_else(open, Ok)?);
        let store = Store::open(&options.store, &options.state_dir).await?;
        if !config.team_faults.is_empty() {
            let mut history = TeamHistory::default();
            history.owners = reload::owners::load(&store, &config).await?;
            config = options.source.load_after(&history)?;
            (options.validate_policy)(&config)?;
            reload::check_tests(&config)?;
        }
        let listener = options.listen.open().context("--listen")?;
        let admin_listener = listen::bind(options.admin).context("--admin")?;
        let (proxy_address, admin_address) = (listener.local_addr()?, admin_listener.local_addr()?);
        let mut background = JoinSet::new();
        let mut other_addresses = Vec::new();
        let proxy_tls = options.tls.as_ref().map(tls::RenewableCert::proxy_tls);
        let mut listeners = vec![(listener, ListenerKind::Proxy(proxy_tls.transpose()?))];
        for &address in &options.transparent {
            let listener = listen::bind(address).context("--transparent")?;
            other_addresses.push(("transparent", listener.local_addr()?));
            listeners.push((listener, ListenerKind::Transparent));
        }
        for &address in &options.postgres_listen {
            let listener = listen::bind(address).context("--postgres-listen")?;
            other_addresses.push(("postgres", listener.local_addr()?));
            listeners.push((listener, ListenerKind::Postgres));
        }
        let connector_listener = options.connector_listen.map(listen::bind).transpose();
        let connector_listener = connector_listener.context("--connector-listen")?;
        if let Some(listener) = &connector_listener {
            other_addresses.push(("connector", listener.local_addr()?));
        }
        for (listener, kind) in options.listeners {
            listeners.push((Listen::Socket(listener).open()?, kind));
        }
        for &address in &options.dns_listen {
            let server = dns::StubDnsServer::bind(address, &options.dns_answers).await;
            let server =
                server.with_context(|| format!("--dns-listen: cannot listen on {address}"))?;
            other_addresses.push(("dns", server.address()?));
            background.spawn(supervised_forever("DNS", server.run()));
        }
        let key = audit::SigningKey::open(&options.state_dir, options.audit_key.as_deref())
            .context("cannot use the audit log's signing key")?;
        if options.proxy.sandbox.is_some() {
            // Never rotate: the sandbox's mounts protect only the log file that it started with.
            options.audit_rotation = audit::Rotation::default();
        }
        let audit = audit::AuditLog::open(&options.audit_log, key, options.audit_rotation)
            .with_context(|| format!("cannot open the audit log {}", options.audit_log))?;

        (options.gateway_name.iter()).for_each(|name| audit.set_gateway_name(name));
        let metrics = Arc::new(Metrics::new()?);
        let trust = authority.origin_roots().warn_if_empty();
        let others = other_addresses.iter().map(|&(_, address)| address);
        let own = others.chain([proxy_address, admin_address]).collect();
        let dialer = Arc::new(Dialer::new(trust, options.dns, options.parent, own));
        let export = (options.otlp)
            .map(|collector| otlp::OtlpExport::start(collector, dialer.clone(), &audit, &metrics))
            .transpose()
            .context("--otlp-endpoint")?;
        let start = json!({ "version": env!("CARGO_PKG_VERSION"), "listen": proxy_address });
        let _ = audit.commit("start", &start).await;
        reload::record_policy(&config, &[], &audit, &metrics);
        (store.enable_recovery(&options.state_dir, merge_rules(), Some(audit.clone()))).await?;
        if config.inputs.has_teams() {
            reload::owners::save(&store, &config);
        }
        let in_force = reload::ReloadState::of(&config);
        let copy = store.clone().maintain_copy();
        background.spawn(supervised_forever("store copy", copy));
        let leases = LeaseManager::start(
            dialer.clone(),
            store.clone(),
            audit.clone(),
            &metrics,
            &options.state_dir,
        )?;
        let signals = SignalFeed::new(store.clone());
        let snapshot = Snapshot::new(config.policy, &config.secrets, &dialer, &leases, None);
        let _ = timeout(FIRST_FETCH_TIMEOUT, snapshot.keyring.wait_until_ready()).await;
        let identities =
            Identities::start(store.clone(), dialer.clone(), audit.clone(), &metrics).await?;
        (options.proxy.sandbox.iter()).for_each(|sandbox| identities.adopt(sandbox.clone()));
        background.spawn(supervised_forever("revocations", identities.clone().run()));
        let approvals = Arc::new(ApprovalQueue::new(store.clone(), audit.clone(), &metrics)?);
        background.spawn(supervised_forever(
            "approvals",
            approvals.clone().run(identities.clone()),
        ));
        let limits = Limits::start(store.clone(), audit.clone(), &metrics)?;
        let own_url = || local_url(proxy_address, options.tls.is_some());
        options.proxy.advertise = options.advertise.unwrap_or_else(own_url);
        let gateway = Arc::new(Gateway {
            approvals,
            limits,
            dialer: dialer.clone(),
            identities,
            store,
            quotas: proxy::Quotas::new(descriptors::for_clients()),
            snapshot: ArcSwap::from_pointee(snapshot),
            interceptor: TlsInterceptor::new(authority.clone())?,
            audit,
            metrics: metrics.clone(),
            clients: proxy::ClientRegistry::default(),
            postgres: proxy::PostgresSessions::default(),
            settings: options.proxy,
            refusal_observer: Default::default(),
        });

        // No endpoint file under TLS, since a client would also need the certificate's name.
        let url = local_url(admin_address, false);
        let create_file = || {
            AdminEndpointFile::create(&options.state_dir, &url, gateway.settings.sandbox.is_some())
        };
        let endpoint_file = options.admin_tls.is_none().then(create_file).transpose()?;
        let admin_tls = options.admin_tls.as_ref().map(tls::RenewableCert::config);

        let history = audit::history::History::new(&options.audit_log, &options.state_dir);
        if gateway.settings.sandbox.is_none() {
            history.index_in_background()?;
        }
        let admin = Arc::new(Admin::new(
            gateway.clone(),
            &options.state_dir,
            admin_tls.transpose()?,
            options.operators,
            options.oidc,
            history,
            admin::Replicas::new(options.gateway_name, proxy_address.port()),
        )?);
        let reload = Arc::new(Notify::new());
        let reloader = reload::Reloader {
            source: options.source,
            validate_policy: options.validate_policy,
            gateway: gateway.clone(),
            leases: leases.clone(),
            requested: reload.clone(),
        };
        background.spawn(supervised_forever("reload", reloader.run(in_force)));
        if let Some(listener) = connector_listener {
            let tls = options
                .connector_tls
                .as_ref()
                .map(tls::RenewableCert::config);
            let connectors = connector::ConnectorListener::new(gateway.clone(), tls.transpose()?)?;
            background.spawn(supervised_forever("connectors", connectors.run(listener)));
        }
        let renewable = [options.tls, options.admin_tls, options.connector_tls];
        let renewals = certificates::watch(authority, renewable, metrics);
        background.spawn(supervised_forever("certificates", renewals));
        let clean_up = store_records::clean_up(gateway.clone());
        background.spawn(supervised_forever("clean-up", clean_up));
        if gateway.settings.sandbox.is_none() {
            let erase = store_records::erase_supplied(gateway.clone());
            background.spawn(supervised_forever("supplied values", erase));
        }
        let marks = proxy::watch_store(gateway.clone());
        background.spawn(supervised_forever("marks", marks));
        let signals = secret_signals::watch(gateway.clone(), signals);
        background.spawn(supervised_forever("secret signals", signals));
        let watchdog = proxy::watchdog(gateway.clone());
        background.spawn(supervised_forever("watchdog", watchdog));
        let admin_server = admin::serve(admin_listener, admin.clone());
        background.spawn(supervised_forever("admin", admin_server));
        let (mut accepting, closing) = (JoinSet::new(), CancellationToken::new());
        for (listener, kind) in listeners {
            let accept = proxy::accept(listener, kind, gateway.clone(), closing.clone());
            accepting.spawn(supervised("listener", accept));
        }
        Ok(Self {
            proxy_address,
            admin_address,
            other_addresses,
            admin,
            leases,
            export,
            accepting,
            closing,
            reload,
            _endpoint_file: endpoint_file,
            background,
        })
    }

    pub fn audit(&self) -> &audit::AuditLog {
        &self.admin.gateway.audit
    }

    pub fn listeners(&self) -> proxy::Listeners {
        proxy::Listeners {
            gateway: self.admin.gateway.clone(),
            closing: self.closing.clone(),
        }
    }

    pub fn reload(&self) {
        self.reload.notify_one();
    }

    /// A masker for every secret that has been read so far, except canaries.
    pub fn secret_masker(&self) -> Masker {
        let snapshot = self.admin.gateway.snapshot.load();
        snapshot.leak_guard(ANONYMOUS).secrets.clone()
    }

    /// Waits until one fetch of every secret has been tried, including this sandbox's own.
    pub async fn read_secrets(&self, sandbox: &Arc<Sandbox>) {
        let snapshot = self.admin.gateway.snapshot.load_full();
        snapshot.keyring.fetch_all(sandbox).await;
    }

    /// The secrets that may have a value which `secret_masker` does not know yet. Excludes missing
    /// ones.
    pub fn unread_secrets(&self) -> Vec<Arc<str>> {
        let gateway = &self.admin.gateway;
        let sandbox = gateway.settings.sandbox.clone();
        let sandbox = sandbox.unwrap_or_else(|| Sandbox::anonymous().into());
        gateway.snapshot.load().keyring.unfetched(&sandbox)
    }

    /// Only the first call has an effect.
    pub fn tap_refusals(&self, tap: RefusalObserver) {
        let _ = self.admin.gateway.refusal_observer.set(tap);
    }

    /// The missing secrets. From now on, a request that needs one is told not to retry.
    pub async fn give_up_on_missing_secrets(&self) -> MissingSecrets {
        let snapshot = self.admin.gateway.snapshot.load_full();
        snapshot.keyring.finalize_missing().await
    }

    /// Stops accepting, lets open connections finish until `deadline` completes, then aborts them
    /// and revokes the leases.
    pub async fn stop(mut self, deadline: impl Future<Output = ()>) {
        let gateway = &self.admin.gateway;
        self.admin.draining.store(true, Ordering::Relaxed);
        gateway.clients.drain();
        self.closing.cancel();
        while self.accepting.join_next().await.is_some() {}
        gateway.approvals.drain();
        let all_closed = async || {
            // HTTP/2 streams end in tasks of their own, and each has a record to write.
            while gateway.clients.len() + gateway.quotas.requests() > 0 {
                sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::select! {
            () = all_closed() => {}
            () = deadline => gateway.clients.abort_all(),
        }
        // Revoking waits for nothing else, since a kill may be near: a Kubernetes sidecar is sure
        // of only 2 s.
        let _ = tokio::join!(self.leases.shutdown(), timeout(ABORT_TIMEOUT, all_closed()));
        self.background.shutdown().await;
        let closed = timeout(STORE_CLOSE_TIMEOUT, store_records::close(gateway)).await;
        if closed.is_err() {
            tracing::warn!("the store does not answer, so it is left as it is");
        }
        gateway.audit.record_all_suppressed();
        let stop = json!({ "version": env!("CARGO_PKG_VERSION") });
        let _ = gateway.audit.commit("stop", &stop).await;
        gateway.audit.close().await;
        if let Some(export) = self.export {
            export.close().await;
        }
    }
}
