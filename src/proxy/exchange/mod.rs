//! One permitted request, from its verdict to the last byte in either direction.
//!
//! Whatever moves its bytes holds a reference, and dropping the last writes the closing record.

mod records;
mod review;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http::{HeaderMap, Method, StatusCode};

use super::client::{Client, Quiet};
use super::peer::Peer;
use super::share::{Buffers, Charge};
use super::visitor::Visitor;
use super::{Gateway, Snapshot};
use crate::access::limits::{End, Ticket};
use crate::common::body::BoxError;
use crate::common::message::is_bodiless;
use crate::common::refusal::Refusal;
use crate::common::runtime::capacity::Place;
use crate::common::sandbox::Sandbox;
use crate::common::target::{Host, Target};
use crate::net::stream::BufferSize;
use crate::net::upstream::{Failure, Sender};
use crate::policy::{Auth, Permit, Service};
use crate::scan::mask;
use crate::telemetry::audit::{Id, Verdict};

pub struct Exchange {
    pub id: Id,
    gateway: Arc<Gateway>,
    peer: Peer,
    visitor: Visitor,
    hides_path: bool,
    approval: Option<Arc<str>>,
    _places: [Place; 2],
    _head_charge: Option<Box<Charge>>,
    buffers: Buffers,
    pub ticket: Ticket,
    subject: Subject,
    service: Option<Arc<Service>>,
    rule: Option<Arc<str>>,
    verdict: Verdict,
    auth: Auth,
    /// Whether the sandbox is marked for it.
    marking: bool,
    arrived: Instant,
    /// Of the policy that last judged it.
    generation: AtomicU64,
    /// How many marks the sandbox had then.
    marks: AtomicUsize,
    /// Zero until the client is given one.
    status: AtomicU16,
    bytes_up: AtomicU64,
    bytes_down: AtomicU64,
    queued: AtomicUsize,
    pub hits: mask::Hits,
    sent: AtomicBool,
    complete: AtomicBool,
    cut: OnceLock<Cut>,
    waker: AtomicWaker,
    quiet: Quiet<(u16, u64, u64, bool)>,
}

/// What a request has been granted, apart from its permit.
pub struct Clearance {
    pub id: Id,
    pub arrived: Instant,
    pub visitor: Visitor,
    pub subject: Subject,
    pub hides_path: bool,
    pub approval: Option<Arc<str>>,
    pub places: [Place; 2],
    pub head_charge: Option<Box<Charge>>,
    pub ticket: Ticket,
}

/// What was judged, kept so that a new policy can judge it again.
pub enum Subject {
    /// With as much of the body as was read.
    Request(Target, HeaderMap, Option<Bytes>),
    Tunnel(Host, u16),
}

impl Subject {
    fn host(&self) -> &Host {
        match self {
            Self::Request(target, ..) => &target.origin().host,
            Self::Tunnel(host, _) => host,
        }
    }
}

/// Why an exchange ended before its reply did.
pub enum Cut {
    Refused(Refusal),
    ClientClosed,
    Shutdown,
}

impl Cut {
    /// What the client is told, if it can still be told anything.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Refused(refusal) => refusal.clone(),
            Self::ClientClosed => Refusal::BadRequest("its body is malformed or broke off".into()),
            Self::Shutdown => Refusal::Overloaded("it is shutting down".into()),
        }
    }
}

impl Exchange {
    pub fn begin(
        client: &Client,
        snapshot: &Snapshot,
        clearance: Clearance,
        permit: &Permit,
    ) -> Arc<Self> {
        let Clearance {
            id,
            arrived,
            visitor,
            subject,
            hides_path,
            approval,
            places,
            head_charge,
            ticket,
        } = clearance;
        let cap = snapshot.cap_per_sandbox(&client.gateway.settings);
        let exchange = Arc::new(Self {
            id,
            gateway: client.gateway.clone(),
            peer: client.peer.clone(),
            buffers: visitor.share.request_buffers(cap),
            visitor,
            hides_path,
            approval,
            _places: places,
            _head_charge: head_charge,
            ticket,
            subject,
            // As if it had none, so that one set since the verdict cannot be missed.
            marks: AtomicUsize::new(0),
            sent: AtomicBool::new(false),
            service: permit.service().cloned(),
            rule: permit.rule().cloned(),
            verdict: if permit.was_asked() {
                Verdict::Ask
            } else if permit.is_observed() {
                Verdict::Observe
            } else {
                Verdict::Allow
            },
            auth: permit.auth(),
            marking: permit.marks().is_some(),
            arrived,
            generation: snapshot.generation.into(),
            status: AtomicU16::new(0),
            bytes_up: AtomicU64::new(0),
            bytes_down: AtomicU64::new(0),
            queued: AtomicUsize::new(0),
            hits: mask::Hits::default(),
            complete: AtomicBool::new(false),
            cut: OnceLock::new(),
            waker: AtomicWaker::new(),
            quiet: Quiet::default(),
        });
        client.track(&exchange);
        exchange
    }

    /// The name of the secret that the request carries.
    fn secret(&self) -> Option<&str> {
        let credential = self.service.as_ref()?.credential.as_ref()?;
        (self.auth == Auth::Inject).then_some(&credential.secret)
    }

    /// The service, if the sandbox's own credentials are to be removed for it.
    pub fn strips_for(&self) -> Option<&Service> {
        self.service.as_deref().filter(|_| self.auth != Auth::Keep)
    }

    /// Runs `work`, which yields the head of the reply, unless the exchange is cut first.
    pub async fn answer<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> Result<T, Refusal> {
        let answered = poll_fn(|cx| match self.poll_cut(cx) {
            Poll::Ready(refusal) => Poll::Ready(Err(refusal)),
            Poll::Pending => work.as_mut().poll(cx),
        });
        answered.await.map_err(|refusal| {
            self.cut(Cut::Refused(refusal.clone()));
            // An earlier cut, such as a broken upload, is the cause of whatever followed it.
            let refusal = self.refusal().unwrap_or(refusal);
            self.status.store(refusal.status().as_u16(), Relaxed);
            self.count(Some(refusal.code()));
            refusal
        })
    }

    pub fn sender(&self) -> Sender<'_> {
        Sender {
            tenant: &self.visitor.share.upstream,
            buffers: self.buffers(),
            sent: &self.sent,
        }
    }

    pub fn sending(&self) {
        self.gateway
            .metrics
            .added_latency
            .observe(self.arrived.elapsed().as_secs_f64());
    }

    pub fn replied(&self, status: StatusCode) {
        self.status.store(status.as_u16(), Relaxed);
        self.count(None);
        let is_head = matches!(&self.subject, Subject::Request(target, ..) if target.method() == Method::HEAD);
        if is_bodiless(is_head, status) {
            self.complete();
        }
    }

    /// Clears `length` bytes of the sandbox's to go out: still permitted, and paid for.
    pub fn poll_send(&self, cx: &mut Context<'_>, length: usize) -> Poll<Result<(), Refusal>> {
        self.check()?;
        ready!(self.ticket.poll_upload(cx, length))?;
        self.bytes_up.fetch_add(length as u64, Relaxed);
        Poll::Ready(Ok(()))
    }

    pub fn buffers(&self) -> BufferSize {
        self.buffers.size
    }

    /// Notes bytes of the reply that wait in a queue for the client.
    pub fn enqueue(&self, bytes: usize) {
        self.queued.fetch_add(bytes, Relaxed);
    }

    /// Wakes whoever waits in `poll_cut`, if that makes room.
    pub fn dequeue(&self, bytes: usize) {
        let before = self.queued.fetch_sub(bytes, Relaxed);
        if (before - bytes..before).contains(&self.max_queued()) {
            self.waker.wake();
        }
    }

    pub fn is_queue_full(&self) -> bool {
        self.queued.load(Relaxed) > self.max_queued()
    }

    /// Leaves room to read one batch while another goes out.
    fn max_queued(&self) -> usize {
        self.buffers().batch() * 3 / 2
    }

    pub fn received(&self, bytes: &[u8]) {
        self.bytes_down.fetch_add(bytes.len() as u64, Relaxed);
        self.ticket.reply_bytes(bytes);
    }

    /// Settles at once, so that the client's next request finds its slot free.
    pub fn complete(&self) {
        self.complete.store(true, Relaxed);
        self.ticket.finish(End::Complete);
    }

    /// Whether the origin may have begun the request.
    pub fn was_sent(&self) -> bool {
        self.sent.load(Relaxed)
    }

    /// Tells the operator the cause, and returns what the agent may know of it.
    pub fn failed(&self, failure: &Failure) -> Refusal {
        self.warn(failure);
        failure.into()
    }

    /// The same for a reply that cannot be passed on.
    pub fn broken(&self, error: BoxError) -> Refusal {
        self.warn(&error);
        Refusal::UpstreamFailed(
            match (error.downcast_ref(), error.downcast_ref::<Refusal>()) {
                (_, Some(refusal)) => return refusal.clone(),
                (Some(mask::Error::Echo), _) => {
                    "the origin's compressed reply holds a secret".into()
                }
                (Some(mask::Error::Unreadable(why)), _) => {
                    format!("the reply cannot be searched for secrets ({why})").into()
                }
                _ => "the origin broke off its reply".into(),
            },
        )
    }

    fn warn(&self, cause: &dyn std::fmt::Display) {
        if !self.is_cut() {
            let host = self.subject.host();
            let text = format!("request {} to {host} failed: {cause}", self.id);
            let snapshot = self.gateway.snapshot.load();
            tracing::warn!(
                "{}",
                crate::common::text::printable(&snapshot.all_secrets.text(&text))
            );
        }
    }

    /// The first cause stands.
    pub fn cut(&self, cause: Cut) {
        if self.cut.set(cause).is_ok() {
            self.waker.wake();
        }
    }

    pub fn is_cut(&self) -> bool {
        self.cut.get().is_some()
    }

    /// Only one task at a time may wait here: the one that carries the reply.
    pub fn poll_cut(&self, cx: &mut Context<'_>) -> Poll<Refusal> {
        self.waker.register(cx.waker());
        self.refusal().map_or(Poll::Pending, Poll::Ready)
    }

    fn refusal(&self) -> Option<Refusal> {
        self.cut.get().map(Cut::refusal)
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.visitor.sandbox()
    }
}
