//! The flags that select audit logs, and the records in them.

use std::path::PathBuf;

use anyhow::ensure;
use time::OffsetDateTime;

use super::StateFlags;
use crate::common::Host;
use crate::policy::{HostMap, NamePattern};
use crate::telemetry::audit::reader::{LogReader, ParsedRecord, RecordFilter};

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
    #[arg(long, env = "KEYSTILE_AUDIT_VERDICT", value_parser = RecordFilter::VERDICTS)]
    verdict: Vec<String>,
    /// From this time on: 2026-03-01T09:00:00Z, 2026-03-01 (UTC), or 2h for so long ago
    #[arg(long, env = "KEYSTILE_AUDIT_SINCE", value_name = "TIME", value_parser = RecordFilter::parse_since)]
    since: Option<OffsetDateTime>,
    /// Before this time; a date includes its whole day
    #[arg(long, env = "KEYSTILE_AUDIT_UNTIL", value_name = "TIME", value_parser = RecordFilter::parse_until)]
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
        let filter = RecordFilter {
            sandboxes: self.sandbox.clone(),
            roles: self.role.clone(),
            labels: self.label.clone(),
            services: self.service.clone(),
            // They are patterns here.
            hosts: Vec::new(),
            verdicts: self.verdict.clone(),
            since: self.since,
            until: self.until,
        };
        move |record| {
            let host = || Host::parse(record.host.as_deref()?).ok();
            let is_listed = |host| hosts.get(&host).chain(hosts.catch_all()).next().is_some();
            filter.matches(record) && (self.host.is_empty() || host().is_some_and(is_listed))
        }
    }
}

fn names(text: &str) -> Result<NamePattern, String> {
    if text.contains('/') || text.matches(':').count() == 1 {
        return Err("give a host alone, without scheme, port or path".into());
    }
    NamePattern::parse(text)
}
