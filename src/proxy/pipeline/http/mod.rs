//! An HTTP request, as the shared stages see it.

mod approval;
mod decide;
pub mod internal;
mod leak_guard;
mod push;
mod refusal;
mod sign;

use std::borrow::Cow;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use tokio::time::timeout;

pub use leak_guard::WebSocketGuard;
pub use refusal::refuse;

use super::identified::{PipelineRequest, RequestContext};
use crate::access::approval::Consent;
use crate::access::limits::{self, LimitGuard, Usage};
use crate::common::body::buffer::{self, Buffered};
use crate::common::{BODY_LIMIT, Body, Host, Refusal, Target, boxed_cold};
use crate::policy::{ApprovalRequired, Auth, BodyNeed, Permit, Service};
use crate::protocols::{self, git};
use crate::proxy::authenticated::{JudgedRequest, PushDetails, Subject};
use crate::proxy::headers;
use crate::proxy::quota::FIELD_OVERHEAD;
use crate::proxy::report::RequestSummary;
use crate::secrets::{self, remove};

/// How long a client has to send a body that must be read before the request goes out.
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

const LATE_BODY: Refusal =
    Refusal::UnreadableBody(Cow::Borrowed("its body did not arrive in time"));

pub struct HttpRequest {
    target: Target,
    head: Parts,
    /// The whole body, including the part in `buffered`.
    body: Body,
    /// The part of the body that has been read so far.
    buffered: Option<Bytes>,
    /// The leak guard found something in the path or headers, so the path must not be logged.
    hides_path: bool,
    /// Searches what the client sends if the origin accepts a WebSocket upgrade.
    websocket_guard: Option<Box<WebSocketGuard>>,
    push: Option<Arc<PushDetails>>,
}

impl PipelineRequest for HttpRequest {
    fn host(&self) -> &Host {
        &self.target.origin().host
    }

    fn summary(&self) -> RequestSummary<'_> {
        RequestSummary::target(&self.target)
            .hiding_path(self.hides_path)
            .with_body(self.buffered.is_some())
            .for_push(self.push.as_ref().and_then(|it| it.queried_push()))
    }

    fn bytes_head(&self) -> Option<u64> {
        Some(headers::head_size(&self.head) as u64)
    }

    fn header_bytes(&self) -> usize {
        headers::head_size(&self.head) + FIELD_OVERHEAD * self.head.headers.len()
    }

    async fn subject(&mut self, context: &RequestContext<'_>) -> Result<Subject, Refusal> {
        let (sandbox, policy) = (context.sandbox(), context.policy());
        let target = PushDetails::judged_target(&self.push, &self.target);
        let need = policy.needs_body(sandbox.caller(&sandbox.marks()), target, &self.head.headers);
        if let Some(need) = need {
            boxed_cold(self.read_body(context, need)).await?;
        }
        // After the body, which may hold data from a response that has marked the sandbox since.
        if policy.uses_marks() {
            boxed_cold(sandbox.load_marks(&context.gateway().store)).await?;
        }
        if need.is_some() && self.push.is_none() && self.target.path().ends_with(git::PUSH_SUFFIX) {
            boxed_cold(self.prove_push(context)).await?;
        }
        Ok(self.judged_as(self.push.clone()))
    }

    async fn ask(
        &mut self,
        context: &RequestContext<'_>,
        ask: &ApprovalRequired,
    ) -> Result<Consent, Refusal> {
        self.wait_for_approval(context, ask).await
    }

    async fn admit(
        &mut self,
        context: &RequestContext<'_>,
        permit: &Permit,
    ) -> Result<LimitGuard, Refusal> {
        // Strip hop-by-hop headers and the sandbox's own credentials.
        self.head.uri = self.target.path_and_query().clone().into();
        headers::strip_request(&mut self.head.headers, self.target.is_websocket());
        if let Some(service) = permit.service().filter(|_| permit.auth() != Auth::Keep) {
            secrets::strip_request(&mut self.head, service)
                .map_err(|_| Refusal::BadRequest("its query is malformed".into()))?;
            if !service.strip.body.is_empty() {
                boxed_cold(self.strip_body(context, service)).await?;
            }
        }

        // Search what is left for leaks, and count it against the limits.
        let guarded = permit.leak_guard();
        if let Some((service, mode)) = guarded {
            boxed_cold(self.apply_leak_guard(context, service, mode)).await?;
        }
        if !permit.deciders().is_empty() {
            boxed_cold(self.ask_deciders(context, permit)).await?;
        }
        let limit_guard = self.reserve_limits(context, permit).await?;
        if guarded.is_some() {
            self.count_streamed_leaks(context);
        }
        Ok(limit_guard)
    }
}

impl HttpRequest {
    pub(super) fn new(target: Target, head: Parts, body: Body) -> Self {
        Self {
            target,
            head,
            body,
            buffered: None,
            hides_path: false,
            websocket_guard: None,
            push: None,
        }
    }

    fn judged_as(&self, push: Option<Arc<PushDetails>>) -> Subject {
        Subject::Request(JudgedRequest {
            target: self.target.clone(),
            headers: self.head.headers.clone(),
            body: self.buffered.clone(),
            push,
        })
    }

    fn buffered_body(&self, limit: usize) -> protocols::BufferedBody<'_> {
        let buffered = self.buffered.as_deref().unwrap_or_default();
        protocols::BufferedBody::new(&self.head.headers, buffered, limit)
            .with_fast_forwards(self.push.as_deref().and_then(PushDetails::fast_forwards))
    }

    pub(super) fn parts(&mut self) -> (&Target, &mut Parts) {
        (&self.target, &mut self.head)
    }

    /// Takes the body for sending, with the guard for any WebSocket frames that follow it.
    pub(super) fn take_body(&mut self) -> (Body, Option<Box<WebSocketGuard>>) {
        self.buffered = None;
        (mem::take(&mut self.body), self.websocket_guard.take())
    }

    /// Removes the body fields in which the service accepts a credential.
    async fn strip_body(
        &mut self,
        context: &RequestContext<'_>,
        service: &Service,
    ) -> Result<(), Refusal> {
        let max = service.max_body;
        let mut buffered = self.buffer(context, BodyNeed::Whole { max }).await?;
        let stripped = {
            let body = protocols::BufferedBody::new(&self.head.headers, buffered.bytes(), max);
            remove::fields(&body, &service.strip.body)?
        };
        if let Some(stripped) = stripped {
            buffered.replace(stripped, &mut self.head.headers)?;
            self.buffered = Some(buffered.bytes().clone());
        }
        self.body = buffered.into_body();
        Ok(())
    }

    /// A model call under a budget is read whole, to reserve the most that it may cost.
    async fn reserve_limits(
        &mut self,
        context: &RequestContext<'_>,
        permit: &Permit,
    ) -> Result<LimitGuard, Refusal> {
        let (sandbox, policy) = (context.sandbox().sandbox(), context.policy());
        let mut buffered = None;
        if limits::needs_body(sandbox, policy, permit, &self.target) {
            let max = (permit.metering_service()).map_or(BODY_LIMIT, |it| it.max_body);
            buffered = Some(boxed_cold(self.buffer(context, BodyNeed::Whole { max })).await?);
        }
        let usage = Usage::Request {
            target: &self.target,
            headers: &self.head.headers,
            body: self.buffered.as_deref().unwrap_or_default(),
        };
        let limits = &context.gateway().limits;
        let limit_guard = limits.admit(sandbox, policy, permit, usage).await?;
        if let Some(mut buffered) = buffered {
            if let Some(body) = limit_guard.take_new_body() {
                buffered.replace(body, &mut self.head.headers)?;
            }
            self.body = buffered.into_body();
        }
        Ok(limit_guard)
    }

    async fn read_body(
        &mut self,
        context: &RequestContext<'_>,
        need: BodyNeed,
    ) -> Result<(), Refusal> {
        self.body = self.buffer(context, need).await?.into_body();
        Ok(())
    }

    /// Leaves `self.body` empty. The caller puts the result back.
    async fn buffer(
        &mut self,
        context: &RequestContext<'_>,
        need: BodyNeed,
    ) -> Result<Buffered, Refusal> {
        let (body, owner) = (
            mem::take(&mut self.body),
            context.sandbox().sandbox().family_id(),
        );
        let earlier = self.buffered.as_deref().unwrap_or_default();
        let read = async {
            match need {
                BodyNeed::Whole { max } => buffer::read_again(body, earlier, max, owner).await,
                BodyNeed::GitCommands { max } => {
                    let mut scanner = git::CommandScanner::default();
                    let is_enough = move |bytes: &[u8]| scanner.has_all_commands(bytes);
                    buffer::read_until(body, max, owner, is_enough).await
                }
            }
        };
        let buffered = timeout(BODY_TIMEOUT, read)
            .await
            .unwrap_or(Err(LATE_BODY))?;
        self.buffered = Some(buffered.bytes().clone());
        Ok(buffered)
    }
}
