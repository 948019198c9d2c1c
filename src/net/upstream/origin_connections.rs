//! The idle, active and pending connections to one origin.
//!
//! An HTTP/2 connection carries the streams of one requester at a time, so that its windows, stream
//! limit and failures affect no other. Once idle, it may serve another requester.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::connection::UpstreamConnection;
use super::http2::{Http2Connection, MAX_STREAMS};
use super::requester::{PoolTotals, Requester};
use crate::common::Scheme;
use crate::common::runtime::capacity::FairShareGuard;
use crate::net::stream::BufferSize;

const IDLE_TIMEOUT: Duration = Duration::from_secs(55);
/// The cap on idle connections that any requester may use, for each buffer size.
const MAX_IDLE: usize = 128;

pub struct OriginConnections {
    pub scheme: Scheme,
    pub host: HeaderValue,
    pub totals: Arc<PoolTotals>,
    state: Mutex<ConnectionLists>,
}

#[derive(Default)]
struct ConnectionLists {
    /// The most recently used is last.
    idle: Vec<IdleConnection>,
    /// Keyed by requester id, as is `dials`.
    active: HashMap<u64, Vec<ActiveConnection>>,
    dials: HashMap<u64, Vec<PendingDial>>,
    /// How many requests a new connection is likely to carry at once.
    streams: usize,
}

struct IdleConnection {
    upstream: UpstreamConnection,
    /// The requester that reset streams on this connection. No other requester may reuse it.
    reserved_for: Option<u64>,
    since: Instant,
    _slot: FairShareGuard,
}

struct ActiveConnection {
    connection: Arc<Http2Connection>,
    streams: usize,
}

/// A dial in progress, which other requests wait for instead of dialling too.
struct PendingDial {
    buffers: BufferSize,
    began: Instant,
    waiting: usize,
    failed: watch::Receiver<()>,
}

/// What a request requires of its connection.
#[derive(Clone, Copy)]
pub struct ConnectionNeeds {
    /// `None` if either version will do.
    pub http2: Option<bool>,
    pub buffers: BufferSize,
    /// The request must not share its connection with another.
    pub exclusive: bool,
    /// The request has just failed on an idle connection, so it must not get another.
    pub avoids_idle: bool,
    /// A parent proxy may only tunnel the request.
    pub end_to_end: bool,
}

pub enum PoolCheckout {
    Ready(UpstreamConnection),
    /// Another request is dialling. The channel changes if that fails, and closes when it ends.
    Wait(watch::Receiver<()>),
    /// The caller must dial. If there is a sender, other requests wait on it.
    Dial(Option<watch::Sender<()>>),
}

impl ConnectionNeeds {
    fn matches(self, upstream: &UpstreamConnection) -> bool {
        upstream.buffers() == self.buffers
            && self.http2.is_none_or(|http2| http2 == upstream.is_http2())
            && !(self.end_to_end
                && matches!(upstream, UpstreamConnection::Http1(it, _) if it.is_proxied()))
    }

    fn may_share(self) -> bool {
        self.http2 != Some(false) && !self.exclusive
    }

    fn streams(self) -> usize {
        if self.exclusive { MAX_STREAMS } else { 1 }
    }
}

impl OriginConnections {
    pub fn new(scheme: Scheme, host: HeaderValue, totals: Arc<PoolTotals>) -> Self {
        let state = Mutex::new(ConnectionLists {
            streams: MAX_STREAMS,
            ..ConnectionLists::default()
        });
        Self {
            scheme,
            host,
            totals,
            state,
        }
    }

    /// Takes an existing connection, which must later be passed to `release`.
    pub fn take(
        &self,
        requester: &Requester,
        needs: ConnectionNeeds,
    ) -> Option<UpstreamConnection> {
        self.state.lock().take(requester, needs)
    }

    /// Like `take`, but falls back to a dial. Dials older than `max_wait` are not waited for.
    pub fn take_or_dial(
        &self,
        requester: &Requester,
        needs: ConnectionNeeds,
        max_wait: Duration,
    ) -> PoolCheckout {
        let mut state = self.state.lock();
        if let Some(upstream) = state.take(requester, needs) {
            return PoolCheckout::Ready(upstream);
        }
        let streams = state.streams;
        let may_be_http2 = self.scheme == Scheme::Https || needs.http2 == Some(true);
        if !needs.may_share() || !may_be_http2 || streams == 1 {
            return PoolCheckout::Dial(None);
        }
        let dials = state.dials.entry(requester.id).or_default();
        dials.retain(|dial| dial.is_in_progress() && dial.began.elapsed() < max_wait);
        let has_room =
            |dial: &&mut PendingDial| dial.buffers == needs.buffers && dial.waiting < streams;
        if let Some(dial) = dials.iter_mut().find(has_room) {
            dial.waiting += 1;
            return PoolCheckout::Wait(dial.failed.clone());
        }
        let (sender, failed) = watch::channel(());
        dials.push(PendingDial {
            buffers: needs.buffers,
            began: Instant::now(),
            waiting: 1,
            failed,
        });
        PoolCheckout::Dial(Some(sender))
    }

    /// How many streams to expect of a new HTTP/2 connection.
    pub fn expected_streams(&self) -> usize {
        self.state.lock().streams
    }

    /// Registers a new connection, as if it had come from `take`.
    pub fn register(
        &self,
        upstream: &UpstreamConnection,
        requester: &Requester,
        needs: ConnectionNeeds,
    ) {
        let mut state = self.state.lock();
        match upstream {
            UpstreamConnection::Http2(connection) => {
                state.mark_active(connection, requester, needs)
            }
            UpstreamConnection::Http1(..) if needs.http2.is_none() => state.streams = 1,
            UpstreamConnection::Http1(..) => {}
        }
    }

    pub fn release(
        &self,
        upstream: UpstreamConnection,
        requester: &Requester,
        needs: ConnectionNeeds,
    ) {
        let mut state = self.state.lock();
        let reserved_for = match &upstream {
            UpstreamConnection::Http1(client, _) if client.is_idle() => None,
            UpstreamConnection::Http2(connection)
                if state.end_stream(connection, requester, needs) =>
            {
                connection.had_reset().then_some(requester.id)
            }
            _ => return,
        };
        let is_alike = |idle: &&IdleConnection| {
            idle.reserved_for == reserved_for && idle.upstream.buffers() == upstream.buffers()
        };
        if (state.idle.len() < MAX_IDLE || state.idle.iter().filter(is_alike).count() < MAX_IDLE)
            && let Some(_slot) = self.totals.idle_slot(requester)
        {
            state.idle.push(IdleConnection {
                upstream,
                reserved_for,
                since: Instant::now(),
                _slot,
            });
        }
    }

    /// Closes expired idle connections. Returns whether any idle connection remains.
    pub fn sweep(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        (state.idle).retain(|idle| {
            now.duration_since(idle.since) < IDLE_TIMEOUT && !idle.upstream.is_closed()
        });
        (state.dials).retain(|_, dials| dials.iter().any(PendingDial::is_in_progress));
        !state.idle.is_empty()
    }
}

impl PendingDial {
    fn is_in_progress(&self) -> bool {
        matches!(self.failed.has_changed(), Ok(false))
    }
}

impl ConnectionLists {
    /// Prefers an active HTTP/2 connection, then the most recently used idle one, so that surplus
    /// connections stay idle and expire.
    fn take(
        &mut self,
        requester: &Requester,
        needs: ConnectionNeeds,
    ) -> Option<UpstreamConnection> {
        if needs.may_share()
            && let Some(own) = self.active.get_mut(&requester.id)
        {
            let now = Instant::now();
            if let Some(active) = own.iter_mut().rfind(|active| active.has_room(needs, now)) {
                active.streams += 1;
                return Some(UpstreamConnection::Http2(active.connection.clone()));
            }
        }
        if needs.avoids_idle {
            return None;
        }
        let index = self.idle.iter().rposition(|idle| {
            idle.reserved_for.is_none_or(|id| id == requester.id)
                && needs.matches(&idle.upstream)
                && idle.upstream.is_usable()
        })?;
        let upstream = self.idle.remove(index).upstream;
        if let UpstreamConnection::Http2(connection) = &upstream {
            self.mark_active(connection, requester, needs);
        }
        Some(upstream)
    }

    fn mark_active(
        &mut self,
        connection: &Arc<Http2Connection>,
        requester: &Requester,
        needs: ConnectionNeeds,
    ) {
        let own = self.active.entry(requester.id).or_default();
        own.push(ActiveConnection {
            connection: connection.clone(),
            streams: needs.streams(),
        });
    }

    /// Returns whether this was the connection's last stream.
    fn end_stream(
        &mut self,
        connection: &Arc<Http2Connection>,
        requester: &Requester,
        needs: ConnectionNeeds,
    ) -> bool {
        self.streams = connection.max_streams();
        let Some(own) = self.active.get_mut(&requester.id) else {
            return false;
        };
        let before = own.len();
        own.retain_mut(|active| {
            if Arc::ptr_eq(&active.connection, connection) {
                active.streams -= needs.streams();
            }
            active.streams > 0
        });
        let was_last = own.len() < before;
        if own.is_empty() {
            self.active.remove(&requester.id);
        }
        was_last
    }
}

impl ActiveConnection {
    fn has_room(&self, needs: ConnectionNeeds, now: Instant) -> bool {
        self.streams < MAX_STREAMS
            && self.connection.buffers == needs.buffers
            && self.connection.accepts_requests(now)
            && self.streams < self.connection.max_streams()
    }
}
