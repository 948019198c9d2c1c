//! One admitted request, from its record to the last byte in either direction. The upload and the
//! download each hold a reference, and dropping the last one writes the `response` record.

mod recheck;
mod records;
mod upload;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::task::AtomicWaker;
use http::{HeaderMap, Method, StatusCode};

use recheck::AppliedChecks;
pub use upload::Upload;

use super::authenticated::{AuthenticatedSandbox, Subject};
use super::peer::Peer;
use super::quota::{BufferAllowance, RequestSlot};
use super::{Gateway, Snapshot, headers};
use crate::access::limits::{ExchangeEnd, LimitGuard};
use crate::common::headers::is_bodiless;
use crate::common::runtime::idle::IdleTimer;
use crate::common::text::printable;
use crate::common::{BoxError, Refusal, Sandbox, Target};
use crate::net::stream::BufferSize;
use crate::net::upstream::{SendContext, UpstreamError};
use crate::policy::{Auth, Permit, Service};
use crate::scan::{self, mask};
use crate::secrets;
use crate::telemetry::audit::{AuditVerdict, RequestId};

pub struct Exchange {
    params: ExchangeParams,
    gateway: Arc<Gateway>,
    buffers: BufferAllowance,
    service: Option<Arc<Service>>,
    rule: Option<Arc<str>>,
    verdict: AuditVerdict,
    auth: Auth,
    checks: AppliedChecks,
    /// The generation of the policy that last judged the exchange.
    generation: AtomicU64,
    /// How many marks the sandbox had at that time.
    mark_count: AtomicUsize,
    /// Zero until the client is given a status.
    status: AtomicU16,
    bytes_up: AtomicU64,
    bytes_down: AtomicU64,
    /// Response bytes that wait in the client's HTTP/2 queue.
    queued: AtomicUsize,
    pub hits: mask::EchoCounter,
    /// The response is a range of compressed data, which masking could not search.
    unsearched: AtomicBool,
    sent: AtomicBool,
    complete: AtomicBool,
    aborted: OnceLock<AbortReason>,
    waker: AtomicWaker,
    idle: IdleTimer<(u16, u64, u64, bool)>,
}

/// What an exchange takes over from the admitted request.
pub struct ExchangeParams {
    pub id: RequestId,
    pub arrived: Instant,
    pub peer: Peer,
    pub sandbox: AuthenticatedSandbox,
    pub subject: Subject,
    pub hides_path: bool,
    pub approval: Option<Arc<str>>,
    pub approver: Option<Arc<str>>,
    pub bytes_head: Option<u64>,
    pub _slot: RequestSlot,
    pub limit_guard: LimitGuard,
}

/// Why an exchange ended before its response did.
pub enum AbortReason {
    Refused(Refusal),
    ClientClosed,
    Shutdown,
}

impl AbortReason {
    /// The error for the client, if it can still receive one.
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
        gateway: &Arc<Gateway>,
        snapshot: &Snapshot,
        params: ExchangeParams,
        permit: &Permit,
    ) -> Arc<Self> {
        let cap = snapshot.cap_per_sandbox(&gateway.settings);
        Arc::new(Self {
            gateway: gateway.clone(),
            buffers: params.sandbox.quota.request_buffers(cap),
            params,
            service: permit.service().cloned(),
            rule: permit.rule().cloned(),
            verdict: if permit.was_asked() {
                AuditVerdict::Ask
            } else if permit.is_observed() {
                AuditVerdict::Observe
            } else {
                AuditVerdict::Allow
            },
            auth: permit.auth(),
            checks: AppliedChecks::of(permit),
            generation: snapshot.generation.into(),
            // Zero, so that a mark that was set since the verdict causes a new one.
            mark_count: AtomicUsize::new(0),
            status: AtomicU16::new(0),
            bytes_up: AtomicU64::new(0),
            bytes_down: AtomicU64::new(0),
            queued: AtomicUsize::new(0),
            hits: mask::EchoCounter::default(),
            unsearched: AtomicBool::new(false),
            sent: AtomicBool::new(false),
            complete: AtomicBool::new(false),
            aborted: OnceLock::new(),
            waker: AtomicWaker::new(),
            idle: IdleTimer::default(),
        })
    }

    pub fn id(&self) -> RequestId {
        self.params.id
    }

    pub fn limit_guard(&self) -> &LimitGuard {
        &self.params.limit_guard
    }

    /// The names of the secrets that the request carries.
    fn secret(&self) -> Option<&str> {
        let credential = self.service.as_ref()?.credential.as_ref()?;
        (self.auth == Auth::Inject).then_some(&credential.label)
    }

    /// The service, if the sandbox's own credentials are to be removed for it.
    fn service_to_strip(&self) -> Option<&Service> {
        self.service.as_deref().filter(|_| self.auth != Auth::Keep)
    }

    /// Removes hop-by-hop fields and the origin's own credentials from headers or trailers.
    pub fn strip_response(&self, fields: &mut HeaderMap) {
        headers::strip_response(fields);
        if let Some(service) = self.service_to_strip() {
            secrets::strip_response(fields, service);
        }
    }

    /// Runs `work`, which yields the response headers, unless the exchange is aborted first.
    pub async fn until_aborted<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> Result<T, Refusal> {
        let result = poll_fn(|cx| match self.poll_aborted(cx) {
            Poll::Ready(refusal) => Poll::Ready(Err(refusal)),
            Poll::Pending => work.as_mut().poll(cx),
        });
        result.await.map_err(|refusal| {
            self.abort(AbortReason::Refused(refusal.clone()));
            // An earlier abort, such as a broken upload, is the real cause of this failure.
            let refusal = self.refusal().unwrap_or(refusal);
            self.status.store(refusal.status().as_u16(), Relaxed);
            self.count(Some(refusal.code()));
            refusal
        })
    }

    pub fn sender(&self) -> SendContext<'_> {
        SendContext {
            requester: &self.params.sandbox.quota.upstream,
            buffers: self.buffers(),
            has_secret: self.secret().is_some(),
            sent: &self.sent,
        }
    }

    pub fn observe_latency(&self) {
        let seconds = self.params.arrived.elapsed().as_secs_f64();
        self.gateway.metrics.added_latency.observe(seconds);
    }

    pub fn record_status(&self, status: StatusCode) {
        self.status.store(status.as_u16(), Relaxed);
        self.count(None);
        let method = self.params.subject.target().map(Target::method);
        let is_head = method == Some(&Method::HEAD);
        if is_bodiless(is_head, status) {
            self.complete();
        }
    }

    /// Checks that the exchange is still permitted, and charges `length` to its upload limits.
    pub fn poll_send(&self, cx: &mut Context<'_>, length: usize) -> Poll<Result<(), Refusal>> {
        self.check()?;
        ready!(self.params.limit_guard.poll_upload(cx, length))?;
        self.bytes_up.fetch_add(length as u64, Relaxed);
        Poll::Ready(Ok(()))
    }

    pub fn buffers(&self) -> BufferSize {
        self.buffers.size
    }

    pub fn enqueue(&self, bytes: usize) {
        self.queued.fetch_add(bytes, Relaxed);
    }

    /// Wakes the task in `poll_aborted` if the queue is no longer full.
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

    pub fn note_unsearched(&self) {
        self.unsearched.store(true, Relaxed);
    }

    pub fn count_received(&self, bytes: &[u8]) {
        self.bytes_down.fetch_add(bytes.len() as u64, Relaxed);
        self.params.limit_guard.response_bytes(bytes);
    }

    /// Settles the limits at once, so that the client's next request finds its slot free.
    pub fn complete(&self) {
        self.complete.store(true, Relaxed);
        self.params.limit_guard.finish(ExchangeEnd::Complete);
    }

    /// Whether the origin may have started to process the request.
    pub fn was_sent(&self) -> bool {
        self.sent.load(Relaxed)
    }

    /// Logs the cause for the operator, and returns the less detailed refusal for the agent.
    pub fn upstream_refusal(&self, failure: &UpstreamError) -> Refusal {
        self.warn(failure);
        failure.into()
    }

    /// As `upstream_refusal`, for a response that cannot be forwarded.
    pub fn response_refusal(&self, error: BoxError) -> Refusal {
        self.warn(&error);
        if let Some(refusal) = error.downcast_ref::<Refusal>() {
            return refusal.clone();
        }
        let unreadable = |why: String| Refusal::UpstreamUnusable(why.into());
        match error.downcast_ref() {
            Some(scan::ScanError::Echo) => unreadable(
                "the origin's compressed reply holds a secret; with `Accept-Encoding: identity` \
                 it can be masked"
                    .into(),
            ),
            Some(scan::ScanError::Unreadable(why)) => {
                unreadable(format!("the reply cannot be searched for secrets ({why})"))
            }
            Some(scan::ScanError::UnknownCoding(label)) => unreadable(format!(
                "the reply cannot be searched for secrets, since its Content-Encoding{} is not \
                 just one of gzip, deflate, br and zstd. Ask with `Accept-Encoding: identity`; \
                 if it is a stored object, store it in one of those, or without that header",
                self.quote_label(label)
            )),
            Some(error @ scan::ScanError::NoMemory) => {
                Refusal::Overloaded(error.to_string().into())
            }
            _ => Refusal::UpstreamFailed("the origin broke off its reply".into()),
        }
    }

    /// An origin's text is quoted only if it is a few plain words, and holds no secret.
    fn quote_label(&self, label: &str) -> String {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_, ".contains(&byte);
        let is_safe = label.len() <= 24
            && label.bytes().all(is_plain)
            && !(self.gateway.snapshot.load().all_secrets).finds_secret(label.as_bytes());
        if is_safe {
            format!(" `{label}`")
        } else {
            String::new()
        }
    }

    pub fn warn(&self, cause: &dyn std::fmt::Display) {
        if !self.is_aborted() {
            let host = self.params.subject.host();
            let text = format!("request {} to {host} failed: {cause}", self.params.id);
            let snapshot = self.gateway.snapshot.load();
            tracing::warn!("{}", printable(&snapshot.all_secrets.mask_text(&text)));
        }
    }

    /// Only the first reason is kept.
    pub fn abort(&self, cause: AbortReason) {
        if self.aborted.set(cause).is_ok() {
            self.waker.wake();
        }
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.get().is_some()
    }

    /// Only one task may wait here: the one that forwards the response.
    pub fn poll_aborted(&self, cx: &mut Context<'_>) -> Poll<Refusal> {
        self.waker.register(cx.waker());
        self.refusal().map_or(Poll::Pending, Poll::Ready)
    }

    fn refusal(&self) -> Option<Refusal> {
        self.aborted.get().map(AbortReason::refusal)
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.params.sandbox.sandbox()
    }
}
