//! The sandbox behind a connection, and the checks that depend on who it is.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use rustls::pki_types::CertificateDer;
use serde_json::json;

use super::peer::Peer;
use super::quota::{RequestSlot, SandboxQuota};
use super::{Gateway, Snapshot};
use crate::access::identity::{ClientCredentials, VerifiedIdentity};
use crate::access::marks::{self, Marks};
use crate::common::{BODY_LIMIT, Host, Refusal, Sandbox, Secret, Target};
use crate::policy::{BodyNeed, Caller, ConnectDecision, Decision, Permit, Policy, Service};
use crate::protocols;
use crate::protocols::git_ids::FastForwards;
use crate::protocols::postgres::DatabaseTarget;
use crate::store::Store;
use crate::telemetry::audit::RequestId;

#[derive(Clone)]
pub struct AuthenticatedSandbox {
    identity: VerifiedIdentity,
    pub quota: Arc<SandboxQuota>,
}

/// What the policy judges. An open exchange keeps it, so that a new policy can judge it again.
pub enum Subject {
    Request(JudgedRequest),
    Tunnel(Host, u16),
    Database(DatabaseTarget),
}

pub struct JudgedRequest {
    pub target: Target,
    pub headers: HeaderMap,
    /// As much of the body as has been read.
    pub body: Option<Bytes>,
    pub push: Option<Arc<PushDetails>>,
}

pub enum PushDetails {
    /// The request is a push, of which these updates are proved.
    Proof(FastForwards),
    /// The request is the gateway's own, to prove the push `id`. It goes out if the sandbox may
    /// send `handshake`, the request that lists the refs before any push.
    Query { id: RequestId, handshake: Target },
}

impl PushDetails {
    pub fn fast_forwards(&self) -> Option<&FastForwards> {
        match self {
            Self::Proof(proven) => Some(proven),
            Self::Query { .. } => None,
        }
    }

    /// What the policy judges in place of a request to `sent`.
    pub fn judged_target<'a>(push: &'a Option<Arc<Self>>, sent: &'a Target) -> &'a Target {
        match push.as_deref() {
            Some(Self::Query { handshake, .. }) => handshake,
            Some(Self::Proof(_)) | None => sent,
        }
    }

    pub fn queried_push(&self) -> Option<RequestId> {
        match self {
            Self::Query { id, .. } => Some(*id),
            Self::Proof(_) => None,
        }
    }
}

impl JudgedRequest {
    fn judged_target(&self) -> &Target {
        PushDetails::judged_target(&self.push, &self.target)
    }
}

impl Subject {
    pub fn host(&self) -> &Host {
        match self {
            Self::Request(request) => &request.target.origin().host,
            Self::Tunnel(host, _) => host,
            Self::Database(target) => &target.host,
        }
    }

    pub fn target(&self) -> Option<&Target> {
        match self {
            Self::Request(request) => Some(&request.target),
            Self::Tunnel(..) | Self::Database(_) => None,
        }
    }
}

impl AuthenticatedSandbox {
    #[expect(clippy::disallowed_methods, reason = "checks the sandbox's token")]
    pub async fn authenticate(
        gateway: &Gateway,
        snapshot: &Snapshot,
        peer: &Peer,
        password: Option<Secret>,
        certificates: &[CertificateDer<'static>],
        claimed_id: &std::sync::OnceLock<Arc<str>>,
    ) -> Result<Self, Refusal> {
        let (settings, policy) = (&gateway.settings, &snapshot.policy);
        if settings.sandbox.is_some() || policy.is_anonymous() {
            peer.user.check()?;
        }
        let (identities, password) = (&gateway.identities, password.as_ref().map(Secret::expose));
        let identity = match &settings.sandbox {
            Some(sandbox) => identities.identify_within(sandbox, password).await?,
            // A reload that removes the roles must not open a network listener to everyone.
            None if policy.is_anonymous() && !settings.allow_anonymous => {
                let why = "the policy has no roles by which to know it";
                return Err(Refusal::Unauthenticated(why.into()));
            }
            None => {
                let client = ClientCredentials {
                    address: peer.ip(),
                    password,
                    certificates,
                };
                (identities.identify(policy, &snapshot.keyring, client, claimed_id)).await?
            }
        };
        let quota = gateway.quotas.of(identity.sandbox().family_id());
        Ok(Self { identity, quota })
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.identity.sandbox()
    }

    pub fn identity(&self) -> &VerifiedIdentity {
        &self.identity
    }

    /// Checks what can change at any moment without a reload: the identity and the block list.
    pub fn confirm(
        &self,
        gateway: &Gateway,
        snapshot: &Snapshot,
        host: &Host,
    ) -> Result<(), Refusal> {
        (gateway.identities).revalidate(&self.identity, &snapshot.policy, &snapshot.keyring)?;
        gateway.identities.check_host(host)
    }

    pub fn request_slot(
        &self,
        gateway: &Gateway,
        snapshot: &Snapshot,
        header_bytes: usize,
    ) -> Result<RequestSlot, Refusal> {
        gateway.audit.check_disk_quota(self.sandbox().family_id())?;
        let cap = snapshot.cap_per_sandbox(&gateway.settings);
        gateway.quotas.request_slot(&self.quota, cap, header_bytes)
    }

    /// With roles, sandboxes share the gateway, and one may not keep it busy signing certificates.
    pub fn admit_interception(&self, gateway: &Gateway, name: &str) -> Result<(), Refusal> {
        if gateway.snapshot.load().policy.is_anonymous() || gateway.interceptor.has_leaf(name) {
            return Ok(());
        }
        self.quota.admit_new_host(name)
    }

    pub fn caller<'a>(&'a self, marks: &'a Marks) -> Caller<'a> {
        Caller {
            marks,
            ..Caller::from(&**self.sandbox())
        }
    }

    /// When an open exchange is judged again, `earlier` are the services that first allowed it.
    pub fn judge(
        &self,
        policy: &Policy,
        subject: &Subject,
        earlier: &[Arc<Service>],
    ) -> Result<Decision, Refusal> {
        let request = match subject {
            Subject::Request(request) => request,
            Subject::Database(target) => {
                return self.judge_database(policy, target).map(Decision::Permit);
            }
            Subject::Tunnel(host, port) => {
                return match self.judge_connect(policy, host, *port) {
                    ConnectDecision::Tunnel(permit) => Ok(Decision::Permit(permit)),
                    ConnectDecision::Refuse(refusal) => Err(refusal),
                    ConnectDecision::Inspect | ConnectDecision::Postgres => {
                        Err(no_rule("the policy no longer has this tunnel"))
                    }
                };
            }
        };
        let marks = self.marks();
        let caller = self.caller(&marks);
        let (target, headers) = (request.judged_target(), &request.headers);
        let proven = request.push.as_deref().and_then(PushDetails::fast_forwards);
        let body = request.body.as_deref().map(|bytes| {
            let limit = match policy.needs_body(caller, target, headers) {
                Some(BodyNeed::Whole { max } | BodyNeed::GitCommands { max }) => max,
                None => BODY_LIMIT,
            };
            protocols::BufferedBody::new(headers, bytes, limit).with_fast_forwards(proven)
        });
        policy.judge_again(caller, target, headers, body.as_ref(), earlier)
    }

    pub fn judge_connect(&self, policy: &Policy, host: &Host, port: u16) -> ConnectDecision {
        policy.admit(self.caller(&self.marks()), host, port)
    }

    pub fn judge_database(
        &self,
        policy: &Policy,
        target: &DatabaseTarget,
    ) -> Result<Permit, Refusal> {
        policy.judge_database(self.caller(&self.marks()), target)
    }

    /// Frees a body that no rule reads, such as a model call's, while its response streams.
    pub fn drop_unjudged_body(&self, policy: &Policy, subject: &mut Subject) {
        if let Subject::Request(request) = subject {
            let (target, headers) = (request.judged_target(), &request.headers);
            let is_read = || policy.rules_read_body(self.caller(&self.marks()), target, headers);
            if request.body.is_some() && !is_read() {
                request.body = None;
            }
        }
    }

    /// This process's copy of the sandbox's marks.
    pub fn marks(&self) -> Arc<Marks> {
        self.quota.marks.load_full()
    }

    pub async fn load_marks(&self, store: &Store) -> Result<(), Refusal> {
        let marks = marks::load(store, self.sandbox().family_id()).await?;
        self.quota.add_marks(marks);
        Ok(())
    }

    /// Notes that the sandbox has read from the permit's services, for `after` conditions.
    pub async fn mark(&self, gateway: &Gateway, permit: &Permit) -> Result<(), Refusal> {
        let Sandbox { id, name, role, .. } = &**self.sandbox();
        for service in Vec::from_iter(permit.marks()) {
            let (marks, is_new) = marks::set(&gateway.store, self.sandbox(), service).await?;
            self.quota.add_marks(marks);
            if is_new {
                let record = json!({ "action": "set", "sandbox": name, "sandbox_id": id, "role": role, "service": service });
                gateway.audit.record("mark", &record);
            }
        }
        Ok(())
    }
}

pub fn no_rule(why: &'static str) -> Refusal {
    Refusal::NoRule {
        service: None,
        why: why.into(),
    }
}
