//! One client connection's shared state, and the register of all that are open.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::Gateway;
use super::connect::Handoff;
use super::exchange::{Cut, Exchange};
use super::peer::Peer;
use super::share::{Charge, Memory, Seat, Share};
use super::upload_window::UploadWindow;
use super::visitor::Visitor;
use crate::common::refusal::Refusal;
use crate::common::runtime::capacity::{Count, Place};
use crate::net::stream::{BufferSize, Controls};

#[derive(Default)]
pub struct Clients {
    open: Mutex<HashMap<u64, Arc<Client>>>,
    /// Those that have yet to say who they are, oldest first.
    strangers: Mutex<BTreeSet<u64>>,
    next: AtomicU64,
    draining: AtomicBool,
}

pub struct Client {
    id: u64,
    pub gateway: Arc<Gateway>,
    pub peer: Peer,
    /// Whoever opened the tunnel, once there is one.
    pub visitor: OnceLock<Visitor>,
    /// In the count of the first sandbox that used the connection.
    seat: OnceLock<Seat>,
    /// Only in HTTP/2.
    pub upload_window: OnceLock<Arc<UploadWindow>>,
    /// Requests begun.
    requests: AtomicU64,
    /// Work that may have no exchange: it awaits its verdict, or does not leave the machine.
    work: Count,
    /// A request head or a handshake is due, so the short timeout applies.
    pub awaited: AtomicBool,
    /// A tunnel is open, and its first request has not come.
    pub unused: AtomicBool,
    pub controls: Arc<Controls>,
    /// It has been silent for too long, and is to begin nothing more.
    late: AtomicBool,
    /// No request has begun for a moment.
    lulled: AtomicBool,
    waker: AtomicWaker,
    task: OnceLock<AbortHandle>,
    exchanges: Mutex<Vec<Weak<Exchange>>>,
    /// What takes the connection over once the current reply is out.
    pub handoff: Mutex<Option<Handoff>>,
    quiet: Quiet<(u64, bool, bool)>,
    ended: Quiet<()>,
}

impl Clients {
    pub fn len(&self) -> usize {
        self.open.lock().len()
    }

    pub fn all(&self) -> Vec<Arc<Client>> {
        self.open.lock().values().cloned().collect()
    }

    /// Drops the oldest connection that has not identified itself, if there are at least `least`.
    /// An honest client does so at once, so a flood of silent ones only pushes out its own.
    pub fn evict_stranger(&self, least: usize) -> bool {
        let mut strangers = self.strangers.lock();
        let oldest = (strangers.len() >= least)
            .then(|| strangers.pop_first())
            .flatten();
        drop(strangers);
        let client = oldest.and_then(|id| self.open.lock().get(&id).cloned());
        client.inspect(|client| client.abort()).is_some()
    }

    /// Each connection ends after its next reply, or when the watchdog finds it silent.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.all().iter().for_each(|client| client.waker.wake());
    }

    pub fn are_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    pub fn abort_all(&self) {
        for client in self.all() {
            client
                .exchanges()
                .iter()
                .for_each(|exchange| exchange.cut(Cut::Shutdown));
            client.abort();
        }
    }
}

/// Takes a client off the register when its task ends, however it ends.
struct Registered(Arc<Client>);

impl Drop for Registered {
    fn drop(&mut self) {
        let Client {
            id,
            gateway,
            handoff,
            ..
        } = &*self.0;
        drop(handoff.lock().take());
        gateway.clients.strangers.lock().remove(id);
        gateway.clients.open.lock().remove(id);
        gateway.metrics.connections.dec();
    }
}

impl Client {
    pub fn spawn<F>(gateway: &Arc<Gateway>, peer: Peer, serve: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let client = Arc::new(Self {
            id: gateway.clients.next.fetch_add(1, Relaxed),
            gateway: gateway.clone(),
            peer,
            visitor: OnceLock::new(),
            seat: OnceLock::new(),
            requests: AtomicU64::new(0),
            work: Count::default(),
            awaited: AtomicBool::new(true),
            unused: AtomicBool::new(false),
            controls: Controls::new(BufferSize::Small),
            upload_window: OnceLock::new(),
            ended: Quiet::default(),
            late: AtomicBool::new(false),
            lulled: AtomicBool::new(false),
            waker: AtomicWaker::new(),
            task: OnceLock::new(),
            exchanges: Mutex::default(),
            handoff: Mutex::default(),
            quiet: Quiet::default(),
        });
        gateway
            .clients
            .open
            .lock()
            .insert(client.id, client.clone());
        gateway.clients.strangers.lock().insert(client.id);
        gateway.metrics.connections.inc();
        let registered = Registered(client.clone());
        let work = Box::pin(serve(client.clone()));
        let task = tokio::spawn(async move {
            let _registered = registered;
            work.await;
        });
        client.task.get_or_init(|| task.abort_handle());
    }

    pub fn seat(&self, take: impl FnOnce() -> Result<Seat, Refusal>) -> Result<(), Refusal> {
        if self.seat.get().is_none() {
            let _ = self.seat.set(take()?);
            self.controls.set_buffers(self.buffers());
            self.gateway.clients.strangers.lock().remove(&self.id);
        }
        Ok(())
    }

    pub fn share(&self) -> &Share {
        (self.seat.get()).map_or(&self.gateway.shares.strangers, |seat| &seat.share)
    }

    pub fn buffers(&self) -> BufferSize {
        (self.seat.get()).map_or(BufferSize::Small, |seat| seat.buffers.size)
    }

    /// On one sandbox's connections, and on its requests.
    pub fn cap(&self) -> usize {
        (self.gateway.snapshot.load()).cap_per_sandbox(&self.gateway.settings)
    }

    pub fn charge(&self, kind: Memory) -> Charge {
        self.share().charge(kind, self.cap())
    }

    pub fn begin_request(&self) {
        self.requests.fetch_add(1, Relaxed);
        self.awaited.store(false, Relaxed);
        self.unused.store(false, Relaxed);
        self.lulled.store(false, Relaxed);
    }

    /// Keeps the watchdog from taking the connection for idle, until the result is dropped.
    pub fn busy(&self) -> Option<Place> {
        self.work.take(1, usize::MAX)
    }

    pub fn is_busy(&self) -> bool {
        self.work.get() > 0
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

    /// For how long the watchdog has seen the connection in its present state.
    pub fn quiet_for(&self, working: bool, now: Instant) -> Duration {
        if self.is_busy() {
            *self.quiet.0.lock() = None;
        }
        self.quiet.observe(
            (
                self.requests.load(Relaxed),
                self.awaited.load(Relaxed),
                working,
            ),
            now,
        )
    }

    /// For how long the watchdog has seen the tunnel's sandbox revoked or expired.
    pub fn ended_for(&self, now: Instant) -> Duration {
        match self.visitor.get() {
            Some(visitor) if !visitor.sandbox().is_live() => self.ended.observe((), now),
            _ => Duration::ZERO,
        }
    }

    pub fn lull(&self) {
        if !self.lulled.swap(true, Relaxed) {
            self.waker.wake();
        }
    }

    pub fn is_lulled(&self) -> bool {
        self.lulled.load(Relaxed)
    }

    pub fn time_out(&self) {
        self.late.store(true, Relaxed);
        self.waker.wake();
    }

    /// A lull and the start of a drain wake the task too.
    pub fn poll_late(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        match self.late.load(Relaxed) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    /// Runs `work` unless the connection times out first.
    pub async fn unless_late<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = std::future::poll_fn(|cx| self.poll_late(cx)) => None,
        }
    }

    pub fn abort(&self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

/// Measures how long a value has stayed the same, so that the data path need not read a clock.
#[derive(Default)]
pub struct Quiet<T>(Mutex<Option<(T, Instant)>>);

impl<T: PartialEq> Quiet<T> {
    pub fn observe(&self, value: T, now: Instant) -> Duration {
        match &mut *self.0.lock() {
            Some((seen, since)) if *seen == value => now.duration_since(*since),
            other => {
                *other = Some((value, now));
                Duration::ZERO
            }
        }
    }
}
