//! Wires the parts into a running gateway, and drains it at the end.

pub mod admin;
mod certificates;
mod client_access;
mod listen;
mod options;
mod reload;
mod secrets;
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

pub use listen::{Listen, connection_cap, local_url};
pub use options::{Options, Vet, default_state_dir};
pub use store_records::merges;

use crate::access::approval::Approvals;
use crate::access::identity::Identities;
use crate::access::limits::Limits;
use crate::common::runtime::tasks::{endless, supervised};
use crate::net::tls::{self, Authority, Interceptor, Trust};
use crate::net::upstream::Dialer;
use crate::net::{descriptors, dns};
use crate::proxy::{self, Door, Gateway, Snapshot};
use crate::secrets::Leases;
use crate::store::Store;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::{audit, otlp};
use admin::{Admin, Signpost};

/// How long start-up waits for the first value of each secret.
const FIRST_FETCH: Duration = Duration::from_secs(2);

/// How long shutdown waits for aborted connections to write their last audit records.
const LAST_RECORDS: Duration = Duration::from_secs(2);

/// How long shutdown waits for the store, whose disk may be stalled.
const LAST_WRITES: Duration = Duration::from_secs(8);

pub struct App {
    pub proxy_address: SocketAddr,
    pub admin_address: SocketAddr,
    /// Further listeners, each with its kind.
    pub other_addresses: Vec<(&'static str, SocketAddr)>,
    admin: Arc<Admin>,
    leases: Arc<Leases>,
    export: Option<otlp::Export>,
    accepting: JoinSet<()>,
    closing: CancellationToken,
    reload: Arc<Notify>,
    _signpost: Option<Signpost>,
    background: JoinSet<()>,
}

impl App {
    pub async fn start(mut options: Options) -> anyhow::Result<Self> {
        let config = options.source.load()?;
        (options.vet)(&config)?;
        reload::check_tests(&config)?;
        client_access::configure(&mut options, &config.policy)?;
        options.proxy.sandbox = options.sandbox;
        let authority = Arc::new(Authority::open(
            &options.state_dir,
            options.imported_ca.as_ref(),
        )?);
        let store = Store::open(&options.store, &options.state_dir).await?;
        let listener = options.listen.open().context("--listen")?;
        let admin_listener = listen::bind(options.admin).context("--admin")?;
        let (proxy_address, admin_address) = (listener.local_addr()?, admin_listener.local_addr()?);
        let mut background = JoinSet::new();
        let mut other_addresses = Vec::new();
        let proxy_tls = options.tls.as_ref().map(tls::Listener::config);
        let mut doors = vec![(listener, Door::Proxy(proxy_tls.transpose()?))];
        for &address in &options.transparent {
            let listener = listen::bind(address).context("--transparent")?;
            other_addresses.push(("transparent", listener.local_addr()?));
            doors.push((listener, Door::Transparent));
        }
        for (listener, door) in options.listeners {
            doors.push((Listen::Socket(listener).open()?, door));
        }
        for &address in &options.dns_listen {
            let server = dns::Server::bind(address, &options.dns_answers).await;
            let server =
                server.with_context(|| format!("--dns-listen: cannot listen on {address}"))?;
            other_addresses.push(("dns", server.address()?));
            background.spawn(endless("DNS", server.run()));
        }
        let key = audit::SigningKey::open(&options.state_dir, options.audit_key.as_deref())
            .context("cannot use the audit log's signing key")?;
        if options.proxy.sandbox.is_some() {
            // Never rotate: the sandbox's mounts protect only the log file that it started with.
            options.audit_rotation = audit::Rotation::default();
        }
        let audit = audit::Log::open(&options.audit_log, key, options.audit_rotation)
            .with_context(|| format!("cannot open the audit log {}", options.audit_log))?;

        let metrics = Arc::new(Metrics::new()?);
        let trust = Trust::system(&authority.certificates());
        let mut own: Vec<_> = other_addresses
            .iter()
            .map(|&(_, address)| address)
            .collect();
        own.extend([proxy_address, admin_address]);
        let dialer = Arc::new(Dialer::new(trust, options.dns, options.parent, own));
        let export = (options.otlp)
            .map(|collector| otlp::Export::start(collector, dialer.clone(), &audit, &metrics))
            .transpose()
            .context("--otlp-endpoint")?;
        let start = json!({ "version": env!("CARGO_PKG_VERSION"), "listen": proxy_address });
        let _ = audit.commit("start", &start).await;
        reload::announce(&config, &audit, &metrics);
        (store.keep_copy(&options.state_dir, merges(), Some(audit.clone()))).await?;
        background.spawn(endless("store copy", store.clone().maintain_copy()));
        let leases = Leases::start(
            dialer.clone(),
            store.clone(),
            audit.clone(),
            &metrics,
            &options.state_dir,
        )?;
        let snapshot = Snapshot::new(config.policy, &config.secrets, &dialer, &leases, None);
        let _ = timeout(FIRST_FETCH, snapshot.keyring.settled()).await;
        let identities =
            Identities::start(store.clone(), dialer.clone(), audit.clone(), &metrics).await?;
        background.spawn(endless("revocations", identities.clone().run()));
        let approvals = Arc::new(Approvals::new(store.clone(), audit.clone(), &metrics)?);
        background.spawn(endless("approvals", approvals.clone().run()));
        let limits = Limits::start(store.clone(), audit.clone(), &metrics)?;
        let gateway = Arc::new(Gateway {
            approvals,
            limits,
            dialer: dialer.clone(),
            identities,
            store,
            shares: proxy::Shares::new(descriptors::for_clients()),
            snapshot: ArcSwap::from_pointee(snapshot),
            interceptor: Interceptor::new(authority.clone())?,
            audit,
            metrics: metrics.clone(),
            clients: proxy::Clients::default(),
            settings: options.proxy,
            refusal_tap: Default::default(),
        });

        // No endpoint file under TLS, since a client would also need the certificate's name.
        let url = local_url(admin_address, false);
        let raise =
            || Signpost::raise(&options.state_dir, &url, gateway.settings.sandbox.is_some());
        let signpost = options.admin_tls.is_none().then(raise).transpose()?;
        let admin_tls = options.admin_tls.as_ref().map(tls::Listener::config);
        let advertise = options
            .advertise
            .unwrap_or_else(|| local_url(proxy_address, options.tls.is_some()));
        let admin = Arc::new(Admin::new(
            gateway.clone(),
            &options.state_dir,
            admin_tls.transpose()?,
            options.operators,
            advertise,
        )?);
        let reload = Arc::new(Notify::new());
        let reloader = reload::Reloader {
            source: options.source,
            vet: options.vet,
            gateway: gateway.clone(),
            leases: leases.clone(),
            asked: reload.clone(),
        };
        background.spawn(endless("reload", reloader.run(config.files)));
        let renewals = certificates::follow(authority, [options.tls, options.admin_tls], metrics);
        background.spawn(endless("certificates", renewals));
        background.spawn(endless(
            "clean-up",
            store_records::clean_up(gateway.clone()),
        ));
        background.spawn(endless("marks", proxy::follow_store(gateway.clone())));
        background.spawn(endless("watchdog", proxy::watch(gateway.clone())));
        background.spawn(endless(
            "admin",
            admin::serve(admin_listener, admin.clone()),
        ));
        let (mut accepting, closing) = (JoinSet::new(), CancellationToken::new());
        for (listener, door) in doors {
            let accept = proxy::accept(listener, door, gateway.clone(), closing.clone());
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
            _signpost: signpost,
            background,
        })
    }

    pub fn audit(&self) -> &audit::Log {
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

    /// Stops accepting, lets open connections finish until `deadline` completes, then aborts them.
    pub async fn stop(mut self, deadline: impl Future<Output = ()>) {
        let gateway = &self.admin.gateway;
        self.admin.draining.store(true, Ordering::Relaxed);
        gateway.clients.drain();
        self.closing.cancel();
        while self.accepting.join_next().await.is_some() {}
        gateway.approvals.drain();
        let all_closed = async || {
            // HTTP/2 streams end in tasks of their own, and each has a record to write.
            while gateway.clients.len() + gateway.shares.requests() > 0 {
                sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::select! {
            () = all_closed() => {}
            () = deadline => {
                gateway.clients.abort_all();
                let _ = timeout(LAST_RECORDS, all_closed()).await;
            }
        }
        self.leases.shutdown().await;
        self.background.shutdown().await;
        if timeout(LAST_WRITES, store_records::close(gateway))
            .await
            .is_err()
        {
            tracing::warn!("the store does not answer, so it is left as it is");
        }
        gateway.audit.note_all_unlisted();
        let stop = json!({ "version": env!("CARGO_PKG_VERSION") });
        let _ = gateway.audit.commit("stop", &stop).await;
        gateway.audit.close().await;
        if let Some(export) = self.export {
            export.close().await;
        }
    }
}
