//! Who is on a connection, and whether they may still use it.

use std::sync::Arc;

use http::HeaderMap;
use serde_json::json;

use super::client::Client;
use super::share::Share;
use super::{Gateway, Snapshot};
use crate::access::identity::{self, Pass};
use crate::access::marks::{self, Marks};
use crate::common::refusal::Refusal;
use crate::common::runtime::capacity::Place;
use crate::common::runtime::cold::rare;
use crate::common::sandbox::Sandbox;
use crate::common::secret::Secret;
use crate::common::target::{Host, Target};
use crate::policy::{Admission, BodyNeed, Caller, Decision, Policy, Service};
use crate::protocols;
use crate::store::Store;

/// An identified sandbox, with its share of the gateway.
#[derive(Clone)]
pub struct Visitor {
    pass: Pass,
    pub share: Arc<Share>,
}

impl Visitor {
    /// Inside a tunnel, the caller is whoever opened it; no header there can change that.
    pub async fn of(
        client: &Client,
        snapshot: &Snapshot,
        headers: &HeaderMap,
    ) -> Result<Self, Refusal> {
        match client.visitor.get() {
            Some(visitor) => Ok(visitor.clone()),
            None => {
                rare(Self::identify(
                    client,
                    snapshot,
                    identity::password(headers),
                ))
                .await
            }
        }
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "the sandbox's own token, to be checked"
    )]
    pub async fn identify(
        client: &Client,
        snapshot: &Snapshot,
        password: Option<Secret>,
    ) -> Result<Self, Refusal> {
        let Gateway {
            identities,
            settings,
            shares,
            ..
        } = &*client.gateway;
        if settings.sandbox.is_some() || snapshot.policy.roles().is_empty() {
            client.peer.user.check()?;
        }
        let pass = match &settings.sandbox {
            Some(sandbox) => Pass::fixed(sandbox.clone()),
            // A reload must not open a network listener to everyone.
            None if snapshot.policy.roles().is_empty() && !settings.allow_anonymous => {
                return Err(Refusal::Unauthenticated(
                    "the policy has no roles by which to know it".into(),
                ));
            }
            None => {
                let password = password.as_ref().map(Secret::expose);
                identities
                    .identify(
                        &snapshot.policy,
                        &snapshot.keyring,
                        client.peer.ip(),
                        password,
                    )
                    .await?
            }
        };
        let share = shares.of(&pass.sandbox().id);
        client.seat(|| share.connection(snapshot.cap_per_sandbox(settings)))?;
        Ok(Self { pass, share })
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.pass.sandbox()
    }

    /// Among the sandbox's requests, and among the gateway's.
    pub fn places(&self, gateway: &Gateway, snapshot: &Snapshot) -> Result<[Place; 2], Refusal> {
        gateway.audit.check_share(&self.sandbox().id)?;
        let own = self
            .share
            .request(snapshot.cap_per_sandbox(&gateway.settings))?;
        Ok([own, gateway.shares.request()?])
    }

    pub fn caller<'a>(&'a self, marks: &'a Marks) -> Caller<'a> {
        Caller {
            marks,
            ..Caller::from(&**self.sandbox())
        }
    }

    /// `body` is as much as has been read. `earlier` is the service that let it out, if one has.
    pub fn judge(
        &self,
        policy: &Policy,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&[u8]>,
        earlier: Option<&Service>,
    ) -> Result<Decision, Refusal> {
        let marks = self.marks();
        let caller = self.caller(&marks);
        let body = body.map(|bytes| {
            let limit = match policy.needs_body(caller, target, headers) {
                Some(BodyNeed::Whole { max } | BodyNeed::GitCommands { max }) => max,
                None => crate::common::body::BODY_LIMIT,
            };
            protocols::Body::new(headers, bytes, limit)
        });
        match earlier {
            Some(earlier) => policy.judge_again(caller, target, headers, body.as_ref(), earlier),
            None => policy.judge(caller, target, headers, body.as_ref()),
        }
    }

    pub fn admit(&self, policy: &Policy, host: &Host, port: u16) -> Admission {
        policy.admit(self.caller(&self.marks()), host, port)
    }

    /// As last seen here.
    pub fn marks(&self) -> Arc<Marks> {
        self.share.marks.load_full()
    }

    pub async fn load_marks(&self, store: &Store) -> Result<(), Refusal> {
        self.share
            .add_marks(marks::of(store, &self.sandbox().id).await?);
        Ok(())
    }

    pub async fn mark(&self, gateway: &Gateway, service: &Arc<str>) -> Result<(), Refusal> {
        let Sandbox { id, name, role, .. } = &**self.sandbox();
        let (marks, is_new) = marks::set(&gateway.store, self.sandbox(), service).await?;
        self.share.add_marks(marks);
        if is_new {
            let record = json!({ "action": "set", "sandbox": name, "sandbox_id": id, "role": role, "service": service });
            gateway.audit.note("mark", &record);
        }
        Ok(())
    }

    /// Where sandboxes share the gateway, one may not keep it busy signing certificates.
    pub fn may_intercept(&self, gateway: &Gateway, name: &str) -> Result<(), Refusal> {
        let shared = !gateway.snapshot.load().policy.roles().is_empty();
        if shared && !gateway.interceptor.has_leaf(name) {
            self.share.new_host(name)
        } else {
            Ok(())
        }
    }

    /// What can change at any moment, apart from the rules: the identity, and the block list.
    pub fn confirm(
        &self,
        gateway: &Gateway,
        snapshot: &Snapshot,
        host: &Host,
    ) -> Result<(), Refusal> {
        gateway
            .identities
            .confirm(&self.pass, &snapshot.policy, &snapshot.keyring)?;
        gateway.identities.check_host(host)
    }
}
