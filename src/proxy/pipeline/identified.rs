//! Stage 1: the client is a known sandbox, and its request has been parsed.

use std::future::ready;
use std::sync::Arc;
use std::time::Instant;

use crate::access::approval::{Approved, Consent};
use crate::access::limits::{LimitGuard, Usage};
use crate::common::{Host, Refusal};
use crate::policy::{ApprovalRequired, Permit, Policy};
use crate::proxy::authenticated::{AuthenticatedSandbox, Subject};
use crate::proxy::client::ClientConnection;
use crate::proxy::report::{AskDetails, Reporter, RequestSummary};
use crate::proxy::{Gateway, Snapshot};
use crate::telemetry::audit::RequestId;

/// What the shared stages need from a request of some protocol.
pub trait PipelineRequest: Send {
    fn host(&self) -> &Host;

    /// The request as the audit log may show it.
    fn summary(&self) -> RequestSummary<'_>;

    /// The memory that its headers take, to be charged to the sandbox's quota.
    fn header_bytes(&self) -> usize {
        0
    }

    /// The size of what it carries out beside its body.
    fn bytes_head(&self) -> Option<u64> {
        None
    }

    /// Reads as much of the request as the policy needs, and returns what is to be judged.
    fn subject(
        &mut self,
        context: &RequestContext<'_>,
    ) -> impl Future<Output = Result<Subject, Refusal>> + Send;

    /// Holds the request until a person decides. A protocol that cannot wait refuses.
    fn ask(
        &mut self,
        _: &RequestContext<'_>,
        _: &ApprovalRequired,
    ) -> impl Future<Output = Result<Consent, Refusal>> + Send {
        let why = "it cannot wait for approval";
        ready(Err(Refusal::ApprovalRejected(why.into())))
    }

    /// Prepares a permitted request for sending, and counts it against the policy's limits.
    fn admit(
        &mut self,
        context: &RequestContext<'_>,
        permit: &Permit,
    ) -> impl Future<Output = Result<LimitGuard, Refusal>> + Send;
}

pub struct Identified<'c, P>(Box<PendingRequest<'c, P>>);

/// The state that moves from stage to stage. It is boxed, so that a stage is cheap to move.
pub struct PendingRequest<'c, P> {
    pub(super) context: RequestContext<'c>,
    pub(super) protocol: P,
}

/// Who sent a request, and under which policy it is handled.
pub struct RequestContext<'c> {
    id: RequestId,
    arrived: Instant,
    client: &'c ClientConnection,
    snapshot: Arc<Snapshot>,
    sandbox: AuthenticatedSandbox,
    /// Set once an `ask` rule has matched.
    approval: Option<Box<AskDetails>>,
    /// A person's approval. Dropping it unspent leaves the approval valid for a retry.
    consent: Option<Box<Consent>>,
}

/// A request that was refused before its `request` record.
pub struct Refused<'c, P> {
    pub(super) request: Box<PendingRequest<'c, P>>,
    pub(super) refusal: Refusal,
}

impl<'c, P> Identified<'c, P> {
    pub(super) fn new(
        client: &'c ClientConnection,
        snapshot: Arc<Snapshot>,
        sandbox: AuthenticatedSandbox,
        arrived: Instant,
        protocol: P,
    ) -> Self {
        let context = RequestContext {
            id: RequestId::new(),
            arrived,
            client,
            snapshot,
            sandbox,
            approval: None,
            consent: None,
        };
        Self(Box::new(PendingRequest { context, protocol }))
    }

    pub(super) fn protocol(&self) -> &P {
        &self.0.protocol
    }

    pub(super) fn into_request(self) -> Box<PendingRequest<'c, P>> {
        self.0
    }
}

impl<'c> RequestContext<'c> {
    pub fn id(&self) -> RequestId {
        self.id
    }

    pub fn arrived(&self) -> Instant {
        self.arrived
    }

    pub fn client(&self) -> &'c ClientConnection {
        self.client
    }

    pub fn gateway(&self) -> &'c Arc<Gateway> {
        &self.client.gateway
    }

    pub fn policy(&self) -> &Policy {
        &self.snapshot.policy
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    pub fn sandbox(&self) -> &AuthenticatedSandbox {
        &self.sandbox
    }

    pub fn reporter<'a>(&'a self, summary: RequestSummary<'a>) -> Reporter<'a> {
        self.client.reporter(Some(&self.sandbox), summary)
    }

    /// Counts a tunnel or a database session against the limits.
    pub async fn admit_connection(&self, permit: &Permit) -> Result<LimitGuard, Refusal> {
        let (sandbox, limits) = (self.sandbox.sandbox(), &self.gateway().limits);
        limits
            .admit(sandbox, self.policy(), permit, Usage::Connection)
            .await
    }

    pub fn approval_id(&self) -> Option<&Arc<str>> {
        self.approval.as_ref()?.id.as_ref()
    }

    pub fn approver(&self) -> Option<&Arc<str>> {
        self.approval.as_ref()?.approver.as_ref()
    }

    pub(super) fn begin_approval(&mut self, ask: &ApprovalRequired) {
        self.approval = Some(Box::new(AskDetails::new(ask)));
    }

    /// The wait may have been long, so the request goes on under the current policy.
    pub(super) fn resume_with(&mut self, consent: Consent) {
        if let Some(approval) = &mut self.approval {
            approval.id = Some(consent.approval.clone());
            approval.approver = consent.approver.clone();
        }
        self.consent = Some(Box::new(consent));
        self.arrived = Instant::now();
        self.snapshot = self.gateway().snapshot.load_full();
    }

    pub(super) fn take_consent(&mut self) -> Option<Box<Consent>> {
        self.consent.take()
    }

    /// Succeeds only if a person has approved this request under the same rule.
    pub(super) fn approve(
        &self,
        subject: &Subject,
        asked: ApprovalRequired,
    ) -> Result<Approved, Refusal> {
        match (&self.consent, subject.target()) {
            (Some(consent), Some(target)) => consent.approve(&self.snapshot.policy, target, asked),
            _ => Err(Refusal::ApprovalRejected("nobody has approved it".into())),
        }
    }
}

impl<P: PipelineRequest> Refused<'_, P> {
    /// Writes the refusal's record, and releases any approval so that a retry can use it.
    pub async fn record(&mut self) -> (Refusal, RequestId) {
        let PendingRequest { context, protocol } = &mut *self.request;
        let (id, approval) = (context.id, context.approval.as_deref());
        let reporter = context.reporter(protocol.summary());
        reporter.refusal_of(id, approval, &self.refusal).await;
        if let Some(consent) = context.consent.take() {
            consent.give_back().await;
        }
        (self.refusal.clone(), id)
    }
}
