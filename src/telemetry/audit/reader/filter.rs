//! Selects records, for the commands that read logs and for the admin API alike.

use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use super::ParsedRecord;

/// A record must pass every field. An empty list passes all, and in any other one value is enough.
#[derive(Default)]
pub struct RecordFilter {
    /// Names or ids.
    pub sandboxes: Vec<String>,
    pub roles: Vec<String>,
    /// It must have each.
    pub labels: Vec<(String, String)>,
    pub services: Vec<String>,
    pub hosts: Vec<String>,
    pub verdicts: Vec<String>,
    pub since: Option<OffsetDateTime>,
    pub until: Option<OffsetDateTime>,
}

impl RecordFilter {
    pub const VERDICTS: [&str; 4] = ["allow", "deny", "ask", "observe"];

    pub fn matches(&self, record: &ParsedRecord) -> bool {
        let among = |wanted: &[String], value: &Option<String>| {
            wanted.is_empty() || value.as_ref().is_some_and(|value| wanted.contains(value))
        };
        let verdict = match record.event == "approval" {
            true => &Some("ask".to_owned()),
            false => &record.verdict,
        };
        let names = [&record.sandbox, &record.sandbox_id, &record.claimed_id];
        names.into_iter().any(|name| among(&self.sandboxes, name))
            && among(&self.roles, &record.role)
            && (self.labels.iter()).all(|(key, value)| record.labels.get(key) == Some(value))
            && among(&self.services, &record.service)
            && among(&self.hosts, &record.host)
            && among(&self.verdicts, verdict)
            && self.since.is_none_or(|since| record.time >= Some(since))
            && self.until.is_none_or(|until| record.time < Some(until))
    }

    /// The values that a matching line must hold.
    pub fn required_values(&self) -> impl Iterator<Item = &str> {
        // An `approval` record counts as `ask` without saying so.
        let verdicts = Some(&self.verdicts).filter(|it| **it != ["ask"]);
        let lists = [&self.sandboxes, &self.roles, &self.services, &self.hosts]
            .into_iter()
            .chain(verdicts);
        lists
            .filter(|list| list.len() == 1)
            .flatten()
            .map(String::as_str)
    }

    pub fn parse_since(text: &str) -> Result<OffsetDateTime, &'static str> {
        parse_time(text, Duration::ZERO)
    }

    pub fn parse_until(text: &str) -> Result<OffsetDateTime, &'static str> {
        parse_time(text, Duration::DAY)
    }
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
