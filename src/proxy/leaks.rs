//! Sets the leak guard on a request whose service asks for one.

use http::HeaderMap;
use http::header::SEC_WEBSOCKET_EXTENSIONS;
use http_body::Body as _;
use http_body_util::BodyExt;
use serde_json::json;

use super::call::Call;
use crate::credential;
use crate::inspect::leak::{Finding, Guarded, Mode, Stream, Watch};
use crate::message::BoxError;
use crate::policy::{BodyNeed, Service};
use crate::refusal::Refusal;
use crate::upstream;

/// A body of known length up to this is searched before anything at all is sent.
const SMALL_BODY: usize = 1024 * 1024;

impl Call<'_> {
    /// Searches the head, and puts the guard on the body. For a WebSocket, returns the guard for
    /// what the client sends later.
    pub async fn guard(
        &mut self,
        service: &Service,
        mode: Mode,
    ) -> Result<Option<Box<Stream>>, Refusal> {
        // Compressed messages could not be searched.
        self.head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        let mut watch = self.watch(service, mode);
        let searched = watch.head(&self.target, &self.head.headers);
        self.hides_path = watch.has_found();
        searched?;
        let length = self.body.size_hint().exact();
        let guarded = Guarded::new(watch, &self.head.headers, std::mem::take(&mut self.body));
        self.body = upstream::Body::new(guarded.map_err(as_refusal));
        if mode == Mode::Refuse && length.is_some_and(|length| length <= SMALL_BODY as u64) {
            self.read_body(BodyNeed::Whole { max: SMALL_BODY }).await?;
        }
        Ok(self
            .target
            .is_websocket()
            .then(|| Box::new(Stream::websocket(self.watch(service, mode)))))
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
        credential::strip_fields(&mut headers, service);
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
