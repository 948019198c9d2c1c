//! Tells the audit log, the metrics and the terminal what happened to a request.

use std::borrow::Cow;
use std::net::SocketAddr;

use http::request::Parts;

use super::scope::Scope;
use super::{Gateway, Snapshot};
use crate::audit::{self, Id, Verdict};
use crate::refusal::Refusal;
use crate::target::{Host, Scheme, Target};
use crate::text;

const ANONYMOUS: &str = "anonymous";
const MAX_METHOD: usize = 32;

/// As much as is known of what a client asked for.
#[derive(Default)]
pub struct Asked<'a> {
    method: Option<&'a str>,
    scheme: Option<Scheme>,
    pub host: Option<&'a Host>,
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
pub async fn refusal(
    gateway: &Gateway,
    peer: SocketAddr,
    asked: Asked<'_>,
    refusal: &Refusal,
) -> Id {
    let decision = Decision {
        id: Id::new(),
        verdict: Verdict::Deny,
        service: refusal.service(),
        rule: refusal.rule(),
        secret: None,
        code: Some(refusal.code()),
    };
    count(gateway, &decision);
    if gateway.audit.lists_refusal_of(&peer.ip().to_string()) {
        print(
            gateway,
            &asked,
            &decision,
            Some(refusal.status().as_u16()),
            None,
        );
        let written = request(gateway, &gateway.snapshot.load(), peer, &asked, &decision);
        let _ = written.await;
    }
    decision.id
}

pub fn request(
    gateway: &Gateway,
    snapshot: &Snapshot,
    peer: SocketAddr,
    asked: &Asked<'_>,
    decision: &Decision<'_>,
) -> audit::Commit {
    let [method, host, path] = shown(snapshot, asked);
    let record = audit::Request {
        id: decision.id,
        sandbox: Some(ANONYMOUS),
        sandbox_id: Some(ANONYMOUS),
        role: Some(ANONYMOUS),
        client: peer,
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
    };
    gateway.audit.commit("request", &record)
}

pub fn response(
    gateway: &Gateway,
    asked: &Asked<'_>,
    decision: &Decision<'_>,
    record: &audit::Response<'_>,
) {
    gateway.audit.note("response", record);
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
    print(gateway, asked, decision, record.status, Some(record));
}

pub fn count(gateway: &Gateway, decision: &Decision<'_>) {
    let labels = [
        ANONYMOUS,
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
