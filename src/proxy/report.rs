//! Reports a request to the audit log, the metrics and the terminal.

use std::borrow::Cow;
use std::sync::Arc;

use http::request::Parts;

use super::peer::Peer;
use super::scope::Scope;
use super::{Gateway, Snapshot};
use crate::common::{ANONYMOUS, Host, Refusal, Sandbox, Scheme, Target, text};
use crate::policy::ApprovalRequired;
use crate::telemetry::audit::{self, AuditVerdict, RequestId};

const MAX_METHOD: usize = 32;
/// With this many requests in flight, `response` records are written in batches.
const BATCH_ABOVE: usize = 8;

#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub peer: &'a Peer,
    /// `None` for a client that could not be identified.
    pub sandbox: Option<&'a Arc<Sandbox>>,
}

impl<'a> Requester<'a> {
    /// The key under which its records count against the audit log's quotas.
    fn quota_key(self) -> Cow<'a, str> {
        match self.sandbox {
            Some(sandbox) if &*sandbox.id != ANONYMOUS => Cow::Borrowed(&sandbox.id),
            _ => self.peer.ip().to_string().into(),
        }
    }
}

/// The parts of a request that are known, for its audit record.
#[derive(Default)]
pub struct RequestSummary<'a> {
    method: Option<&'a str>,
    scheme: Option<Scheme>,
    host: Option<&'a Host>,
    port: Option<u16>,
    path: Option<&'a str>,
}

pub struct Outcome<'a> {
    pub id: RequestId,
    pub verdict: AuditVerdict,
    pub service: Option<&'a str>,
    pub rule: Option<&'a str>,
    pub secret: Option<&'a str>,
    pub code: Option<&'static str>,
    pub approval: Option<&'a str>,
}

/// The `ask` rule that a request matched, and its approval once it has one.
pub struct ApprovalDetails {
    pub service: Option<Arc<str>>,
    pub rule: Option<Arc<str>>,
    pub id: Option<Arc<str>>,
}

impl ApprovalDetails {
    pub fn new(ask: &ApprovalRequired) -> Self {
        Self {
            service: ask.service().map(|service| service.name.clone()),
            rule: ask.rule().cloned(),
            id: None,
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
        }
    }

    pub fn hiding_path(self, hidden: bool) -> Self {
        Self {
            path: self.path.filter(|_| !hidden),
            ..self
        }
    }

    pub fn is_path_hidden(&self) -> bool {
        self.path.is_none()
    }

    pub fn unparsed(head: &'a Parts, scope: &'a Scope) -> Self {
        Self {
            method: Some(head.method.as_str()),
            path: Some(head.uri.path()),
            ..Self::within(scope)
        }
    }

    pub fn within(scope: &'a Scope) -> Self {
        let (Scope::Tunnel(origin) | Scope::Mismatched(origin)) = scope else {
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

/// Records a refused request, and returns its id. The refusal stands even if the write fails.
pub async fn refusal(
    gateway: &Gateway,
    requester: Requester<'_>,
    summary: RequestSummary<'_>,
    refusal: &Refusal,
) -> RequestId {
    let id = RequestId::new();
    refusal_of(gateway, id, requester, summary, None, refusal).await;
    id
}

pub async fn refusal_of(
    gateway: &Gateway,
    id: RequestId,
    requester: Requester<'_>,
    summary: RequestSummary<'_>,
    approval: Option<&ApprovalDetails>,
    refusal: &Refusal,
) {
    let outcome = Outcome {
        id,
        verdict: match refusal {
            Refusal::ApprovalPending(_) | Refusal::ApprovalRejected(_) => AuditVerdict::Ask,
            _ => AuditVerdict::Deny,
        },
        service: (refusal.service()).or_else(|| approval?.service.as_deref()),
        rule: refusal.rule().or_else(|| approval?.rule.as_deref()),
        secret: None,
        code: Some(refusal.code()),
        approval: refusal.approval().or_else(|| approval?.id.as_deref()),
    };
    if let Some(sandbox) = requester.sandbox {
        let snapshot = gateway.snapshot.load_full();
        gateway
            .limits
            .count_refusal(sandbox, &snapshot.policy, refusal)
            .await;
    }
    count(gateway, requester, &outcome);
    if gateway.audit.should_record_refusal(&requester.quota_key()) {
        print(
            gateway,
            requester,
            &summary,
            &outcome,
            Some(refusal.status().as_u16()),
            None,
        );
        let written = request(
            gateway,
            &gateway.snapshot.load(),
            requester,
            &summary,
            &outcome,
        );
        let _ = written.await;
    }
}

/// Records a request whose client left while it waited for approval.
pub fn abandoned(
    gateway: &Gateway,
    id: RequestId,
    requester: Requester<'_>,
    summary: &RequestSummary<'_>,
    approval: &ApprovalDetails,
) {
    let outcome = Outcome {
        id,
        verdict: AuditVerdict::Ask,
        service: approval.service.as_deref(),
        rule: approval.rule.as_deref(),
        secret: None,
        code: Some("client_closed"),
        approval: approval.id.as_deref(),
    };
    count(gateway, requester, &outcome);
    if gateway.audit.should_record_refusal(&requester.quota_key()) {
        print(gateway, requester, summary, &outcome, None, None);
        request(
            gateway,
            &gateway.snapshot.load(),
            requester,
            summary,
            &outcome,
        )
        .detach();
    }
}

pub fn request(
    gateway: &Gateway,
    snapshot: &Snapshot,
    requester: Requester<'_>,
    summary: &RequestSummary<'_>,
    outcome: &Outcome<'_>,
) -> audit::Commit {
    let [method, host, path] = masked(snapshot, summary);
    let program = (requester.peer.program()).map(|path| snapshot.all_secrets.mask_text(path));
    let record = audit::RequestRecord {
        id: outcome.id,
        sandbox: requester.sandbox.map(|sandbox| &*sandbox.name),
        sandbox_id: requester.sandbox.map(|sandbox| &*sandbox.id),
        role: requester.sandbox.map(|sandbox| &*sandbox.role),
        client: requester.peer.as_str(),
        service: outcome.service,
        method: method
            .as_deref()
            .map(|method| text::truncate(method, MAX_METHOD)),
        scheme: summary.scheme.map(Scheme::as_str),
        host: host.as_deref(),
        port: summary.port,
        path: path
            .as_deref()
            .map(|path| text::truncate(path, audit::MAX_PATH)),
        verdict: outcome.verdict,
        rule: outcome.rule,
        code: outcome.code,
        secret: outcome.secret,
        approval: outcome.approval,
        program: (program.as_deref()).map(|path| text::truncate(path, audit::MAX_PATH)),
    };
    let audit = &gateway.audit;
    match requester
        .sandbox
        .filter(|sandbox| &*sandbox.id != ANONYMOUS)
    {
        // The anonymous sandbox has the gateway to itself, and so has no disk quota.
        None if outcome.code.is_none() => audit.commit("request", &record),
        _ => audit.commit_for(&requester.quota_key(), "request", &record),
    }
}

pub fn response(
    gateway: &Gateway,
    requester: Requester<'_>,
    summary: &RequestSummary<'_>,
    outcome: &Outcome<'_>,
    record: &audit::ResponseRecord<'_>,
) {
    // Under load, the record goes out with the next `request` record or the watchdog's flush.
    if gateway.quotas.requests() >= BATCH_ABOVE {
        gateway.audit.record_batched("response", record);
    } else {
        gateway.audit.record("response", record);
    }
    let (metrics, service) = (&gateway.metrics, outcome.service.unwrap_or_default());
    for (direction, bytes) in [("up", record.bytes_up), ("down", record.bytes_down)] {
        if bytes > 0 {
            metrics
                .bytes
                .with_label_values(&[service, direction])
                .inc_by(bytes);
        }
    }
    if record.masked > 0 {
        metrics
            .masked
            .with_label_values(&[service])
            .inc_by(record.masked);
    }
    print(
        gateway,
        requester,
        summary,
        outcome,
        record.status,
        Some(record),
    );
}

pub fn count(gateway: &Gateway, requester: Requester<'_>, outcome: &Outcome<'_>) {
    let labels = [
        requester.sandbox.map_or("", |sandbox| &sandbox.role),
        outcome.service.unwrap_or_default(),
        outcome.verdict.as_str(),
        outcome.code.unwrap_or_default(),
    ];
    gateway.metrics.requests.with_label_values(&labels).inc();
}

/// The method, host and path with known secrets masked. Truncating them first could leave part of a
/// secret.
fn masked<'a>(snapshot: &Snapshot, summary: &RequestSummary<'a>) -> [Option<Cow<'a, str>>; 3] {
    [summary.method, summary.host.map(Host::as_str), summary.path]
        .map(|text| text.map(|text| snapshot.all_secrets.mask_text(text)))
}

fn print(
    gateway: &Gateway,
    requester: Requester<'_>,
    summary: &RequestSummary<'_>,
    outcome: &Outcome<'_>,
    status: Option<u16>,
    end: Option<&audit::ResponseRecord<'_>>,
) {
    if !gateway.settings.console {
        return;
    }
    let [method, host, path] =
        masked(&gateway.snapshot.load(), summary).map(Option::unwrap_or_default);
    let port = summary
        .port
        .filter(|&port| summary.scheme.map(Scheme::default_port) != Some(port));
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    let request = format!(
        "{} {host}{port}{}",
        text::truncate(&method, MAX_METHOD),
        text::truncate(&path, 120)
    );
    let notes = [
        requester
            .sandbox
            .filter(|sandbox| &*sandbox.id != ANONYMOUS)
            .map(|sandbox| sandbox.name.to_string()),
        outcome.code.map(String::from),
        outcome.rule.map(String::from),
        outcome.secret.map(|name| format!("secret {name}")),
        end.filter(|end| end.masked > 0)
            .map(|end| format!("{} masked", end.masked)),
        end.map(|end| format!("{} ms", end.duration_ms)),
    ];
    let notes: Vec<_> = notes.into_iter().flatten().collect();
    audit::print(&audit::ConsoleLine {
        verdict: outcome.verdict,
        status,
        request: &request,
        notes: &notes,
    });
}
