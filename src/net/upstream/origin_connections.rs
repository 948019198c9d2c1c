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

use super::connection::Link;
use super::http2::{Connection, MAX_STREAMS};
use super::requester::{Tenant, Totals};
use crate::common::runtime::capacity::FairPlace;
use crate::common::target::Scheme;
use crate::net::stream::BufferSize;

const IDLE: Duration = Duration::from_secs(55);
/// The cap on idle connections that any requester may use, for each buffer size.
const MAX_IDLE: usize = 128;

pub struct Shelf {
    pub scheme: Scheme,
    pub host: HeaderValue,
    pub totals: Arc<Totals>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most recently used is last.
    idle: Vec<Idle>,
    /// Keyed by requester id, as is `dials`.
    busy: HashMap<u64, Vec<Busy>>,
    dials: HashMap<u64, Vec<Dial>>,
    /// How many requests a new connection is likely to carry at once.
    streams: usize,
}

struct Idle {
    link: Link,
    /// The requester that reset streams on this connection. No other requester may reuse it.
    only_for: Option<u64>,
    since: Instant,
    _place: FairPlace,
}

struct Busy {
    connection: Arc<Connection>,
    streams: usize,
}

/// A dial in progress, which other requests wait for instead of dialling too.
struct Dial {
    buffers: BufferSize,
    began: Instant,
    waiting: usize,
    failed: watch::Receiver<()>,
}

/// What a request requires of its connection.
#[derive(Clone, Copy)]
pub struct Want {
    /// `None` if either version will do.
    pub http2: Option<bool>,
    pub buffers: BufferSize,
    /// The request must not share its connection with another.
    pub alone: bool,
    /// The request has just failed on an idle connection, so it must not get another.
    pub avoids_idle: bool,
}

pub enum Found {
    Link(Link),
    /// Another request is dialling. The channel changes if that fails, and closes when it ends.
    Wait(watch::Receiver<()>),
    /// The caller must dial. If there is a sender, other requests wait on it.
    Dial(Option<watch::Sender<()>>),
}

impl Want {
    fn is_met_by(self, link: &Link) -> bool {
        link.buffers() == self.buffers && self.http2.is_none_or(|http2| http2 == link.is_http2())
    }

    fn may_share(self) -> bool {
        self.http2 != Some(false) && !self.alone
    }

    fn streams(self) -> usize {
        if self.alone { MAX_STREAMS } else { 1 }
    }
}

impl Shelf {
    pub fn new(scheme: Scheme, host: HeaderValue, totals: Arc<Totals>) -> Self {
        let state = Mutex::new(State {
            streams: MAX_STREAMS,
            ..State::default()
        });
        Self {
            scheme,
            host,
            totals,
            state,
        }
    }

    /// Takes an existing connection, which must later be passed to `release`.
    pub fn take(&self, tenant: &Tenant, want: Want) -> Option<Link> {
        self.state.lock().take(tenant, want)
    }

    /// Like `take`, but falls back to a dial. Dials older than `max_wait` are not waited for.
    pub fn find(&self, tenant: &Tenant, want: Want, patience: Duration) -> Found {
        let mut state = self.state.lock();
        if let Some(link) = state.take(tenant, want) {
            return Found::Link(link);
        }
        let streams = state.streams;
        let may_be_http2 = self.scheme == Scheme::Https || want.http2 == Some(true);
        if !want.may_share() || !may_be_http2 || streams == 1 {
            return Found::Dial(None);
        }
        let dials = state.dials.entry(tenant.id).or_default();
        dials.retain(|dial| dial.is_under_way() && dial.began.elapsed() < patience);
        let has_room = |dial: &&mut Dial| dial.buffers == want.buffers && dial.waiting < streams;
        if let Some(dial) = dials.iter_mut().find(has_room) {
            dial.waiting += 1;
            return Found::Wait(dial.failed.clone());
        }
        let (sender, failed) = watch::channel(());
        dials.push(Dial {
            buffers: want.buffers,
            began: Instant::now(),
            waiting: 1,
            failed,
        });
        Found::Dial(Some(sender))
    }

    /// How many streams to expect of a new HTTP/2 connection.
    pub fn expected_streams(&self) -> usize {
        self.state.lock().streams
    }

    /// Registers a new connection, as if it had come from `take`.
    pub fn add(&self, link: &Link, tenant: &Tenant, want: Want) {
        let mut state = self.state.lock();
        match link {
            Link::Http2(connection) => state.lend(connection, tenant, want),
            Link::Http1(..) if want.http2.is_none() => state.streams = 1,
            Link::Http1(..) => {}
        }
    }

    pub fn release(&self, link: Link, tenant: &Tenant, want: Want) {
        let mut state = self.state.lock();
        let only_for = match &link {
            Link::Http1(client, _) if client.is_free() => None,
            Link::Http2(connection) if state.end_stream(connection, tenant, want) => {
                connection.had_reset().then_some(tenant.id)
            }
            _ => return,
        };
        let is_alike =
            |idle: &&Idle| idle.only_for == only_for && idle.link.buffers() == link.buffers();
        if (state.idle.len() < MAX_IDLE || state.idle.iter().filter(is_alike).count() < MAX_IDLE)
            && let Some(_place) = self.totals.idle_place(tenant)
        {
            state.idle.push(Idle {
                link,
                only_for,
                since: Instant::now(),
                _place,
            });
        }
    }

    /// Closes expired idle connections. Returns whether any idle connection remains.
    pub fn sweep(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        (state.idle).retain(|idle| now.duration_since(idle.since) < IDLE && !idle.link.is_closed());
        (state.dials).retain(|_, dials| dials.iter().any(Dial::is_under_way));
        !state.idle.is_empty()
    }
}

impl Dial {
    fn is_under_way(&self) -> bool {
        matches!(self.failed.has_changed(), Ok(false))
    }
}

impl State {
    /// Prefers an active HTTP/2 connection, then the most recently used idle one, so that surplus
    /// connections stay idle and expire.
    fn take(&mut self, tenant: &Tenant, want: Want) -> Option<Link> {
        if want.may_share()
            && let Some(own) = self.busy.get_mut(&tenant.id)
        {
            let now = Instant::now();
            if let Some(busy) = own.iter_mut().rfind(|busy| busy.has_room(want, now)) {
                busy.streams += 1;
                return Some(Link::Http2(busy.connection.clone()));
            }
        }
        if want.avoids_idle {
            return None;
        }
        let index = self.idle.iter().rposition(|idle| {
            idle.only_for.is_none_or(|id| id == tenant.id)
                && want.is_met_by(&idle.link)
                && idle.link.is_usable()
        })?;
        let link = self.idle.remove(index).link;
        if let Link::Http2(connection) = &link {
            self.lend(connection, tenant, want);
        }
        Some(link)
    }

    fn lend(&mut self, connection: &Arc<Connection>, tenant: &Tenant, want: Want) {
        self.busy.entry(tenant.id).or_default().push(Busy {
            connection: connection.clone(),
            streams: want.streams(),
        });
    }

    /// Returns whether this was the connection's last stream.
    fn end_stream(&mut self, connection: &Arc<Connection>, tenant: &Tenant, want: Want) -> bool {
        self.streams = connection.max_streams();
        let Some(own) = self.busy.get_mut(&tenant.id) else {
            return false;
        };
        let before = own.len();
        own.retain_mut(|busy| {
            if Arc::ptr_eq(&busy.connection, connection) {
                busy.streams -= want.streams();
            }
            busy.streams > 0
        });
        let was_last = own.len() < before;
        if own.is_empty() {
            self.busy.remove(&tenant.id);
        }
        was_last
    }
}

impl Busy {
    fn has_room(&self, want: Want, now: Instant) -> bool {
        self.streams < MAX_STREAMS
            && self.connection.buffers == want.buffers
            && self.connection.takes_requests(now)
            && self.streams < self.connection.max_streams()
    }
}
