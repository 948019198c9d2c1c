//! Tells the audit log, the metrics and the terminal what happened to a request.

use std::borrow::Cow;
use std::sync::Arc;

use http::request::Parts;

use super::client::Client;
use super::peer::Peer;
use super::scope::Scope;
use super::visitor::Visitor;
use super::{Gateway, Snapshot};
use crate::common::refusal::Refusal;
use crate::common::sandbox::{ANONYMOUS, Sandbox};
use crate::common::target::{Host, Scheme, Target};
use crate::common::text;
use crate::telemetry::audit::{self, Id, Verdict};

const MAX_METHOD: usize = 32;
/// Requests in flight.
const BUSY: usize = 8;

#[derive(Clone, Copy)]
pub struct Who<'a> {
    pub peer: &'a Peer,
    /// `None` for a client that could not be identified.
    pub sandbox: Option<&'a Arc<Sandbox>>,
}

impl<'a> Who<'a> {
    pub fn of(client: &'a Client, visitor: Option<&'a Visitor>) -> Self {
        let sandbox = visitor.or(client.visitor.get()).map(Visitor::sandbox);
        Self {
            peer: &client.peer,
            sandbox,
        }
    }

    /// Whose allowance its records come out of.
    fn client(self) -> Cow<'a, str> {
        match self.sandbox {
            Some(sandbox) if &*sandbox.id != ANONYMOUS => Cow::Borrowed(&sandbox.id),
            _ => self.peer.ip().to_string().into(),
        }
    }
}

/// As much as is known of what a client asked for.
#[derive(Default)]
pub struct Asked<'a> {
    method: Option<&'a str>,
    scheme: Option<Scheme>,
    host: Option<&'a Host>,
    port: Option<u16>,
    path: Option<&'a str>,
}

pub struct Decision<'a> {
    pub id: Id,
    pub verdict: Verdict,
    pub service: Option<&'a str>,
    pub rule: Option<&'a str>,
    pub secret: Option<&'a str>,
    pub code: Option<&'static str>,
    pub approval: Option<&'a str>,
}

/// What an `ask` rule made of a request.
pub struct Question {
    pub service: Option<Arc<str>>,
    pub rule: Option<Arc<str>>,
    pub approval: Option<Arc<str>>,
}

impl<'a> Asked<'a> {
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

/// Records a request that goes nowhere, and returns its id. The refusal stands even if the log
/// cannot take it.
pub async fn refusal(gateway: &Gateway, who: Who<'_>, asked: Asked<'_>, refusal: &Refusal) -> Id {
    let id = Id::new();
    refusal_of(gateway, id, who, asked, None, refusal).await;
    id
}

pub async fn refusal_of(
    gateway: &Gateway,
    id: Id,
    who: Who<'_>,
    asked: Asked<'_>,
    question: Option<&Question>,
    refusal: &Refusal,
) {
    let decision = Decision {
        id,
        verdict: match refusal {
            Refusal::ApprovalPending(_) | Refusal::ApprovalRejected(_) => Verdict::Ask,
            _ => Verdict::Deny,
        },
        service: refusal
            .service()
            .or(question.and_then(|question| question.service.as_deref())),
        rule: refusal
            .rule()
            .or(question.and_then(|question| question.rule.as_deref())),
        secret: None,
        code: Some(refusal.code()),
        approval: refusal
            .approval()
            .or(question.and_then(|question| question.approval.as_deref())),
    };
    if let Some(sandbox) = who.sandbox {
        let snapshot = gateway.snapshot.load_full();
        gateway
            .limits
            .note_refusal(sandbox, &snapshot.policy, refusal)
            .await;
    }
    count(gateway, who, &decision);
    if gateway.audit.lists_refusal_of(&who.client()) {
        print(
            gateway,
            who,
            &asked,
            &decision,
            Some(refusal.status().as_u16()),
            None,
        );
        let written = request(gateway, &gateway.snapshot.load(), who, &asked, &decision);
        let _ = written.await;
    }
}

/// Records a request whose client left while it waited for approval.
pub fn abandoned(gateway: &Gateway, id: Id, who: Who<'_>, asked: &Asked<'_>, question: &Question) {
    let decision = Decision {
        id,
        verdict: Verdict::Ask,
        service: question.service.as_deref(),
        rule: question.rule.as_deref(),
        secret: None,
        code: Some("client_closed"),
        approval: question.approval.as_deref(),
    };
    count(gateway, who, &decision);
    if gateway.audit.lists_refusal_of(&who.client()) {
        print(gateway, who, asked, &decision, None, None);
        // It is queued, whether or not anyone waits.
        drop(request(
            gateway,
            &gateway.snapshot.load(),
            who,
            asked,
            &decision,
        ));
    }
}

pub fn request(
    gateway: &Gateway,
    snapshot: &Snapshot,
    who: Who<'_>,
    asked: &Asked<'_>,
    decision: &Decision<'_>,
) -> audit::Commit {
    let [method, host, path] = shown(snapshot, asked);
    let program = (who.peer.program()).map(|path| snapshot.all_secrets.text(path));
    let record = audit::Request {
        id: decision.id,
        sandbox: who.sandbox.map(|sandbox| &*sandbox.name),
        sandbox_id: who.sandbox.map(|sandbox| &*sandbox.id),
        role: who.sandbox.map(|sandbox| &*sandbox.role),
        client: who.peer.as_str(),
        service: decision.service,
        method: method
            .as_deref()
            .map(|method| text::cut(method, MAX_METHOD)),
        scheme: asked.scheme.map(Scheme::as_str),
        host: host.as_deref(),
        port: asked.port,
        path: path.as_deref().map(|path| text::cut(path, audit::MAX_PATH)),
        verdict: decision.verdict,
        rule: decision.rule,
        code: decision.code,
        secret: decision.secret,
        approval: decision.approval,
        program: (program.as_deref()).map(|path| text::cut(path, audit::MAX_PATH)),
    };
    let audit = &gateway.audit;
    match who.sandbox.filter(|sandbox| &*sandbox.id != ANONYMOUS) {
        // The anonymous sandbox has the gateway to itself, and so the whole disk.
        None if decision.code.is_none() => audit.commit("request", &record),
        _ => audit.commit_for(&who.client(), "request", &record),
    }
}

pub fn response(
    gateway: &Gateway,
    who: Who<'_>,
    asked: &Asked<'_>,
    decision: &Decision<'_>,
    record: &audit::Response<'_>,
) {
    // Then it shares a write with the next request's record, or waits for the watchdog.
    if gateway.shares.requests() >= BUSY {
        gateway.audit.note_later("response", record);
    } else {
        gateway.audit.note("response", record);
    }
    let service = decision.service.unwrap_or_default();
    for (direction, bytes) in [("up", record.bytes_up), ("down", record.bytes_down)] {
        if bytes > 0 {
            gateway
                .metrics
                .bytes
                .with_label_values(&[service, direction])
                .inc_by(bytes);
        }
    }
    if record.masked > 0 {
        gateway
            .metrics
            .masked
            .with_label_values(&[service])
            .inc_by(record.masked);
    }
    print(gateway, who, asked, decision, record.status, Some(record));
}

pub fn count(gateway: &Gateway, who: Who<'_>, decision: &Decision<'_>) {
    let labels = [
        who.sandbox.map_or("", |sandbox| &sandbox.role),
        decision.service.unwrap_or_default(),
        decision.verdict.as_str(),
        decision.code.unwrap_or_default(),
    ];
    gateway.metrics.requests.with_label_values(&labels).inc();
}

/// Method, host and path with known secrets masked. Cut them only afterwards, or part of a secret
/// could be left.
fn shown<'a>(snapshot: &Snapshot, asked: &Asked<'a>) -> [Option<Cow<'a, str>>; 3] {
    [asked.method, asked.host.map(Host::as_str), asked.path]
        .map(|text| text.map(|text| snapshot.all_secrets.text(text)))
}

fn print(
    gateway: &Gateway,
    who: Who<'_>,
    asked: &Asked<'_>,
    decision: &Decision<'_>,
    status: Option<u16>,
    end: Option<&audit::Response<'_>>,
) {
    if !gateway.settings.console {
        return;
    }
    let [method, host, path] =
        shown(&gateway.snapshot.load(), asked).map(Option::unwrap_or_default);
    let port = asked
        .port
        .filter(|&port| asked.scheme.map(Scheme::default_port) != Some(port));
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    let request = format!(
        "{} {host}{port}{}",
        text::cut(&method, MAX_METHOD),
        text::cut(&path, 120)
    );
    let notes = [
        who.sandbox
            .filter(|sandbox| &*sandbox.id != ANONYMOUS)
            .map(|sandbox| sandbox.name.to_string()),
        decision.code.map(String::from),
        decision.rule.map(String::from),
        decision.secret.map(|name| format!("secret {name}")),
        end.filter(|end| end.masked > 0)
            .map(|end| format!("{} masked", end.masked)),
        end.map(|end| format!("{} ms", end.duration_ms)),
    ];
    let notes: Vec<_> = notes.into_iter().flatten().collect();
    audit::print(&audit::Line {
        verdict: decision.verdict,
        status,
        request: &request,
        notes: &notes,
    });
}
