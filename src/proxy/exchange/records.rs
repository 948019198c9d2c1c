//! The audit records and metrics of an exchange.

use std::sync::atomic::Ordering::Relaxed;

use super::{AbortReason, Exchange};
use crate::access::limits::ExchangeEnd;
use crate::common::Refusal;
use crate::proxy::Snapshot;
use crate::proxy::authenticated::Subject;
use crate::proxy::report::{self, AuditOutcome, Reporter, RequestSummary};
use crate::telemetry::audit;

impl Exchange {
    pub fn record(&self, snapshot: &Snapshot) -> audit::Commit {
        self.reporter().request(snapshot, &self.outcome(None))
    }

    pub(super) fn count(&self, code: Option<&'static str>) {
        report::count(&self.gateway, Some(self.sandbox()), &self.outcome(code));
    }

    fn reporter(&self) -> Reporter<'_> {
        let summary = match &self.params.subject {
            Subject::Request(request) => RequestSummary::target(&request.target)
                .for_push(request.push.as_ref().and_then(|it| it.queried_push())),
            Subject::Database(target) => RequestSummary::database(target),
            Subject::Tunnel(host, port) => RequestSummary::connect(Some((host, *port))),
        };
        Reporter {
            gateway: &self.gateway,
            peer: &self.params.peer,
            sandbox: Some(self.sandbox()),
            claimed_id: None,
            summary: summary.hiding_path(self.params.hides_path),
        }
    }

    fn outcome(&self, code: Option<&'static str>) -> AuditOutcome<'_> {
        AuditOutcome {
            id: self.params.id,
            verdict: self.verdict,
            service: self.service.as_ref().map(|service| &*service.name),
            rule: self.rule.as_deref(),
            secret: self.secret(),
            code,
            approval: self.params.approval.as_deref(),
            approver: self.params.approver.as_deref(),
            bytes_head: self.params.bytes_head,
            refusal: None,
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let code = match self.aborted.get() {
            // The `request` record was never written.
            Some(AbortReason::Refused(Refusal::AuditUnavailable)) if !self.was_sent() => return,
            Some(AbortReason::Refused(refusal)) => Some(refusal.code()),
            Some(AbortReason::Shutdown) => Some("shutdown"),
            _ if self.complete.load(Relaxed) => None,
            _ => Some("client_closed"),
        };
        let status = Some(self.status.load(Relaxed)).filter(|&status| status != 0);
        if status.is_none() {
            self.count(code);
        }
        let charge = self.params.limit_guard.finish(match code {
            None => ExchangeEnd::Complete,
            Some(_) if self.bytes_up.load(Relaxed) > 0 && self.was_sent() => ExchangeEnd::Aborted,
            Some(_) => ExchangeEnd::Unsent,
        });
        let record = audit::ResponseRecord {
            tokens: charge.tokens,
            spend: charge.spend,
            id: self.params.id,
            status,
            bytes_up: self.bytes_up.load(Relaxed),
            bytes_down: self.bytes_down.load(Relaxed),
            duration_ms: self.params.arrived.elapsed().as_millis() as u64,
            masked: self.hits.load(Relaxed),
            unsearched: self.unsearched.load(Relaxed).then_some(true),
            code,
        };
        self.reporter().response(&self.outcome(code), &record);
    }
}
