//! What the command was allowed and refused, counted from its audit records.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;

use super::{Plan, rules};
use crate::app::App;
use crate::cli::logging::{self, announce};
use crate::policy::Policy;
use crate::text::printable;

/// The command chooses how many different requests it makes. Past this they are only counted.
const MAX_LINES: usize = 100;

/// The fields that matter here, of any kind of record.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Record {
    pub event: String,
    verdict: Option<String>,
    /// Of refusals that the log did not list.
    count: u64,
    #[serde(flatten)]
    request: Request,
}

#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default)]
pub struct Request {
    pub host: Option<String>,
    pub port: Option<u16>,
    pub scheme: Option<String>,
    pub path: Option<String>,
    pub method: Option<String>,
    pub service: Option<String>,
    pub code: Option<String>,
    rule: Option<String>,
}

/// Gathers the summary from before the gateway starts until it has stopped.
#[derive(Default)]
pub struct Reporter(Arc<Mutex<Summary>>);

impl Reporter {
    pub fn new(_plan: &Plan) -> Self {
        logging::hide_missing_secrets(true);
        Self::default()
    }

    /// Just before the command starts.
    pub fn follow(&self, _plan: &Plan, app: &App) {
        logging::hide_missing_secrets(false);
        let summary = self.0.clone();
        app.audit().tap(move |line| {
            if let Ok(record) = serde_json::from_slice(line) {
                summary.lock().add(record);
            }
        });
    }

    pub fn print(self, plan: &Plan) {
        let summary = self.0.lock();
        announce(&summary.render(&plan.config.policy, &plan.sandbox.role, &plan.log));
    }
}

#[derive(Default)]
struct Summary {
    allowed: Tally<(String, String)>,
    refused: Tally<Request>,
    /// Allowed exchanges that did not end well, by code.
    failed: Tally<String>,
}

#[derive(Default)]
struct Tally<K> {
    lines: BTreeMap<K, u64>,
    total: u64,
}

impl Summary {
    pub fn add(&mut self, record: Record) {
        let request = record.request;
        match (record.event.as_str(), request.code.as_deref()) {
            ("request", None) => {
                let service = request.service.clone().or(record.verdict);
                (self.allowed).add((request.origin(), service.unwrap_or_default()));
            }
            ("request", Some(_)) => self.refused.add(request),
            ("refusals", _) => self.refused.total += record.count,
            ("response", Some(code)) if !["client_closed", "shutdown"].contains(&code) => {
                self.failed.add(code.to_owned());
            }
            _ => {}
        }
    }

    pub fn render(&self, policy: &Policy, role: &str, log: &Path) -> String {
        let (allowed, refused) = (self.allowed.total, self.refused.total);
        let mut lines = vec![format!(
            "{allowed} allowed, {refused} refused; audit log {}",
            log.display()
        )];
        lines.extend((self.allowed).lines("allowed", |(origin, by)| format!("{origin}  {by}")));
        lines.extend(self.failed.lines("failed", Clone::clone));
        lines.extend(self.refused.lines("refused", Request::describe));
        lines.extend(rules::to_paste(self.refused.lines.keys(), policy, role));
        let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
        lines.join("\n")
    }
}

impl<K: Ord> Tally<K> {
    fn add(&mut self, key: K) {
        self.total += 1;
        if self.lines.len() < MAX_LINES || self.lines.contains_key(&key) {
            *self.lines.entry(key).or_default() += 1;
        }
    }

    fn lines(&self, word: &str, describe: impl Fn(&K) -> String) -> Vec<String> {
        let rest = self.total - self.lines.values().sum::<u64>();
        let listed = (self.lines.iter()).map(|(key, &count)| (count, describe(key)));
        let rest = (rest > 0).then(|| (rest, "others".to_owned()));
        (listed.chain(rest))
            .map(|(count, text)| format!("  {word:<7} {count:>5}  {text}"))
            .collect()
    }
}

impl Request {
    /// As a service's `hosts` would have it.
    pub fn origin(&self) -> String {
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
