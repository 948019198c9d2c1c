//! A request from an identified sandbox, on its way to a verdict.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::answer::Form;
use super::body::Content;
use super::client::Client;
use super::on_drop::OnDrop;
use super::report::{self, Asked, Question, Who};
use super::visitor::Visitor;
use super::{Gateway, Snapshot, hop};
use crate::access::approval::{self, Approval, Consent, Hook};
use crate::access::limits::{self, Ticket};
use crate::common::body::buffer::{self, Buffered};
use crate::common::refusal::Refusal;
use crate::common::runtime::cold::rare;
use crate::common::target::Target;
use crate::policy::{self, BodyNeed, Decision, Permit, Protocol, Remedy, Service};
use crate::protocols::{self, git};
use crate::secrets::remove;
use crate::telemetry::audit::Id;

/// How long a client has to send a body that must be read before the verdict.
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// Hears of a refused request before it is recorded, with what the audit log must not hold.
pub type RefusalTap = Box<dyn Fn(Id, &Refusal, Remedy) + Send + Sync>;

pub struct Call<'a> {
    pub id: Id,
    pub arrived: Instant,
    pub client: &'a Client,
    pub snapshot: Arc<Snapshot>,
    pub visitor: Visitor,
    pub target: Target,
    pub head: Parts,
    /// All of the body, whether or not some of it has been read.
    pub body: crate::common::body::Body,
    /// What has been read of it.
    pub read: Option<Bytes>,
    pub form: Form,
    /// The question that it raised, if any.
    pub question: Option<Box<Question>>,
    /// The answer to it, if that was yes.
    pub consent: Option<Box<Consent>>,
    /// The head holds something that the audit log must not.
    pub hides_path: bool,
}

impl Call<'_> {
    pub fn gateway(&self) -> &Gateway {
        &self.client.gateway
    }

    /// Asks the policy that is in force now, reading as much of the body as its rules need.
    pub async fn decide(&mut self) -> Result<Decision, Refusal> {
        let gateway = &*self.client.gateway;
        let Self {
            snapshot,
            visitor,
            target,
            ..
        } = self;
        visitor.confirm(gateway, snapshot, &target.origin().host)?;
        gateway
            .limits
            .check_suspended(visitor.sandbox(), &snapshot.policy)
            .await?;
        let marks = visitor.marks();
        let need = snapshot
            .policy
            .needs_body(visitor.caller(&marks), target, &self.head.headers);
        if let Some(need) = need {
            rare(self.read_body(need)).await?;
        }
        // Last, so that nothing in the request can have been written after they were read.
        if self.snapshot.policy.uses_marks() {
            rare(self.visitor.load_marks(&gateway.store)).await?;
        }
        self.visitor.judge(
            &self.snapshot.policy,
            &self.target,
            &self.head.headers,
            self.read.as_deref(),
            None,
        )
    }

    /// What has been read, if a new policy may have to judge it again. A model's call is not held
    /// for as long as its answer takes.
    pub fn body_to_keep(&self) -> Option<Bytes> {
        let read = self.read.as_ref()?;
        let (marks, policy) = (self.visitor.marks(), &self.snapshot.policy);
        let caller = self.visitor.caller(&marks);
        let is_judged = policy.rules_read_body(caller, &self.target, &self.head.headers);
        (is_judged || self.question.is_some()).then(|| read.clone())
    }

    /// Holds the request for a person, then decides again, since anything may have changed.
    pub async fn ask(&mut self, question: policy::Question) -> Result<Permit, Refusal> {
        self.question = Some(Box::new(Question {
            service: question.service().map(|service| service.name.clone()),
            rule: question.rule().cloned(),
            approval: None,
        }));
        let max = question
            .service()
            .map_or(crate::common::body::BODY_LIMIT, |service| service.max_body);
        self.read_body(BodyNeed::Whole { max }).await?;
        // What a person approves is what would be sent, not what `Connection` would take away.
        let mut headers = self.head.headers.clone();
        hop::strip_request(&mut headers, self.target.is_websocket());
        if let Some(service) = question.service() {
            self.search_before_asking(service, &headers)?;
        }
        let waits_for = OnceLock::new();
        let unanswered = self.record_if_abandoned(&waits_for);
        let consent = self.hold(&question, &headers, &waits_for).await;
        unanswered.dismiss();
        let consent = consent?;
        if let Some(question) = &mut self.question {
            question.approval = Some(consent.approval.clone());
        }
        self.arrived = Instant::now();
        self.snapshot = self.gateway().snapshot.load_full();
        let decided = self.decide().await;
        let consent = self.consent.insert(Box::new(consent));
        match decided? {
            Decision::Permit(permit) => Ok(permit),
            Decision::Ask(question) => {
                consent.permit(&self.snapshot.policy, &self.target, question)
            }
        }
    }

    fn record_if_abandoned<'s>(
        &'s self,
        approval: &'s OnceLock<Arc<str>>,
    ) -> OnDrop<impl FnOnce() + Send + 's> {
        let (id, client, asked) = (self.id, self.client, self.asked());
        let (who, question) = (Who::of(client, Some(&self.visitor)), &self.question);
        OnDrop::new(move || {
            let question = Question {
                service: question.as_ref().and_then(|asked| asked.service.clone()),
                rule: question.as_ref().and_then(|asked| asked.rule.clone()),
                approval: approval.get().cloned(),
            };
            report::abandoned(&client.gateway, id, who, &asked, &question);
        })
    }

    fn hold<'s>(
        &'s self,
        question: &'s policy::Question,
        headers: &'s HeaderMap,
        waits_for: &'s OnceLock<Arc<str>>,
    ) -> impl Future<Output = Result<Consent, Refusal>> + Send + 's {
        let (gateway, snapshot) = (&self.client.gateway, &self.snapshot);
        let request = approval::Request {
            sandbox: self.visitor.sandbox(),
            policy: &snapshot.policy,
            question,
            target: &self.target,
            hides_path: self.hides_path,
            headers,
            body: self.read.as_deref().unwrap_or_default(),
            masker: &snapshot.all_secrets,
        };
        let announce = |approval: &Approval| {
            tokio::spawn(announce(
                gateway.clone(),
                snapshot.clone(),
                approval.clone(),
            ));
        };
        async move { gateway.approvals.hold(&request, waits_for, announce).await }
    }

    /// Removes the fields in which the service takes a key from the body.
    pub async fn strip_body(&mut self, service: &Service) -> Result<(), Refusal> {
        let max = service.max_body;
        let mut buffered = self.take_body(BodyNeed::Whole { max }).await?;
        let stripped = {
            let body = protocols::Body::new(&self.head.headers, buffered.bytes(), max);
            remove::fields(&body, &service.strip.body)?
        };
        if let Some(stripped) = stripped {
            buffered.replace(stripped, &mut self.head.headers)?;
            self.read = Some(buffered.bytes().clone());
        }
        self.body = buffered.into_body();
        Ok(())
    }

    /// Takes the request's place under every limit, reserving what a model call may cost.
    pub async fn admit(&mut self, permit: &Permit) -> Result<Ticket, Refusal> {
        let snapshot = self.snapshot.clone();
        let mut buffered = None;
        if limits::needs_body(
            self.visitor.sandbox(),
            &snapshot.policy,
            permit,
            &self.target,
        ) {
            let max = permit
                .service()
                .map_or(crate::common::body::BODY_LIMIT, |service| service.max_body);
            buffered = Some(rare(self.take_body(BodyNeed::Whole { max })).await?);
        }
        let usage = limits::Usage::Request(limits::HttpRequest {
            target: &self.target,
            headers: &self.head.headers,
            body: self.read.as_deref().unwrap_or_default(),
        });
        let ticket = self
            .client
            .gateway
            .limits
            .admit(self.visitor.sandbox(), &snapshot.policy, permit, usage)
            .await?;
        if let Some(mut buffered) = buffered {
            if let Some(body) = ticket.take_new_body() {
                buffered.replace(body, &mut self.head.headers)?;
            }
            self.body = buffered.into_body();
        }
        if permit
            .service()
            .is_some_and(|service| service.leak_guard.is_some())
        {
            self.count_later_leaks();
        }
        Ok(ticket)
    }

    pub async fn read_body(&mut self, need: BodyNeed) -> Result<(), Refusal> {
        self.body = self.take_body(need).await?.into_body();
        Ok(())
    }

    async fn take_body(&mut self, need: BodyNeed) -> Result<Buffered, Refusal> {
        let (body, owner) = (std::mem::take(&mut self.body), &self.visitor.sandbox().id);
        let read = async {
            match need {
                BodyNeed::Whole { max } => buffer::read(body, max, owner).await,
                BodyNeed::GitCommands { max } => {
                    let mut progress = git::Progress::default();
                    buffer::read_until(body, max, owner, move |bytes| progress.enough(bytes)).await
                }
            }
        };
        let late = Refusal::UnreadableBody("its body did not arrive in time".into());
        let buffered = timeout(BODY_TIMEOUT, read).await.unwrap_or(Err(late))?;
        self.read = Some(buffered.bytes().clone());
        Ok(buffered)
    }

    pub fn asked(&self) -> Asked<'_> {
        Asked::target(&self.target).hiding_path(self.hides_path)
    }

    /// A secret or a canary in the request's line is never passed over.
    fn is_expected(&self, refusal: &Refusal) -> bool {
        let (marks, target) = (self.visitor.marks(), &self.target);
        let caller = self.visitor.caller(&marks);
        (self.snapshot.policy).expects(caller, target, &self.head.headers, refusal)
            && !(self.snapshot.all_secrets).finds(target.path_and_query().as_str().as_bytes())
    }

    fn remedy(&self, refusal: &Refusal) -> Remedy {
        let (headers, read) = (&self.head.headers, self.read.as_deref().unwrap_or_default());
        // A remedy repeats names from the body.
        if !matches!(refusal, Refusal::NoRule { .. }) || self.snapshot.all_secrets.finds(read) {
            return Remedy::default();
        }
        let (marks, body) = (
            self.visitor.marks(),
            protocols::Body::new(headers, read, crate::common::body::BODY_LIMIT),
        );
        (self.snapshot.policy).remedy(self.visitor.caller(&marks), &self.target, headers, &body)
    }

    /// Records the refusal, and words it in the protocol that the rules say the caller speaks.
    pub async fn refuse(mut self, refusal: Refusal) -> Response<Content> {
        let refusal = match self.is_expected(&refusal) && self.visitor.share.may_be_quiet() {
            true => Refusal::Quiet(refusal.into()),
            false => refusal,
        };
        if let Some(tap) = self.gateway().refusal_tap.get() {
            tap(self.id, &refusal, self.remedy(&refusal));
        }
        let who = Who::of(self.client, Some(&self.visitor));
        let question = self.question.as_deref();
        report::refusal_of(
            &self.client.gateway,
            self.id,
            who,
            self.asked(),
            question,
            &refusal,
        )
        .await;
        let marks = self.visitor.marks();
        let protocol = self.snapshot.policy.protocol(
            self.visitor.caller(&marks),
            &self.target,
            &self.head.headers,
        );
        let body = protocols::Body::new(
            &self.head.headers,
            self.read.as_deref().unwrap_or_default(),
            crate::common::body::BODY_LIMIT,
        );
        let reply = self
            .form
            .refuse_action(protocol, &self.target, &body, &refusal, self.id);
        // git reads no reply until it has sent its whole pack.
        if protocol == Some(Protocol::Git) {
            let _ = timeout(BODY_TIMEOUT, async {
                while let Some(Ok(_)) = self.body.frame().await {}
            })
            .await;
        }
        reply
    }
}

async fn announce(gateway: Arc<Gateway>, snapshot: Arc<Snapshot>, approval: Approval) {
    let Approval { id, sandbox, .. } = &approval;
    tracing::warn!(
        "a request of `{sandbox}` waits for approval {id}; see `keystile approvals watch`"
    );
    let Some(settings) = &snapshot.policy.approvals().webhook else {
        return;
    };
    let sent = async {
        let key = match &settings.secret {
            Some(name) => Some(snapshot.keyring.value(name).await?),
            None => None,
        };
        let url = snapshot.keyring.value(&settings.url).await?;
        let hook = Hook {
            settings,
            url,
            key,
            dialer: &gateway.dialer,
        };
        hook.announce(&approval).await
    };
    if let Err(error) = sent.await {
        tracing::warn!("the webhook did not hear of approval {id}: {error:#}");
    }
}
