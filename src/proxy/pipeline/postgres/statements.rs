//! What comes before a statement is sent: the limits on requests, and its audit record.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::access::limits::counts_requests;
use crate::common::text::truncate;
use crate::common::{ANONYMOUS, Refusal, Sandbox};
use crate::policy::Permit;
use crate::protocols::postgres::{DatabaseTarget, MAX_NAME, Statement, StatementKind, sql};
use crate::proxy::Gateway;
use crate::proxy::authenticated::AuthenticatedSandbox;
use crate::proxy::exchange::Exchange;
use crate::scan::mask::Masker;
use crate::telemetry::audit::{RequestId, StatementRecord};

/// A statement waits for a rate limit that renews within this time.
const MAX_DELAY: Duration = Duration::from_secs(60);
/// Roughly the size of a record without its text.
const RECORD_SIZE: usize = 512;

/// Writes one session's `statement` records.
#[derive(Clone)]
pub struct StatementLog {
    pub gateway: Arc<Gateway>,
    id: RequestId,
    sandbox: Arc<Sandbox>,
    service: Arc<str>,
    database: Arc<str>,
    /// Masks every secret, those of later policies too.
    masker: Masker,
}

/// The texts of a batch's statements. It is kept, so that a statement needs no allocation.
#[derive(Default)]
pub struct RedactedTexts {
    all: String,
    each: Vec<Option<Range<usize>>>,
}

/// Counts a session's statements against the `requests` limits of the current policy.
pub struct StatementLimits {
    sandbox: AuthenticatedSandbox,
    target: DatabaseTarget,
    generation: Option<u64>,
    /// `None` if no such limit applies.
    permit: Option<Permit>,
}

impl StatementLog {
    pub fn new(
        gateway: &Arc<Gateway>,
        exchange: &Exchange,
        permit: &Permit,
        target: &DatabaseTarget,
    ) -> Self {
        Self {
            gateway: gateway.clone(),
            id: exchange.id(),
            sandbox: exchange.sandbox().clone(),
            service: (permit.service().map(|it| it.name.clone())).unwrap_or_default(),
            database: target.database().into(),
            masker: gateway.snapshot.load().all_secrets.clone(),
        }
    }

    /// The settings' values are left out, as those of a `SET` would be.
    pub async fn startup(&self, user: &str, settings: &[(String, Vec<u8>)]) -> Result<(), Refusal> {
        let names = Vec::from_iter(settings.iter().map(|(name, _)| name.as_str())).join(" ");
        let record = StatementRecord {
            user: Some(self.masker.mask_text(user)),
            settings: Some(self.masker.mask_text(&names)),
            ..self.record("startup")
        };
        self.commit(RECORD_SIZE + names.len(), [record]).await
    }

    pub async fn cancel(&self) -> Result<(), Refusal> {
        self.commit(RECORD_SIZE, [self.record("cancel")]).await
    }

    /// The gateway's own login and statement that end the session's process.
    pub async fn terminate(&self) -> Result<(), Refusal> {
        self.commit(RECORD_SIZE, [self.record("terminate")]).await
    }

    /// Records the statements in `bytes`, with one write.
    pub async fn statements(
        &self,
        statements: &[Statement],
        bytes: &[u8],
        texts: &mut RedactedTexts,
    ) -> Result<(), Refusal> {
        let RedactedTexts { all, each } = texts;
        all.clear();
        all.shrink_to(4096);
        each.clear();
        for statement in statements {
            let (start, text) = (all.len(), statement.sql.clone());
            let text = text.and_then(|range| bytes.get(range));
            let is_read = text.is_some_and(|text| sql::redact(text, all));
            each.push(is_read.then_some(start..all.len()));
        }
        let name = |range: &Option<Range<usize>>| Some(self.name(bytes.get(range.clone()?)?));
        let mut records = Vec::with_capacity(statements.len());
        for (statement, text) in statements.iter().zip(&*each) {
            let text = text.clone().and_then(|range| all.get(range));
            records.push(StatementRecord {
                sql: text.map(|text| self.masker.mask_text(text)),
                length: statement.length.map(|length| length as u64),
                name: name(&statement.name).filter(|name| !name.is_empty()),
                portal: name(&statement.portal).filter(|name| !name.is_empty()),
                function: match statement.kind {
                    StatementKind::Call { function } => Some(function.into()),
                    _ => None,
                },
                ..self.record(statement.kind.as_str())
            });
        }
        let size = statements.len() * RECORD_SIZE + all.len();
        self.commit(size, records).await
    }

    /// As much of a name as the server looks at. Cutting it first could leave part of a secret.
    fn name<'a>(&self, bytes: &'a [u8]) -> Cow<'a, str> {
        match String::from_utf8_lossy(bytes) {
            Cow::Borrowed(name) if name.len() <= MAX_NAME => self.masker.mask_text(name),
            name => (truncate(&self.masker.mask_text(&name), MAX_NAME).to_owned()).into(),
        }
    }

    fn record(&self, kind: &'static str) -> StatementRecord<'_> {
        StatementRecord {
            id: self.id,
            sandbox: &self.sandbox.name,
            sandbox_id: &self.sandbox.id,
            role: &self.sandbox.role,
            service: &self.service,
            database: &self.database,
            kind,
            sql: None,
            length: None,
            name: None,
            portal: None,
            function: None,
            user: None,
            settings: None,
        }
    }

    async fn commit(
        &self,
        size: usize,
        records: impl AsRef<[StatementRecord<'_>]>,
    ) -> Result<(), Refusal> {
        // The anonymous sandbox has the gateway to itself, and so has no disk quota.
        let client = Some(&**self.sandbox.family_id()).filter(|&id| id != ANONYMOUS);
        let audit = &self.gateway.audit;
        (audit.commit_all(client, "statement", records.as_ref(), size)).await
    }
}

impl StatementLimits {
    pub fn new(sandbox: &AuthenticatedSandbox, target: &DatabaseTarget) -> Self {
        Self {
            sandbox: sandbox.clone(),
            target: target.clone(),
            generation: None,
            permit: None,
        }
    }

    /// Whether any limit counts statements, under the policy as it is now.
    pub fn apply(&mut self, gateway: &Gateway) -> Result<bool, Refusal> {
        let snapshot = gateway.snapshot.load();
        if self.generation != Some(snapshot.generation) {
            let permit = (self.sandbox).judge_database(&snapshot.policy, &self.target)?;
            self.permit = counts_requests(self.sandbox.sandbox(), &permit).then_some(permit);
            self.generation = Some(snapshot.generation);
        }
        Ok(self.permit.is_some())
    }

    /// A client cannot retry one statement as it would a request, so a short wait is spent here.
    pub async fn count_one(&self, gateway: &Gateway) -> Result<(), Refusal> {
        let Some(permit) = &self.permit else {
            return Ok(());
        };
        loop {
            match (gateway.limits.count_request(self.sandbox.sandbox(), permit)).await {
                Err(Refusal::RateLimited { retry_after, .. }) if retry_after <= MAX_DELAY => {
                    tokio::time::sleep(retry_after.max(Duration::from_millis(10))).await;
                }
                counted => return counted,
            }
        }
    }
}
