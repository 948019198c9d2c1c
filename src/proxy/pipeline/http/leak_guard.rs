//! Applies the leak guard to a request whose service has one.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http::header::SEC_WEBSOCKET_EXTENSIONS;
use http_body::{Body as _, SizeHint};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::task::JoinHandle;

use super::HttpRequest;
use crate::common::body::PollFrame;
use crate::common::{Body, BoxError, Refusal, Sandbox};
use crate::policy::{ApprovalRequired, BodyNeed, Service};
use crate::proxy::Gateway;
use crate::proxy::pipeline::identified::RequestContext;
use crate::scan::leak::{
    LeakCheck, LeakCheckedBody, LeakCheckedStream, LeakFinding, LeakGuard, Mode,
};
use crate::secrets;

/// A body of known length up to this size is searched before any of the request is sent.
const SMALL_BODY: usize = 1024 * 1024;

impl HttpRequest {
    /// Searches the URL and headers now, and the body and any WebSocket frames as they are sent.
    pub(super) async fn apply_leak_guard(
        &mut self,
        context: &RequestContext<'_>,
        service: &Service,
        mode: Mode,
    ) -> Result<(), Refusal> {
        // Compressed WebSocket messages could not be searched.
        self.head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        let mut check = recording_check(context, service, mode);
        let searched = check.check_head(&self.target, &self.head.headers);
        self.hides_path = check.has_found();
        searched?;
        let length = self.body.size_hint().exact();
        let (body, memory) = (
            mem::take(&mut self.body),
            context.sandbox().quota.decoder_memory(),
        );
        let guarded = LeakCheckedBody::new(check, &self.head.headers, body, memory);
        self.body = Body::new(guarded.map_err(as_refusal));
        if mode == Mode::Refuse && length.is_some_and(|length| length <= SMALL_BODY as u64) {
            self.read_body(context, BodyNeed::Whole { max: SMALL_BODY })
                .await?;
        }
        self.websocket_guard = self.target.is_websocket().then(|| {
            Box::new(WebSocketGuard {
                stream: LeakCheckedStream::websocket(recording_check(context, service, mode)),
                counter: RefusalCounter::new(context),
            })
        });
        Ok(())
    }

    /// Counts leaks that are found while the body streams towards the sandbox's `refusals` limit.
    /// Call it last: a leak that is found before the request is sent is counted with its refusal.
    pub(super) fn count_streamed_leaks(&mut self, context: &RequestContext<'_>) {
        self.body = Body::new(LeakCountingBody {
            body: mem::take(&mut self.body),
            counter: RefusalCounter::new(context),
            counting: None,
        });
    }

    /// An approval shows the path to the audit log and the webhook, so the path is searched first.
    pub(super) fn search_before_approval(
        &mut self,
        context: &RequestContext<'_>,
        ask: &ApprovalRequired,
        headers: &HeaderMap,
    ) -> Result<(), Refusal> {
        let Some((service, mode)) = ask.leak_guard() else {
            return Ok(());
        };
        let mut headers = headers.clone();
        secrets::strip_headers(&mut headers, ask.service().map_or(service, |own| own));
        let mut check = match mode {
            Mode::Refuse => recording_check(context, service, mode),
            // The finding is recorded later, if the request goes out.
            Mode::Record => LeakCheck::new(guard(context), mode, drop),
        };
        let searched = check.check_head(&self.target, &headers);
        self.hides_path = check.has_found();
        Ok(searched?)
    }
}

fn guard(context: &RequestContext<'_>) -> Arc<LeakGuard> {
    (context.snapshot()).leak_guard(&context.sandbox().sandbox().role)
}

/// A search that writes a `leak` record and a metric for each finding.
fn recording_check(context: &RequestContext<'_>, service: &Service, mode: Mode) -> LeakCheck {
    let gateway = context.gateway().clone();
    let sandbox = context.sandbox().sandbox().clone();
    let (id, service) = (context.id(), service.name.clone());
    let action = match mode {
        Mode::Refuse => "refuse",
        Mode::Record => "record",
    };
    LeakCheck::new(guard(context), mode, move |finding| {
        let (kind, leaks) = (finding.kind(), &gateway.metrics.leaks);
        leaks.with_label_values(&[&service, kind, action]).inc();
        let record = json!({
            "id": id, "sandbox": sandbox.name, "sandbox_id": sandbox.id, "role": sandbox.role,
            "service": service, "kind": kind, "action": action,
        });
        // A request that goes out is always recorded. Only refusals are rate-limited.
        if mode == Mode::Record || gateway.audit.should_record_refusal(sandbox.family_id()) {
            gateway.audit.record("leak", &record);
        }
    })
}

struct RefusalCounter {
    gateway: Arc<Gateway>,
    sandbox: Arc<Sandbox>,
}

impl RefusalCounter {
    fn new(context: &RequestContext<'_>) -> Self {
        Self {
            gateway: context.gateway().clone(),
            sandbox: context.sandbox().sandbox().clone(),
        }
    }

    /// Runs in its own task, so that a client cannot avoid the count by disconnecting.
    fn count(&self, refusal: Refusal) -> JoinHandle<()> {
        let (gateway, sandbox) = (self.gateway.clone(), self.sandbox.clone());
        tokio::spawn(async move {
            let (limits, policy) = (&gateway.limits, &gateway.snapshot.load_full().policy);
            limits.count_refusal(&sandbox, policy, &refusal).await;
        })
    }
}

pub struct WebSocketGuard {
    stream: LeakCheckedStream,
    counter: RefusalCounter,
}

impl WebSocketGuard {
    /// Takes the client's next bytes, and returns what may be sent now.
    pub async fn push(&mut self, bytes: Bytes) -> Result<Bytes, Refusal> {
        let pushed = self.stream.push(bytes).map_err(Refusal::from);
        if let Err(refusal) = &pushed {
            let _ = self.counter.count(refusal.clone()).await;
        }
        pushed
    }
}

/// Reports a leak only after counting it, so that a suspension applies to the next request.
struct LeakCountingBody {
    body: Body,
    counter: RefusalCounter,
    counting: Option<(JoinHandle<()>, Refusal)>,
}

impl http_body::Body for LeakCountingBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let this = self.get_mut();
        loop {
            if let Some((counted, _)) = &mut this.counting {
                let _ = ready!(Pin::new(counted).poll(cx));
                return Poll::Ready(this.counting.take().map(|(_, refusal)| Err(refusal.into())));
            }
            let frame = ready!(Pin::new(&mut this.body).poll_frame(cx));
            let error = frame.as_ref().and_then(|frame| frame.as_ref().err());
            let Some(leak @ Refusal::LeakDetected(_)) =
                error.and_then(|error| error.downcast_ref())
            else {
                return Poll::Ready(frame);
            };
            this.counting = Some((this.counter.count(leak.clone()), leak.clone()));
        }
    }

    fn is_end_stream(&self) -> bool {
        self.counting.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl From<LeakFinding> for Refusal {
    fn from(finding: LeakFinding) -> Self {
        let why = finding.to_string().into();
        match finding {
            LeakFinding::Leak(_) => Self::LeakDetected(why),
            LeakFinding::Unreadable(_) => Self::UnreadableBody(why),
            LeakFinding::NoMemory => Self::Overloaded(why),
        }
    }
}

fn as_refusal(error: BoxError) -> BoxError {
    match error.downcast::<LeakFinding>() {
        Ok(finding) => Refusal::from(*finding).into(),
        Err(other) => other,
    }
}
