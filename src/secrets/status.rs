//! What an operator may know of a secret: everything but its value.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::slot::Shared;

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
    pub(super) fn new(name: &str, slots: &[Arc<Shared>], uses: Option<u64>) -> Self {
        let (mut usable, mut failing) = (Vec::<SystemTime>::new(), 0);
        for slot in slots {
            let state = slot.state.borrow();
            usable.extend(state.live().map(|lease| lease.usable));
            failing += usize::from(state.failure.is_some());
        }
        let first = usable.iter().min();
        Self {
            name: name.into(),
            leases: usable.len(),
            failing,
            usable_until: first.map(|&time| humantime::format_rfc3339_seconds(time).to_string()),
            uses,
        }
    }
}
