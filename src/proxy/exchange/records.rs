//! What the audit log and the metrics are told of an exchange.

use std::sync::atomic::Ordering::Relaxed;

use super::{Cut, Exchange, Subject};
use crate::access::limits::End;
use crate::common::refusal::Refusal;
use crate::proxy::Snapshot;
use crate::proxy::report::{self, Asked, Decision, Who};
use crate::telemetry::audit;

impl Exchange {
    pub fn record(&self, snapshot: &Snapshot) -> audit::Commit {
        report::request(
            &self.gateway,
            snapshot,
            self.who(),
            &self.asked(),
            &self.decision(None),
        )
    }

    pub(super) fn count(&self, code: Option<&'static str>) {
        report::count(&self.gateway, self.who(), &self.decision(code));
    }

    fn who(&self) -> Who<'_> {
        Who {
            peer: &self.peer,
            sandbox: Some(self.visitor.sandbox()),
        }
    }

    fn asked(&self) -> Asked<'_> {
        match &self.subject {
            Subject::Request(target, ..) => Asked::target(target).hiding_path(self.hides_path),
            Subject::Tunnel(host, port) => Asked::connect(Some((host, *port))),
        }
    }

    fn decision(&self, code: Option<&'static str>) -> Decision<'_> {
        Decision {
            id: self.id,
            verdict: self.verdict,
            service: self.service.as_ref().map(|service| &*service.name),
            rule: self.rule.as_deref(),
            secret: self.secret(),
            code,
            approval: self.approval.as_deref(),
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let code = match self.cut.get() {
            // There is no opening record to close.
            Some(Cut::Refused(Refusal::AuditUnavailable)) => return,
            Some(Cut::Refused(refusal)) => Some(refusal.code()),
            Some(Cut::Shutdown) => Some("shutdown"),
            _ if self.complete.load(Relaxed) => None,
            _ => Some("client_closed"),
        };
        let status = Some(self.status.load(Relaxed)).filter(|&status| status != 0);
        if status.is_none() {
            self.count(code);
        }
        let charge = self.ticket.finish(match code {
            None => End::Complete,
            Some(_) if self.bytes_up.load(Relaxed) > 0 && self.was_sent() => End::Cut,
            Some(_) => End::Unsent,
        });
        let record = audit::Response {
            tokens: charge.tokens,
            spend: charge.spend,
            id: self.id,
            status,
            bytes_up: self.bytes_up.load(Relaxed),
            bytes_down: self.bytes_down.load(Relaxed),
            duration_ms: self.arrived.elapsed().as_millis() as u64,
            masked: self.hits.load(Relaxed),
            code,
        };
        report::response(
            &self.gateway,
            self.who(),
            &self.asked(),
            &self.decision(code),
            &record,
        );
    }
}
