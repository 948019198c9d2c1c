//! The flags that select audit logs, and the records in them.

use std::path::PathBuf;

use anyhow::ensure;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use super::StateFlags;
use crate::common::Host;
use crate::policy::{HostMap, NamePattern};
use crate::telemetry::audit::reader::{LogReader, ParsedRecord};

#[derive(clap::Args)]
pub struct AuditSelection {
    /// Logs, folders of logs, or - for standard input [default: the state folder]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// Only this sandbox, by name or id (repeatable)
    #[arg(long, env = "KEYSTILE_AUDIT_SANDBOX", value_name = "NAME")]
    sandbox: Vec<String>,
    /// Only sandboxes of this role (repeatable)
    #[arg(long, env = "KEYSTILE_AUDIT_ROLE", value_name = "NAME")]
    role: Vec<String>,
    /// Only sandboxes with this label (repeatable; all must match)
    #[arg(long, env = "KEYSTILE_AUDIT_LABEL", value_name = "K=V", value_parser = super::parse_label)]
    label: Vec<(String, String)>,
    /// Only this service (repeatable)
    #[arg(long, env = "KEYSTILE_AUDIT_SERVICE", value_name = "NAME")]
    service: Vec<String>,
    /// Only this host, *.example.com or **.example.com, on any port (repeatable)
    #[arg(long, env = "KEYSTILE_AUDIT_HOST", value_parser = names)]
    host: Vec<NamePattern>,
    /// Only this verdict (repeatable)
    #[arg(long, env = "KEYSTILE_AUDIT_VERDICT", value_parser = ["allow", "deny", "ask", "observe"])]
    verdict: Vec<String>,
    /// From this time on: 2026-03-01T09:00:00Z, 2026-03-01 (UTC), or 2h for so long ago
    #[arg(long, env = "KEYSTILE_AUDIT_SINCE", value_name = "TIME", value_parser = since)]
    since: Option<OffsetDateTime>,
    /// Before this time; a date includes its whole day
    #[arg(long, env = "KEYSTILE_AUDIT_UNTIL", value_name = "TIME", value_parser = until)]
    until: Option<OffsetDateTime>,
    #[command(flatten)]
    state: StateFlags,
}

impl AuditSelection {
    pub fn open(&self) -> anyhow::Result<LogReader> {
        let range = self.since.zip(self.until);
        ensure!(
            range.is_none_or(|(since, until)| since < until),
            "--since must be earlier than --until"
        );
        match self.logs.is_empty() {
            true => LogReader::open(&[self.state.dir()?]),
            false => LogReader::open(&self.logs),
        }
    }

    /// Visits the records that pass every filter, and returns the number of unreadable lines.
    pub fn read(
        &self,
        logs: LogReader,
        mut visit: impl FnMut(ParsedRecord) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        let is_selected = self.filter();
        logs.read(|record| match is_selected(&record) {
            true => visit(record),
            false => Ok(()),
        })
    }

    pub fn filter(&self) -> impl Fn(&ParsedRecord) -> bool {
        let mut hosts = HostMap::default();
        self.host.iter().for_each(|names| hosts.insert(names, ()));
        move |record| self.matches(record, &hosts)
    }

    fn matches(&self, record: &ParsedRecord, hosts: &HostMap<()>) -> bool {
        let among = |wanted: &[String], value: &Option<String>| {
            wanted.is_empty() || value.as_ref().is_some_and(|value| wanted.contains(value))
        };
        let host = || Host::parse(record.host.as_deref()?).ok();
        let is_listed = |host| hosts.get(&host).chain(hosts.catch_all()).next().is_some();
        let verdict = match record.event == "approval" {
            true => &Some("ask".to_owned()),
            false => &record.verdict,
        };
        (among(&self.sandbox, &record.sandbox) || among(&self.sandbox, &record.sandbox_id))
            && among(&self.role, &record.role)
            && (self.label.iter()).all(|(key, value)| record.labels.get(key) == Some(value))
            && among(&self.service, &record.service)
            && among(&self.verdict, verdict)
            && self.since.is_none_or(|since| record.time >= Some(since))
            && self.until.is_none_or(|until| record.time < Some(until))
            && (self.host.is_empty() || host().is_some_and(is_listed))
    }
}

fn names(text: &str) -> Result<NamePattern, String> {
    if text.contains('/') || text.matches(':').count() == 1 {
        return Err("give a host alone, without scheme, port or path".into());
    }
    NamePattern::parse(text)
}

fn since(text: &str) -> Result<OffsetDateTime, &'static str> {
    parse_time(text, Duration::ZERO)
}

fn until(text: &str) -> Result<OffsetDateTime, &'static str> {
    parse_time(text, Duration::DAY)
}

/// A bare date stands for its midnight plus `date_offset`.
fn parse_time(text: &str, date_offset: Duration) -> Result<OffsetDateTime, &'static str> {
    let text = text.trim();
    let exact = |text: &str| OffsetDateTime::parse(text, &Rfc3339).ok();
    let date = || exact(&format!("{text}T00:00:00Z"))?.checked_add(date_offset);
    let ago = || {
        let ago = humantime::parse_duration(text.strip_suffix(" ago").unwrap_or(text)).ok()?;
        OffsetDateTime::now_utc().checked_sub(ago.try_into().ok()?)
    };
    exact(text).or_else(date).or_else(ago).ok_or(
        "expected a time with its zone (2026-03-01T09:00:00Z), a date (2026-03-01) or a duration (2h)",
    )
}
