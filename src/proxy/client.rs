//! The shared state of one client connection, and the registry of open connections.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use http::HeaderMap;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::task::AbortHandle;

use super::authenticated::AuthenticatedSandbox;
use super::exchange::{AbortReason, Exchange};
use super::peer::Peer;
use super::quota::{ConnectionSlot, MemoryCharge, MemoryKind, SandboxQuota};
use super::report::{Reporter, RequestSummary};
use super::scope::OriginScope;
use super::upload_window::UploadWindow;
use super::{Gateway, Snapshot};
use crate::access::identity;
use crate::common::runtime::capacity::{CapacityCounter, CapacityGuard};
use crate::common::runtime::idle::IdleTimer;
use crate::common::{Refusal, Secret, boxed_cold};
use crate::net::stream::{BufferSize, StreamControls};

#[derive(Default)]
pub struct ClientRegistry {
    open: Mutex<HashMap<u64, Arc<ClientConnection>>>,
    /// The connections that have not authenticated, oldest first.
    unauthenticated: Mutex<BTreeSet<u64>>,
    next: AtomicU64,
    draining: AtomicBool,
}

pub struct ClientConnection {
    id: u64,
    pub gateway: Arc<Gateway>,
    pub peer: Peer,
    /// The sandbox that opened the tunnel, after a CONNECT.
    pub tunnel_owner: OnceLock<AuthenticatedSandbox>,
    /// The chain that it showed under TLS on the proxy's port. Only its key is proved so far.
    pub certificates: OnceLock<Box<[CertificateDer<'static>]>>,
    /// The sandbox that its first refused login named.
    claimed_id: OnceLock<Arc<str>>,
    /// Counts the connection against the first sandbox that used it.
    slot: OnceLock<ConnectionSlot>,
    /// Set only on HTTP/2.
    pub upload_window: OnceLock<Arc<UploadWindow>>,
    /// How many requests have begun.
    requests: AtomicU64,
    /// Work with no exchange: requests that await their verdict, and loopback traffic.
    busy_guards: CapacityCounter,
    /// Request headers or a TLS handshake are expected, so the short timeout applies.
    pub head_pending: AtomicBool,
    /// A tunnel is open, and its first request has not arrived.
    pub first_request_pending: AtomicBool,
    pub controls: Arc<StreamControls>,
    /// The connection has timed out, and must begin no further request.
    timed_out: AtomicBool,
    /// No request has begun since the watchdog's last check.
    idle: AtomicBool,
    waker: AtomicWaker,
    task: OnceLock<AbortHandle>,
    exchanges: Mutex<Vec<Weak<Exchange>>>,
    idle_timer: IdleTimer<(u64, bool, bool)>,
    ended_timer: IdleTimer<()>,
}

impl ClientRegistry {
    pub fn len(&self) -> usize {
        self.open.lock().len()
    }

    pub fn all(&self) -> Vec<Arc<ClientConnection>> {
        self.open.lock().values().cloned().collect()
    }

    /// Closes the oldest unauthenticated connection, if there are at least `least`. An honest
    /// client authenticates at once, so a flood of silent connections evicts only its own.
    pub fn evict_unauthenticated(&self, least: usize) -> bool {
        let mut unauthenticated = self.unauthenticated.lock();
        if unauthenticated.len() < least {
            return false;
        }
        let oldest = unauthenticated.pop_first();
        drop(unauthenticated);
        let client = oldest.and_then(|id| self.open.lock().get(&id).cloned());
        client.inspect(|client| client.abort()).is_some()
    }

    /// Each connection ends after its next response, or when the watchdog finds it idle.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.all().iter().for_each(|client| client.waker.wake());
    }

    pub fn are_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    pub fn abort_all(&self) {
        for client in self.all() {
            for exchange in client.exchanges() {
                exchange.abort(AbortReason::Shutdown);
            }
            client.abort();
        }
    }
}

/// Removes a connection from the registry when its task ends, however it ends.
struct Registration(Arc<ClientConnection>);

impl Drop for Registration {
    fn drop(&mut self) {
        let ClientConnection { id, gateway, .. } = &*self.0;
        gateway.clients.unauthenticated.lock().remove(id);
        gateway.clients.open.lock().remove(id);
        gateway.metrics.connections.dec();
    }
}

impl ClientConnection {
    pub fn spawn<F>(gateway: &Arc<Gateway>, peer: Peer, serve: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let clients = &gateway.clients;
        let client = Arc::new(Self {
            id: clients.next.fetch_add(1, Relaxed),
            gateway: gateway.clone(),
            peer,
            tunnel_owner: OnceLock::new(),
            certificates: OnceLock::new(),
            claimed_id: OnceLock::new(),
            slot: OnceLock::new(),
            requests: AtomicU64::new(0),
            busy_guards: CapacityCounter::default(),
            head_pending: AtomicBool::new(true),
            first_request_pending: AtomicBool::new(false),
            controls: StreamControls::new(BufferSize::Small),
            upload_window: OnceLock::new(),
            ended_timer: IdleTimer::default(),
            timed_out: AtomicBool::new(false),
            idle: AtomicBool::new(false),
            waker: AtomicWaker::new(),
            task: OnceLock::new(),
            exchanges: Mutex::default(),
            idle_timer: IdleTimer::default(),
        });
        clients.open.lock().insert(client.id, client.clone());
        clients.unauthenticated.lock().insert(client.id);
        gateway.metrics.connections.inc();
        let registration = Registration(client.clone());
        let work = Box::pin(serve(client.clone()));
        let task = tokio::spawn(async move {
            let _registration = registration;
            work.await;
        });
        client.task.get_or_init(|| task.abort_handle());
    }

    /// Inside a tunnel, the caller is the sandbox that opened it. No header there can change that.
    pub async fn sandbox_for(
        &self,
        snapshot: &Snapshot,
        headers: &HeaderMap,
    ) -> Result<AuthenticatedSandbox, Refusal> {
        match self.tunnel_owner.get() {
            Some(sandbox) => Ok(sandbox.clone()),
            None => boxed_cold(self.authenticate(snapshot, identity::password(headers))).await,
        }
    }

    pub async fn authenticate(
        &self,
        snapshot: &Snapshot,
        password: Option<Secret>,
    ) -> Result<AuthenticatedSandbox, Refusal> {
        let (gateway, peer) = (&self.gateway, &self.peer);
        let chain = self.certificates.get().map_or(&[][..], |chain| chain);
        let sandbox = AuthenticatedSandbox::authenticate(
            gateway,
            snapshot,
            peer,
            password,
            chain,
            &self.claimed_id,
        )
        .await?;
        self.take_slot(|| (sandbox.quota).connection(snapshot.cap_per_sandbox(&gateway.settings)))?;
        Ok(sandbox)
    }

    /// Without `sandbox`, the request is attributed to the tunnel's owner, if there is one.
    pub fn reporter<'a>(
        &'a self,
        sandbox: Option<&'a AuthenticatedSandbox>,
        summary: RequestSummary<'a>,
    ) -> Reporter<'a> {
        let sandbox = sandbox.or(self.tunnel_owner.get());
        Reporter {
            gateway: &self.gateway,
            peer: &self.peer,
            claimed_id: self.claimed_id.get().map(|id| &**id),
            sandbox: sandbox.map(AuthenticatedSandbox::sandbox),
            summary,
        }
    }

    /// For a refusal that ends the connection, where there is no request to refuse.
    pub fn connection_reporter<'a>(&'a self, scope: &'a OriginScope) -> Reporter<'a> {
        self.reporter(None, RequestSummary::within(scope))
    }

    pub fn take_slot(
        &self,
        take: impl FnOnce() -> Result<ConnectionSlot, Refusal>,
    ) -> Result<(), Refusal> {
        if self.slot.get().is_none() {
            let _ = self.slot.set(take()?);
            self.controls.set_buffers(self.buffers());
            self.gateway.clients.unauthenticated.lock().remove(&self.id);
        }
        Ok(())
    }

    pub fn quota(&self) -> &SandboxQuota {
        (self.slot.get()).map_or(&self.gateway.quotas.unauthenticated, |slot| &slot.quota)
    }

    pub fn buffers(&self) -> BufferSize {
        (self.slot.get()).map_or(BufferSize::Small, |slot| slot.buffers.size)
    }

    /// The cap on one sandbox's connections, and on its requests.
    pub fn cap(&self) -> usize {
        (self.gateway.snapshot.load()).cap_per_sandbox(&self.gateway.settings)
    }

    pub fn charge(&self, kind: MemoryKind) -> MemoryCharge {
        self.quota().charge(kind, self.cap())
    }

    pub fn begin_request(&self) {
        self.requests.fetch_add(1, Relaxed);
        self.head_pending.store(false, Relaxed);
        self.first_request_pending.store(false, Relaxed);
        self.idle.store(false, Relaxed);
    }

    /// The watchdog does not treat the connection as idle until the guard is dropped.
    pub fn busy(&self) -> Option<CapacityGuard> {
        self.busy_guards.try_acquire(1, usize::MAX)
    }

    pub fn is_busy(&self) -> bool {
        self.busy_guards.get() > 0
    }

    pub fn track(&self, exchange: &Arc<Exchange>) {
        let mut exchanges = self.exchanges.lock();
        exchanges.retain(|exchange| exchange.strong_count() > 0);
        exchanges.push(Arc::downgrade(exchange));
    }

    pub fn exchanges(&self) -> Vec<Arc<Exchange>> {
        let mut exchanges = self.exchanges.lock();
        exchanges.retain(|exchange| exchange.strong_count() > 0);
        exchanges.iter().filter_map(Weak::upgrade).collect()
    }

    /// For how long the watchdog has seen no change on the connection.
    pub fn idle_for(&self, has_exchanges: bool, now: Instant) -> Duration {
        if self.is_busy() {
            self.idle_timer.reset();
        }
        let head_pending = self.head_pending.load(Relaxed);
        let state = (self.requests.load(Relaxed), head_pending, has_exchanges);
        self.idle_timer.observe(state, now)
    }

    /// For how long the watchdog has seen the tunnel's sandbox revoked or expired.
    pub fn ended_for(&self, now: Instant) -> Duration {
        match self.tunnel_owner.get() {
            Some(sandbox) if !sandbox.sandbox().is_live() => self.ended_timer.observe((), now),
            _ => Duration::ZERO,
        }
    }

    pub fn set_idle(&self) {
        if !self.idle.swap(true, Relaxed) {
            self.waker.wake();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.idle.load(Relaxed)
    }

    pub fn time_out(&self) {
        self.timed_out.store(true, Relaxed);
        self.waker.wake();
    }

    /// `set_idle` and the start of a drain also wake the task.
    pub fn poll_timeout(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        match self.timed_out.load(Relaxed) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    /// Runs `work` unless the connection times out first.
    pub async fn until_timeout<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = std::future::poll_fn(|cx| self.poll_timeout(cx)) => None,
        }
    }

    pub fn abort(&self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}
