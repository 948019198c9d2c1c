//! Wires the parts into a running gateway, and drains it at the end.

mod listen;
mod reload;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use arc_swap::ArcSwap;
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

pub use listen::connection_cap;

use crate::admin::{self, Admin};
use crate::metrics::Metrics;
use crate::proxy::{self, Gateway, Snapshot};
use crate::tls::{self, Authority, Interceptor, Trust};
use crate::upstream::Dialer;
use crate::{audit, config};

/// How long the start waits for the first value of each secret.
const FIRST_FETCH: Duration = Duration::from_secs(2);

pub struct Options {
    pub source: config::Source,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub allow_anonymous: bool,
    pub state_dir: PathBuf,
    pub imported_ca: Option<tls::Imported>,
    pub audit_log: audit::Destination,
    pub dns: Option<SocketAddr>,
    pub proxy: proxy::Settings,
}

pub struct App {
    pub proxy_address: SocketAddr,
    pub admin_address: SocketAddr,
    admin: Arc<Admin>,
    accepting: JoinHandle<()>,
    reload: Arc<Notify>,
    _background: JoinSet<()>,
}

impl App {
    pub async fn start(options: Options) -> anyhow::Result<Self> {
        let config = options.source.load()?;
        anyhow::ensure!(
            options.listen.ip().is_loopback() || options.allow_anonymous,
            "anyone who can reach {} could use your secrets; listen on loopback, or pass \
             --allow-anonymous if only your sandboxes can reach that address",
            options.listen
        );
        let authority = Arc::new(Authority::open(
            &options.state_dir,
            options.imported_ca.as_ref(),
        )?);
        let listener = listen::bind(options.listen).context("--listen")?;
        let admin_listener = listen::bind(options.admin).context("--admin")?;
        let (proxy_address, admin_address) = (listener.local_addr()?, admin_listener.local_addr()?);
        let audit = audit::Log::open(&options.audit_log)
            .with_context(|| format!("cannot open the audit log {}", options.audit_log))?;
        let _ = audit
            .commit(
                "start",
                &json!({ "version": env!("CARGO_PKG_VERSION"), "listen": proxy_address }),
            )
            .await;

        let metrics = Arc::new(Metrics::new()?);
        let trust = Trust::system(&authority.certificates());
        let dialer = Arc::new(Dialer::new(
            trust,
            options.dns,
            vec![proxy_address, admin_address],
        ));
        reload::announce(&config, &audit, &metrics);
        let snapshot = Snapshot::new(config.policy, &config.secrets, &dialer, &metrics, None);
        let _ = timeout(FIRST_FETCH, snapshot.keyring.settled()).await;
        let gateway = Arc::new(Gateway {
            snapshot: ArcSwap::from_pointee(snapshot),
            interceptor: Interceptor::new(authority.clone())?,
            audit,
            metrics: metrics.clone(),
            clients: proxy::Clients::default(),
            settings: options.proxy,
        });

        let admin = Arc::new(Admin {
            gateway: gateway.clone(),
            draining: false.into(),
        });
        let reload = Arc::new(Notify::new());
        let reloader = reload::Reloader {
            source: options.source,
            gateway: gateway.clone(),
            dialer,
            asked: reload.clone(),
        };
        let mut background = JoinSet::new();
        background.spawn(reloader.run(config.files));
        background.spawn(follow_ca(authority, metrics));
        background.spawn(proxy::watch(gateway.clone()));
        background.spawn(admin::serve(admin_listener, admin.clone()));
        let accepting = tokio::spawn(proxy::accept(listener, gateway));
        Ok(Self {
            proxy_address,
            admin_address,
            admin,
            accepting,
            reload,
            _background: background,
        })
    }

    pub fn reload(&self) {
        self.reload.notify_one();
    }

    /// Takes no new connection, lets those in flight finish until `deadline` ends, then cuts them.
    pub async fn stop(self, deadline: impl Future<Output = ()>) {
        let gateway = &self.admin.gateway;
        self.admin.draining.store(true, Ordering::Relaxed);
        self.accepting.abort();
        let _ = self.accepting.await;
        gateway.clients.finish_all();
        let all_closed = async || {
            while gateway.clients.len() > 0 {
                sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::select! {
            () = all_closed() => {}
            () = deadline => {
                gateway.clients.abort_all();
                all_closed().await;
                // HTTP/2 streams end in tasks of their own.
                sleep(Duration::from_millis(50)).await;
            }
        }
        gateway.audit.note_unlisted();
        let _ = gateway
            .audit
            .commit("stop", &json!({ "version": env!("CARGO_PKG_VERSION") }))
            .await;
    }
}

/// Takes up a rotated or replaced CA.
async fn follow_ca(authority: Arc<Authority>, metrics: Arc<Metrics>) {
    let mut reported = None;
    loop {
        let expiry = authority
            .expires()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        metrics.ca_expiry.set(expiry.as_secs() as i64);
        sleep(Duration::from_secs(1)).await;
        let authority = authority.clone();
        let Ok(refreshed) = tokio::task::spawn_blocking(move || authority.refresh()).await else {
            return;
        };
        if let Ok(true) = refreshed {
            tracing::info!("a new CA now signs");
        }
        let failure = refreshed.err().map(|error| error.to_string());
        if let Some(cause) = failure.as_ref().filter(|_| failure != reported) {
            tracing::error!("the last good CA stays: {cause}");
        }
        reported = failure;
    }
}
