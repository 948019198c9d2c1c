//! One client connection's shared state, and the register of all that are open.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::Gateway;
use super::connect::Handoff;
use super::exchange::{Cut, Exchange};
use super::share::Place;
use super::visitor::Visitor;
use crate::refusal::Refusal;

#[derive(Default)]
pub struct Clients {
    open: Mutex<HashMap<u64, Arc<Client>>>,
    /// Those that have yet to say who they are, oldest first.
    strangers: Mutex<BTreeSet<u64>>,
    next: AtomicU64,
}

pub struct Client {
    id: u64,
    pub gateway: Arc<Gateway>,
    pub peer: SocketAddr,
    /// Whoever opened the tunnel, once there is one.
    pub visitor: OnceLock<Visitor>,
    /// In the count of the first sandbox that used the connection.
    seat: OnceLock<Place>,
    /// Requests begun.
    requests: AtomicU64,
    /// Requests whose reply is not yet wholly handed to hyper.
    busy: AtomicUsize,
    /// A request head or a handshake is due, so the short timeout applies.
    pub awaited: AtomicBool,
    /// The client takes an orderly close for the end of what it was sent.
    pub close_means_end: AtomicBool,
    order: Mutex<Option<Order>>,
    waker: AtomicWaker,
    task: OnceLock<AbortHandle>,
    exchanges: Mutex<Vec<Weak<Exchange>>>,
    /// What takes the connection over once the current reply is out.
    pub handoff: Mutex<Option<Handoff>>,
    /// The start of a request line, if a fragment followed it.
    pub before_fragment: Mutex<Option<Vec<u8>>>,
    quiet: Quiet<(u64, bool, bool)>,
    ended: Quiet<()>,
}

/// What the connection's task has been told from outside.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// End what is in flight, then close.
    Finish,
    /// What was due has not come.
    TimeOut,
}

/// Marks a request as being answered for as long as it lives.
pub struct Busy(Arc<Client>);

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

    pub fn finish_all(&self) {
        self.all()
            .iter()
            .for_each(|client| client.tell(Order::Finish));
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
    pub fn spawn<F>(gateway: &Arc<Gateway>, peer: SocketAddr, serve: impl FnOnce(Arc<Self>) -> F)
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
            busy: AtomicUsize::new(0),
            awaited: AtomicBool::new(true),
            close_means_end: AtomicBool::new(false),
            ended: Quiet::default(),
            order: Mutex::default(),
            waker: AtomicWaker::new(),
            task: OnceLock::new(),
            exchanges: Mutex::default(),
            handoff: Mutex::default(),
            before_fragment: Mutex::default(),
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

    pub fn seat(&self, take: impl FnOnce() -> Result<Place, Refusal>) -> Result<(), Refusal> {
        if self.seat.get().is_none() {
            let _ = self.seat.set(take()?);
            self.gateway.clients.strangers.lock().remove(&self.id);
        }
        Ok(())
    }

    pub fn begin_request(self: &Arc<Self>) -> Busy {
        self.requests.fetch_add(1, Relaxed);
        self.busy.fetch_add(1, Relaxed);
        self.awaited.store(false, Relaxed);
        Busy(self.clone())
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    pub fn is_busy(&self) -> bool {
        self.busy.load(Relaxed) > 0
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
        self.quiet
            .observe((self.requests(), self.awaited.load(Relaxed), working), now)
    }

    /// For how long the watchdog has seen the tunnel's sandbox revoked or expired.
    pub fn ended_for(&self, now: Instant) -> Duration {
        match self.visitor.get() {
            Some(visitor) if !visitor.sandbox().is_live() => self.ended.observe((), now),
            _ => Duration::ZERO,
        }
    }

    pub fn tell(&self, order: Order) {
        *self.order.lock() = Some(order);
        self.waker.wake();
    }

    pub fn poll_order(&self, cx: &mut Context<'_>) -> Poll<Order> {
        self.waker.register(cx.waker());
        self.order.lock().map_or(Poll::Pending, Poll::Ready)
    }

    /// Runs `work` unless an order comes first.
    pub async fn unless_told<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            _ = std::future::poll_fn(|cx| self.poll_order(cx)) => None,
        }
    }

    pub fn abort(&self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy.fetch_sub(1, Relaxed);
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
