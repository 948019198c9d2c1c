//! One readable line per request, for a person who watches the gateway in a terminal.

use std::io::Write;
use std::time::SystemTime;

use anstyle::{AnsiColor, Style};

use super::AuditVerdict;
use crate::common::text::printable;

pub struct ConsoleLine<'a> {
    pub verdict: AuditVerdict,
    pub status: Option<u16>,
    /// Method and URL, as the audit record has them.
    pub request: &'a str,
    /// Whichever apply: code, rule, secret, timing.
    pub notes: &'a [String],
}

pub fn print(line: &ConsoleLine<'_>) {
    let colour = match line.verdict {
        AuditVerdict::Allow => AnsiColor::Green,
        AuditVerdict::Deny => AnsiColor::Red,
        AuditVerdict::Ask | AuditVerdict::Observe => AnsiColor::Yellow,
    };
    let (bright, dim) = (colour.on_default().bold(), Style::new().dimmed());
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let status = line.status.map(|status| status.to_string());
    let _ = writeln!(
        anstream::stderr(),
        "{dim}{}{dim:#} {bright}{:<7}{bright:#} {} {}  {dim}{}{dim:#}",
        now.get(11..19).unwrap_or_default(),
        line.verdict.as_str(),
        status.as_deref().unwrap_or("---"),
        printable(line.request),
        printable(&line.notes.join(", ")),
    );
}
