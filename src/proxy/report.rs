//! Reports a request to the audit log, the metrics and the terminal.

use std::borrow::Cow;
use std::sync::Arc;

use http::request::Parts;

use super::peer::Peer;
use super::scope::OriginScope;
use super::{Gateway, Snapshot};
use crate::common::text::truncate;
use crate::common::{ANONYMOUS, Host, Refusal, Sandbox, Scheme, Target};
use crate::policy::ApprovalRequired;
use crate::protocols::postgres::{self, DatabaseTarget};
use crate::telemetry::audit::{self, AuditVerdict, RequestId, ResponseRecord};
use crate::telemetry::metrics::Metrics;

const MAX_METHOD: usize = 32;
const MAX_MESSAGE: usize = 1024;

/// Reports one request: who sent it, and what it asked for.
pub struct Reporter<'a> {
    pub gateway: &'a Gateway,
    pub peer: &'a Peer,
    /// `None` for a client that could not be identified.
    pub sandbox: Option<&'a Arc<Sandbox>>,
    /// The sandbox id that such a client's login names.
    pub claimed_id: Option<&'a str>,
    pub summary: RequestSummary<'a>,
}

/// The parts of a request that are known, for its audit record.
#[derive(Default)]
pub struct RequestSummary<'a> {
    method: Option<&'a str>,
    scheme: Option<Scheme>,
    host: Option<&'a Host>,
    port: Option<u16>,
    path: Option<&'a str>,
    is_database: bool,
    /// The body was read, so a refusal may quote it.
    has_body: bool,
    /// The push for whose proof the gateway sends this request.
    push_id: Option<RequestId>,
}

pub struct AuditOutcome<'a> {
    pub id: RequestId,
    pub verdict: AuditVerdict,
    pub service: Option<&'a str>,
    pub rule: Option<&'a str>,
    pub secret: Option<&'a str>,
    pub code: Option<&'static str>,
    pub approval: Option<&'a str>,
    pub approver: Option<&'a str>,
    pub bytes_head: Option<u64>,
    pub refusal: Option<&'a Refusal>,
}

/// The `ask` rule that a request matched, and its approval once it has one.
pub struct AskDetails {
    pub service: Option<Arc<str>>,
    pub rule: Option<Arc<str>>,
    pub id: Option<Arc<str>>,
    pub approver: Option<Arc<str>>,
}

impl AskDetails {
    pub fn new(ask: &ApprovalRequired) -> Self {
        Self {
            service: ask.service().map(|service| service.name.clone()),
            rule: ask.rule().cloned(),
            id: None,
            approver: None,
        }
    }
}

impl<'a> RequestSummary<'a> {
    pub fn target(target: &'a Target) -> Self {
        let origin = target.origin();
        Self {
            method: Some(target.method().as_str()),
            scheme: Some(origin.scheme),
            host: Some(&origin.host),
            port: Some(origin.port),
            path: Some(target.path()),
            is_database: false,
            has_body: false,
            push_id: None,
        }
    }

    pub fn database(target: &'a DatabaseTarget) -> Self {
        Self {
            path: Some(target.path()),
            ..Self::database_server(Some((&target.host, target.port)))
        }
    }

    pub fn database_server(server: Option<(&'a Host, u16)>) -> Self {
        Self {
            is_database: true,
            ..Self::connect(server)
        }
    }

    pub fn hiding_path(mut self, hidden: bool) -> Self {
        self.path.take_if(|_| hidden);
        self
    }

    pub fn with_body(self, has_body: bool) -> Self {
        Self { has_body, ..self }
    }

    pub fn for_push(self, push_id: Option<RequestId>) -> Self {
        Self { push_id, ..self }
    }

    pub fn is_path_hidden(&self) -> bool {
        self.path.is_none()
    }

    pub fn unparsed(head: &'a Parts, scope: &'a OriginScope) -> Self {
        Self {
            method: Some(head.method.as_str()),
            path: Some(head.uri.path()),
            ..Self::within(scope)
        }
    }

    pub fn within(scope: &'a OriginScope) -> Self {
        let (OriginScope::Tunnel(origin) | OriginScope::Mismatched(origin)) = scope else {
            return Self::default();
        };
        Self {
            scheme: Some(origin.scheme),
            host: Some(&origin.host),
            port: Some(origin.port),
            ..Self::default()
        }
    }

    pub fn connect(destination: Option<(&'a Host, u16)>) -> Self {
        let (host, port) = destination.unzip();
        Self {
            method: Some("CONNECT"),
            host,
            port,
            ..Self::default()
        }
    }
}

impl Reporter<'_> {
    /// Records a refused request, and returns its id. The refusal stands even if the write fails.
    pub async fn refusal(self, refusal: &Refusal) -> RequestId {
        let id = RequestId::new();
        self.refusal_of(id, None, refusal).await;
        id
    }

    pub async fn refusal_of(self, id: RequestId, ask: Option<&AskDetails>, refusal: &Refusal) {
        let Self { gateway, .. } = self;
        let outcome = AuditOutcome {
            id,
            verdict: match refusal {
                Refusal::ApprovalPending(_) | Refusal::ApprovalRejected(_) => AuditVerdict::Ask,
                _ => AuditVerdict::Deny,
            },
            service: refusal.service().or_else(|| ask?.service.as_deref()),
            rule: refusal.rule().or_else(|| ask?.rule.as_deref()),
            secret: None,
            code: Some(refusal.code()),
            approval: refusal.approval().or_else(|| ask?.id.as_deref()),
            approver: ask.and_then(|ask| ask.approver.as_deref()),
            bytes_head: None,
            refusal: Some(refusal),
        };
        if let Some(sandbox) = self.sandbox {
            let policy = &gateway.snapshot.load_full().policy;
            gateway.limits.count_refusal(sandbox, policy, refusal).await;
        }
        if let Some(written) = self.unsent(&outcome, Some(refusal.status().as_u16())) {
            let _ = written.await;
        }
    }

    /// Records a request whose client left while it waited for approval.
    pub fn record_abandoned(&self, id: RequestId, ask: &AskDetails) {
        let outcome = AuditOutcome {
            id,
            verdict: AuditVerdict::Ask,
            service: ask.service.as_deref(),
            rule: ask.rule.as_deref(),
            secret: None,
            code: Some("client_closed"),
            approval: ask.id.as_deref(),
            approver: None,
            bytes_head: None,
            refusal: None,
        };
        if let Some(written) = self.unsent(&outcome, None) {
            written.detach();
        }
    }

    /// Counts a request that did not go out, and records it unless its sender has too many such.
    fn unsent(&self, outcome: &AuditOutcome, status: Option<u16>) -> Option<audit::Commit> {
        let Self { gateway, .. } = self;
        count(gateway, self.sandbox, outcome);
        (gateway.audit.should_record_refusal(&self.quota_key())).then(|| {
            self.print(outcome, status, None);
            self.request(&gateway.snapshot.load(), outcome)
        })
    }

    pub fn request(&self, snapshot: &Snapshot, outcome: &AuditOutcome) -> audit::Commit {
        let [method, host, path] = self.masked_fields(snapshot);
        let program = (self.peer.program()).map(|path| snapshot.all_secrets.mask_text(path));
        let message = outcome
            .refusal
            .and_then(|refusal| self.message(snapshot, refusal));
        let record = audit::RequestRecord {
            id: outcome.id,
            sandbox: self.sandbox.map(|sandbox| &*sandbox.name),
            sandbox_id: self.sandbox.map(|sandbox| &*sandbox.id),
            role: self.sandbox.map(|sandbox| &*sandbox.role),
            client: self.peer.as_str(),
            service: outcome.service,
            method: method.as_deref().map(|it| truncate(it, MAX_METHOD)),
            scheme: (self.summary.scheme.map(Scheme::as_str))
                .or(self.summary.is_database.then_some(postgres::SCHEME)),
            host: host.as_deref(),
            port: self.summary.port,
            path: path.as_deref().map(|it| truncate(it, audit::MAX_PATH)),
            verdict: outcome.verdict,
            rule: outcome.rule,
            code: outcome.code,
            secret: outcome.secret,
            approval: outcome.approval,
            approver: outcome.approver,
            bytes_head: outcome.bytes_head,
            message: message.as_deref().map(|it| truncate(it, MAX_MESSAGE)),
            claimed_id: self.claimed_id.filter(|_| self.sandbox.is_none()),
            labels: (self.sandbox.map(|it| &it.labels)).filter(|it| !it.is_empty()),
            push_id: self.summary.push_id,
            parent_id: self.sandbox.and_then(|it| Some(&*it.parent()?.id)),
            program: program.as_deref().map(|it| truncate(it, audit::MAX_PATH)),
        };
        let audit = &self.gateway.audit;
        match self.named_sandbox() {
            // The anonymous sandbox has the gateway to itself, and so has no disk quota.
            None if outcome.code.is_none() => audit.commit("request", &record),
            _ => audit.commit_for(&self.quota_key(), "request", &record),
        }
    }

    pub fn response(&self, outcome: &AuditOutcome, record: &ResponseRecord) {
        let Self { gateway, .. } = self;
        gateway.audit.record_batched("response", record);
        let Metrics { bytes, masked, .. } = &*gateway.metrics;
        let service = outcome.service.unwrap_or_default();
        for (direction, count) in [("up", record.bytes_up), ("down", record.bytes_down)] {
            if count > 0 {
                bytes.with_label_values(&[service, direction]).inc_by(count);
            }
        }
        let role = self.sandbox.map_or("", |sandbox| &sandbox.role);
        let sent = record.bytes_up + outcome.bytes_head.unwrap_or(0);
        gateway
            .metrics
            .sent_bytes
            .with_label_values(&[role, service])
            .inc_by(sent);
        if record.masked > 0 {
            masked.with_label_values(&[service]).inc_by(record.masked);
        }
        self.print(outcome, record.status, Some(record));
    }

    fn print(&self, outcome: &AuditOutcome, status: Option<u16>, end: Option<&ResponseRecord>) {
        if !self.gateway.settings.console {
            return;
        }
        let masked = self.masked_fields(&self.gateway.snapshot.load());
        let [method, host, path] = masked.map(Option::unwrap_or_default);
        let default_port = self.summary.scheme.map(Scheme::default_port);
        let port = self.summary.port.filter(|&port| default_port != Some(port));
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        let (method, path) = (truncate(&method, MAX_METHOD), truncate(&path, 120));
        let notes = [
            self.named_sandbox().map(|sandbox| sandbox.name.to_string()),
            outcome.code.map(String::from),
            outcome.rule.map(String::from),
            outcome.secret.map(|name| format!("secret {name}")),
            end.filter(|end| end.masked > 0)
                .map(|end| format!("{} masked", end.masked)),
            end.map(|end| format!("{} ms", end.duration_ms)),
        ];
        audit::print(&audit::ConsoleLine {
            verdict: outcome.verdict,
            status,
            request: &format!("{method} {host}{port}{path}"),
            notes: &Vec::from_iter(notes.into_iter().flatten()),
        });
    }

    /// What the client was told, less any name that it quotes, if that may be from the body.
    /// `None` if it may hold other text that is never logged.
    fn message(&self, snapshot: &Snapshot, refusal: &Refusal) -> Option<String> {
        // It quotes these cut short, and a part of a secret would not be masked.
        let is_secret = |text: &str| snapshot.all_secrets.mask_text(text) != text;
        let quotes_secret = [self.summary.method, self.summary.path]
            .into_iter()
            .flatten()
            .any(is_secret);
        let quotes_body = (refusal.rule())
            .is_some_and(|it| it.ends_with(".vendor_fetch") || it.starts_with("decide:"));
        if quotes_secret || quotes_body || refusal.code() == "unsupported_upgrade" {
            return None;
        }
        let mut message = snapshot
            .all_secrets
            .mask_text(&refusal.message())
            .into_owned();
        if self.summary.has_body || self.summary.is_database {
            // A quoted name may itself hold a backquote.
            let quoted = message
                .find('`')
                .zip(message.rfind('`'))
                .filter(|(first, last)| first < last);
            if let Some((first, last)) = quoted {
                message.replace_range(first + 1..last, "…");
            }
        }
        Some(message)
    }

    /// The method, host and path with known secrets masked. Truncating them first could leave part
    /// of a secret.
    fn masked_fields(&self, snapshot: &Snapshot) -> [Option<Cow<'_, str>>; 3] {
        let Self { summary, .. } = self;
        [summary.method, summary.host.map(Host::as_str), summary.path]
            .map(|text| text.map(|text| snapshot.all_secrets.mask_text(text)))
    }

    /// The key under which the sender's records count against the audit log's quotas.
    fn quota_key(&self) -> Cow<'_, str> {
        match self.named_sandbox() {
            Some(sandbox) => Cow::Borrowed(sandbox.family_id()),
            None => self.peer.ip().to_string().into(),
        }
    }

    fn named_sandbox(&self) -> Option<&Arc<Sandbox>> {
        self.sandbox.filter(|sandbox| &*sandbox.id != ANONYMOUS)
    }
}

pub fn count(gateway: &Gateway, sandbox: Option<&Arc<Sandbox>>, outcome: &AuditOutcome) {
    let labels = [
        sandbox.map_or("", |sandbox| &sandbox.role),
        outcome.service.unwrap_or_default(),
        outcome.verdict.as_str(),
        outcome.code.unwrap_or_default(),
    ];
    gateway.metrics.requests.with_label_values(&labels).inc();
}
