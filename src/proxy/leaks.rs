//! Sets the leak guard on a request whose service asks for one.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http::header::SEC_WEBSOCKET_EXTENSIONS;
use http_body::{Body, SizeHint};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::task::JoinHandle;

use super::Gateway;
use super::call::Call;
use crate::common::body::{BoxError, Polled};
use crate::common::refusal::Refusal;
use crate::common::sandbox::Sandbox;
use crate::policy::{BodyNeed, Service};
use crate::scan::leak::{Finding, Guarded, Mode, Stream, Watch};
use crate::secrets;

/// A body of known length up to this is searched before anything at all is sent.
const SMALL_BODY: usize = 1024 * 1024;

impl Call<'_> {
    /// Searches the head, and puts the guard on the body. For a WebSocket, returns the guard for
    /// what the client sends later.
    pub async fn guard(
        &mut self,
        service: &Service,
        mode: Mode,
    ) -> Result<Option<Box<WebSocketGuard>>, Refusal> {
        // Compressed messages could not be searched.
        self.head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        let mut watch = self.watch(service, mode);
        let searched = watch.head(&self.target, &self.head.headers);
        self.hides_path = watch.has_found();
        searched?;
        let length = self.body.size_hint().exact();
        let guarded = Guarded::new(watch, &self.head.headers, std::mem::take(&mut self.body));
        self.body = crate::common::body::Body::new(guarded.map_err(as_refusal));
        if mode == Mode::Refuse && length.is_some_and(|length| length <= SMALL_BODY as u64) {
            self.read_body(BodyNeed::Whole { max: SMALL_BODY }).await?;
        }
        Ok(self.target.is_websocket().then(|| {
            Box::new(WebSocketGuard {
                stream: Stream::websocket(self.watch(service, mode)),
                offences: self.offences(),
            })
        }))
    }

    /// A leak that is found while the body is on its way never reaches `refuse`, which counts the
    /// others. Call this once nothing more will read the body before it is sent.
    pub fn count_later_leaks(&mut self) {
        let body = Counted {
            body: std::mem::take(&mut self.body),
            offences: self.offences(),
            counting: None,
        };
        self.body = crate::common::body::Body::new(body);
    }

    fn offences(&self) -> Offences {
        Offences {
            gateway: self.client.gateway.clone(),
            sandbox: self.visitor.sandbox().clone(),
        }
    }

    /// A question names the path to the audit log and the webhook, so a leak there must not wait
    /// for the answer.
    pub fn search_before_asking(
        &mut self,
        service: &Service,
        headers: &HeaderMap,
    ) -> Result<(), Refusal> {
        let Some(mode) = service.leak_guard else {
            return Ok(());
        };
        let mut headers = headers.clone();
        secrets::strip_fields(&mut headers, service);
        let mut watch = match mode {
            Mode::Refuse => self.watch(service, mode),
            // It is recorded if the request goes out.
            Mode::Record => Watch::new(self.snapshot.leak_guard(), mode, drop),
        };
        let searched = watch.head(&self.target, &headers);
        self.hides_path = watch.has_found();
        Ok(searched?)
    }

    fn watch(&self, service: &Service, mode: Mode) -> Watch {
        let (gateway, sandbox) = (self.client.gateway.clone(), self.visitor.sandbox().clone());
        let (id, service) = (self.id, service.name.clone());
        let action = if mode == Mode::Refuse {
            "refuse"
        } else {
            "record"
        };
        Watch::new(self.snapshot.leak_guard(), mode, move |finding| {
            let kind = finding.kind();
            gateway
                .metrics
                .leaks
                .with_label_values(&[&service, kind, action])
                .inc();
            let record = json!({
                "id": id, "sandbox": sandbox.name, "sandbox_id": sandbox.id, "role": sandbox.role,
                "service": service, "kind": kind, "action": action,
            });
            // Where the request itself goes out, it is listed in any case.
            if mode == Mode::Record || gateway.audit.lists_refusal_of(&sandbox.id) {
                gateway.audit.note("leak", &record);
            }
        })
    }
}

struct Offences {
    gateway: Arc<Gateway>,
    sandbox: Arc<Sandbox>,
}

impl Offences {
    /// In a task of its own, so that a client cannot escape the count by hanging up.
    fn count(&self, refusal: Refusal) -> JoinHandle<()> {
        let (gateway, sandbox) = (self.gateway.clone(), self.sandbox.clone());
        tokio::spawn(async move {
            let snapshot = gateway.snapshot.load_full();
            (gateway
                .limits
                .note_refusal(&sandbox, &snapshot.policy, &refusal))
            .await;
        })
    }
}

pub struct WebSocketGuard {
    stream: Stream,
    offences: Offences,
}

impl WebSocketGuard {
    /// Takes the client's next bytes, and returns what may be sent now.
    pub async fn push(&mut self, bytes: Bytes) -> Result<Bytes, Refusal> {
        let pushed = self.stream.push(bytes).map_err(Refusal::from);
        if let Err(refusal) = &pushed {
            let _ = self.offences.count(refusal.clone()).await;
        }
        pushed
    }
}

/// Fails only once the refusal is counted, so that the sandbox's next request meets any suspension.
struct Counted {
    body: crate::common::body::Body,
    offences: Offences,
    counting: Option<(JoinHandle<()>, Refusal)>,
}

impl Body for Counted {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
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
            this.counting = Some((this.offences.count(leak.clone()), leak.clone()));
        }
    }

    fn is_end_stream(&self) -> bool {
        self.counting.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl From<Finding> for Refusal {
    fn from(finding: Finding) -> Self {
        let why = finding.to_string().into();
        match finding {
            Finding::Leak(_) => Self::LeakDetected(why),
            Finding::Unreadable(_) => Self::UnreadableBody(why),
        }
    }
}

fn as_refusal(error: BoxError) -> BoxError {
    match error.downcast::<Finding>() {
        Ok(finding) => Refusal::from(*finding).into(),
        Err(other) => other,
    }
}
