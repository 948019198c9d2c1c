//! The status of a secret for the admin API. It never holds the value.

use serde::Serialize;

use crate::secrets::lease::SlotSummary;

#[derive(Serialize)]
pub struct SecretStatus {
    pub name: String,
    /// How many values are ready to be sent.
    leases: usize,
    /// How many values failed their last fetch.
    failing: usize,
    /// When the earliest value stops being sent, unless it is renewed or read again.
    usable_until: Option<String>,
    /// Null if no service sends it.
    uses: Option<u64>,
}

impl SecretStatus {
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
