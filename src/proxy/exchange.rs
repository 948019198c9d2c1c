//! One permitted request, from its verdict to the last byte in either direction.
//!
//! Whatever moves its bytes holds a reference, and dropping the last writes the closing record.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http::{HeaderMap, Method, StatusCode};

use super::client::{Client, Quiet};
use super::peer::Peer;
use super::report::{self, Asked, Decision, Who};
use super::visitor::Visitor;
use super::{Gateway, Snapshot};
use crate::audit::{self, Id, Verdict};
use crate::count::Place;
use crate::inspect::leak::Mode;
use crate::limit::{End, Ticket};
use crate::mask;
use crate::policy::{self, Admission, Auth, Permit, Policy, Service};
use crate::refusal::Refusal;
use crate::sandbox::Sandbox;
use crate::target::{Host, Target};
use crate::upstream::{BoxError, Failure, Timeouts};

pub struct Exchange {
    pub id: Id,
    gateway: Arc<Gateway>,
    peer: Peer,
    visitor: Visitor,
    hides_path: bool,
    approval: Option<Arc<str>>,
    _places: [Place; 2],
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
            ticket,
        } = clearance;
        let exchange = Arc::new(Self {
            id,
            gateway: client.gateway.clone(),
            peer: client.peer.clone(),
            visitor,
            hides_path,
            approval,
            _places: places,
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

    pub fn record(&self, snapshot: &Snapshot) -> audit::Commit {
        report::request(
            &self.gateway,
            snapshot,
            self.who(),
            &self.asked(),
            &self.decision(None),
        )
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
            report::count(
                &self.gateway,
                self.who(),
                &self.decision(Some(refusal.code())),
            );
            refusal
        })
    }

    pub fn sending(&self) {
        self.sent.store(true, Relaxed);
        self.gateway
            .metrics
            .added_latency
            .observe(self.arrived.elapsed().as_secs_f64());
    }

    pub fn replied(&self, status: StatusCode) {
        self.status.store(status.as_u16(), Relaxed);
        report::count(&self.gateway, self.who(), &self.decision(None));
        let is_head = matches!(&self.subject, Subject::Request(target, ..) if target.method() == Method::HEAD);
        if is_head || matches!(status.as_u16(), 204 | 304) {
            self.complete();
        }
    }

    /// Whether the exchange may go on at this very moment, without waiting for the watchdog.
    pub fn check(&self) -> Result<(), Refusal> {
        self.hold_to(&self.gateway.snapshot.load());
        self.refusal().map_or(Ok(()), Err)
    }

    /// Clears `length` bytes of the sandbox's to go out: still permitted, and paid for.
    pub fn poll_send(&self, cx: &mut Context<'_>, length: usize) -> Poll<Result<(), Refusal>> {
        self.check()?;
        ready!(self.ticket.poll_upload(cx, length))?;
        self.bytes_up.fetch_add(length as u64, Relaxed);
        Poll::Ready(Ok(()))
    }

    /// Charges the sandbox for memory that waits for it to read on.
    pub fn unread(&self, bytes: usize) -> Result<Place, Refusal> {
        let Gateway {
            snapshot, settings, ..
        } = &*self.gateway;
        (self.visitor.share).unread(bytes, snapshot.load().cap_per_sandbox(settings))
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
                crate::text::printable(&snapshot.all_secrets.text(&text))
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
        Some(match self.cut.get()? {
            Cut::Refused(refusal) => refusal.clone(),
            Cut::ClientClosed => Refusal::BadRequest("its body is malformed or broke off".into()),
            Cut::Shutdown => Refusal::Overloaded("it is shutting down".into()),
        })
    }

    /// The watchdog's check: cuts the exchange if it has lost its permission or gone silent.
    /// Returns how long it has been in its present state.
    pub fn review(&self, snapshot: &Snapshot, now: Instant) -> Duration {
        self.hold_to(snapshot);
        let status = self.status.load(Relaxed);
        let progress = (
            status,
            self.bytes_up.load(Relaxed),
            self.bytes_down.load(Relaxed),
            self.is_cut(),
        );
        let quiet = self.quiet.observe(progress, now);
        let timeouts = self
            .service
            .as_ref()
            .map_or_else(Timeouts::default, |service| service.upstream.timeouts);
        let (limit, why) = match status {
            0 => (timeouts.response, "the origin did not reply in time"),
            _ => (timeouts.idle, "the stream was silent for too long"),
        };
        if quiet > limit && !self.is_cut() {
            self.cut(Cut::Refused(Refusal::UpstreamTimeout(why.into())));
            return Duration::ZERO;
        }
        quiet
    }

    /// Confirms the sandbox, and judges again if the policy or the sandbox's marks have changed.
    fn hold_to(&self, snapshot: &Snapshot) {
        if let Err(refusal) = self
            .visitor
            .confirm(&self.gateway, snapshot, self.subject.host())
        {
            self.cut(Cut::Refused(refusal));
        }
        let marks = self.visitor.share.marks.load().len();
        if self.generation.load(Relaxed) >= snapshot.generation && self.marks.load(Relaxed) == marks
        {
            return;
        }
        if let Err(refusal) = self.judge_again(&snapshot.policy) {
            self.cut(Cut::Refused(refusal));
        }
        // Only now, so that another thread does not take the check for done while it runs.
        self.generation.fetch_max(snapshot.generation, Relaxed);
        self.marks.store(marks, Relaxed);
    }

    fn judge_again(&self, policy: &Policy) -> Result<(), Refusal> {
        let withdrawn = |why: &'static str| Refusal::NoRule {
            service: None,
            why: why.into(),
        };
        let permit = match &self.subject {
            Subject::Request(target, headers, body) => {
                match self
                    .visitor
                    .judge(policy, target, headers, body.as_deref())?
                {
                    policy::Decision::Permit(permit) => permit,
                    policy::Decision::Ask(question)
                        if self.approval.is_some() && question.rule() == self.rule.as_ref() =>
                    {
                        question.approved()
                    }
                    policy::Decision::Ask(_) => return Err(withdrawn("it now needs approval")),
                }
            }
            Subject::Tunnel(host, port) => match self.visitor.admit(policy, host, *port) {
                Admission::Tunnel(permit) => permit,
                Admission::Refuse(refusal) => return Err(refusal),
                Admission::Inspect => {
                    return Err(withdrawn("the policy no longer has this tunnel"));
                }
            },
        };
        let secret = permit.credential().map(|credential| &*credential.secret);
        if self.secret().is_some_and(|used| secret != Some(used)) {
            return Err(withdrawn("the policy no longer gives it this secret"));
        }
        // Neither can be put on a stream that is under way.
        let guards = |service: Option<&Arc<Service>>| {
            service.is_some_and(|service| service.leak_guard == Some(Mode::Refuse))
        };
        if permit.marks().is_some() && !self.marking
            || guards(permit.service()) && !guards(self.service.as_ref())
        {
            return Err(withdrawn(
                "the policy now watches such requests, so it must be sent anew",
            ));
        }
        Ok(())
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.visitor.sandbox()
    }

    fn who(&self) -> Who<'_> {
        Who {
            peer: &self.peer,
            sandbox: Some(self.visitor.sandbox()),
        }
    }

    fn asked(&self) -> Asked<'_> {
        match &self.subject {
            Subject::Request(target, ..) => Asked::target(target).hiding_path(self.hides_path),
            Subject::Tunnel(host, port) => Asked::connect(Some((host, *port))),
        }
    }

    fn decision(&self, code: Option<&'static str>) -> Decision<'_> {
        Decision {
            id: self.id,
            verdict: self.verdict,
            service: self.service.as_ref().map(|service| &*service.name),
            rule: self.rule.as_deref(),
            secret: self.secret(),
            code,
            approval: self.approval.as_deref(),
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let code = match self.cut.get() {
            // There is no opening record to close.
            Some(Cut::Refused(Refusal::AuditUnavailable)) => return,
            Some(Cut::Refused(refusal)) => Some(refusal.code()),
            Some(Cut::Shutdown) => Some("shutdown"),
            _ if self.complete.load(Relaxed) => None,
            _ => Some("client_closed"),
        };
        let status = Some(self.status.load(Relaxed)).filter(|&status| status != 0);
        if status.is_none() {
            report::count(&self.gateway, self.who(), &self.decision(code));
        }
        let charge = self.ticket.finish(match code {
            None => End::Complete,
            Some(_) if self.bytes_up.load(Relaxed) > 0 && self.was_sent() => End::Cut,
            Some(_) => End::Unsent,
        });
        let record = audit::Response {
            tokens: charge.tokens,
            spend: charge.spend,
            id: self.id,
            status,
            bytes_up: self.bytes_up.load(Relaxed),
            bytes_down: self.bytes_down.load(Relaxed),
            duration_ms: self.arrived.elapsed().as_millis() as u64,
            masked: self.hits.load(Relaxed),
            code,
        };
        report::response(
            &self.gateway,
            self.who(),
            &self.asked(),
            &self.decision(code),
            &record,
        );
    }
}
