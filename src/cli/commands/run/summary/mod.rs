//! What the command was allowed and refused, counted from its audit records.

mod suggestions;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{IsTerminal, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;

use super::RunPlan;
use crate::app::App;
use crate::cli::output::{announce, logging};
use crate::common::text::printable;
use crate::policy::{Remedy, RuleKind, Unmatched};

/// The sandbox can make any number of distinct requests. Past this many they are only counted.
const MAX_LINES: usize = 100;
const MAX_HOSTS: usize = 5;
/// The most refusals that may await their audit record. In a flood, most get no record.
const MAX_PENDING: usize = 1000;
/// The most rules to suggest for one request. A git push suggests one for each ref.
const MAX_CONDITIONS: usize = 10;

/// The fields of an audit record that the summary uses.
#[derive(Default, Deserialize)]
#[serde(default)]
struct SummaryRecord {
    event: String,
    id: String,
    action: Option<String>,
    verdict: Option<String>,
    /// In a `refusals` record, the number of refusals that the log did not list.
    count: u64,
    #[serde(flatten)]
    request: LoggedRequest,
}

/// The fields of a request's audit record that the summary groups by.
#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default)]
pub struct LoggedRequest {
    host: Option<String>,
    port: Option<u16>,
    scheme: Option<String>,
    path: Option<String>,
    method: Option<String>,
    service: Option<String>,
    code: Option<String>,
    rule: Option<String>,
    #[serde(skip)]
    remedy: Remedy,
}

impl LoggedRequest {
    /// The origin, spelled as in a service's `hosts`.
    fn origin(&self) -> String {
        let host = match self.host.as_deref().unwrap_or("?") {
            host if host.contains(':') => format!("[{host}]"),
            host => host.to_owned(),
        };
        match (self.scheme.as_deref(), self.port) {
            (Some("https"), Some(443)) | (_, None) => host,
            (Some("http"), Some(80)) => format!("http://{host}"),
            (Some("http"), Some(port)) => format!("http://{host}:{port}"),
            (_, Some(port)) => format!("{host}:{port}"),
        }
    }

    fn describe(&self) -> String {
        let [method, path, code, rule] = [&self.method, &self.path, &self.code, &self.rule]
            .map(|text| text.as_deref().unwrap_or_default());
        let line = format!("{method} {}{path}  {code} {rule}", self.origin());
        line.trim().to_owned()
    }
}

/// Collects the summary of a run. It also pauses Keystile's other output while the command is using
/// the terminal.
pub struct RunReporter(Arc<Mutex<RunSummary>>);

impl RunReporter {
    pub fn new() -> Self {
        // `missing_secrets::check` reports them instead.
        logging::hide_missing_secrets(true);
        Self(Arc::default())
    }

    /// Starts collecting. Call it just before the command starts.
    pub fn start(&self, plan: &RunPlan, app: &App) {
        logging::hide_missing_secrets(false);
        if std::io::stderr().is_terminal() && may_ask(plan) {
            announce(
                "the bell rings when a request waits for approval; \
                 answer with `keystile approvals watch` in another terminal",
            );
        }
        let on_terminal = logging::pause();
        let summary = self.0.clone();
        app.tap_refusals(Box::new(move |id, refusal, remedy| {
            (summary.lock()).add_pending(id.to_string(), refusal.is_quiet(), remedy);
        }));
        let summary = self.0.clone();
        app.audit().tap(move |line| {
            let Ok(record) = serde_json::from_slice::<SummaryRecord>(line) else {
                return;
            };
            let waits = record.event == "approval" && record.action.as_deref() == Some("requested");
            if waits && on_terminal {
                // A terminal that takes no output must not hold up the audit log.
                tokio::task::spawn_blocking(|| std::io::stderr().write_all(b"\x07"));
            }
            summary.lock().add(record);
        });
    }

    pub fn print(self, plan: &RunPlan) {
        logging::resume();
        announce(&self.0.lock().render(plan));
    }
}

impl Drop for RunReporter {
    fn drop(&mut self) {
        logging::resume();
    }
}

fn may_ask(plan: &RunPlan) -> bool {
    let policy = &plan.config.policy;
    let services = plan.services();
    let mut asks = (policy.rules().iter()).filter(|rule| rule.effect.kind() == RuleKind::Ask);
    policy.unmatched() == Unmatched::Ask
        || asks.any(|rule| services.iter().any(|s| s.index == rule.service.index))
}

#[derive(Default)]
struct RunSummary {
    allowed: CappedCounts<(String, String)>,
    refused: CappedCounts<LoggedRequest>,
    /// Allowed exchanges that failed, by error code.
    failed: CappedCounts<String>,
    /// Refusals that await their audit record: the request's id, and the remedy unless it is quiet.
    pending: VecDeque<(String, Option<Remedy>)>,
    /// Quiet refusals not yet matched with a record. The log may have only counted them.
    quiet: u64,
}

#[derive(Default)]
struct CappedCounts<K> {
    lines: BTreeMap<K, u64>,
    total: u64,
}

impl RunSummary {
    fn add_pending(&mut self, id: String, is_quiet: bool, mut remedy: Remedy) {
        if self.pending.len() == MAX_PENDING {
            self.pending.pop_front();
        }
        remedy.conditions.truncate(MAX_CONDITIONS);
        remedy.conditions.shrink_to_fit();
        self.quiet += u64::from(is_quiet);
        self.pending.push_back((id, (!is_quiet).then_some(remedy)));
    }

    fn add(&mut self, record: SummaryRecord) {
        let request = record.request;
        match (record.event.as_str(), request.code.as_deref()) {
            ("request", None) => {
                let service = request.service.clone().or(record.verdict);
                (self.allowed).add((request.origin(), service.unwrap_or_default()));
            }
            ("request", Some(_)) => {
                let index = self.pending.iter().rposition(|(id, _)| *id == record.id);
                match index.and_then(|index| self.pending.remove(index)) {
                    Some((_, Some(remedy))) => {
                        self.refused.add(LoggedRequest { remedy, ..request })
                    }
                    Some((_, None)) => self.quiet -= 1,
                    None => self.refused.add(request),
                }
            }
            ("refusals", _) => self.refused.total += record.count,
            ("response", Some(code)) if !["client_closed", "shutdown"].contains(&code) => {
                self.failed.add(code.to_owned());
            }
            _ => {}
        }
    }

    fn render(&mut self, plan: &RunPlan) -> String {
        self.refused.total = self.refused.total.saturating_sub(self.quiet);
        let (allowed, refused) = (self.allowed.total, self.refused.total);
        let mut lines = vec![format!(
            "{allowed} allowed, {refused} refused; audit log {}",
            plan.log.display()
        )];
        if refused + self.failed.total == 0 {
            lines.extend(self.hosts());
        } else {
            lines.extend((self.allowed).lines("allowed", |(origin, by)| format!("{origin}  {by}")));
            lines.extend(self.failed.lines("failed", Clone::clone));
            lines.extend(self.refused.lines("refused", LoggedRequest::describe));
            let (requests, role) = (self.refused.lines.keys(), &plan.sandbox.role);
            lines.extend(suggestions::suggested_rules(requests, &plan.config, role));
        }
        let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
        lines.join("\n")
    }

    fn hosts(&self) -> Option<String> {
        let origins = self.allowed.lines.keys().map(|(origin, _)| &**origin);
        let all: BTreeSet<_> = origins.collect();
        let shown: Vec<_> = all.iter().copied().take(MAX_HOSTS).collect();
        let is_cut = all.len() > MAX_HOSTS;
        let more = if is_cut { " and more" } else { "" };
        (!all.is_empty()).then(|| format!("  to {}{more}", shown.join(", ")))
    }
}

impl<K: Ord> CappedCounts<K> {
    fn add(&mut self, key: K) {
        self.total += 1;
        if self.lines.len() < MAX_LINES || self.lines.contains_key(&key) {
            *self.lines.entry(key).or_default() += 1;
        }
    }

    fn lines(&self, word: &str, describe: impl Fn(&K) -> String) -> Vec<String> {
        let rest = self.total.saturating_sub(self.lines.values().sum());
        let listed = (self.lines.iter()).map(|(key, &count)| (count, describe(key)));
        let rest = (rest > 0).then(|| (rest, "others".to_owned()));
        (listed.chain(rest))
            .map(|(count, text)| format!("  {word:<7} {count:>5}  {text}"))
            .collect()
    }
}
