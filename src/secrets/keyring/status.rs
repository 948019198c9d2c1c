//! What an operator may know of a secret: everything but its value.

use serde::Serialize;

use crate::secrets::lease::SlotSummary;

#[derive(Serialize)]
pub struct Status {
    pub name: String,
    /// Values that are ready to be sent.
    leases: usize,
    /// Values whose last fetch failed.
    failing: usize,
    /// When the first of them is no longer sent, unless it has been renewed or read again.
    usable_until: Option<String>,
    /// Null if no service sends it.
    uses: Option<u64>,
}

impl Status {
    pub(super) fn new(name: &str, summary: &SlotSummary, uses: Option<u64>) -> Self {
        let format = |time| humantime::format_rfc3339_seconds(time).to_string();
        Self {
            name: name.into(),
            leases: summary.live,
            failing: summary.failing,
            usable_until: summary.usable_until.map(format),
            uses,
        }
    }
}
