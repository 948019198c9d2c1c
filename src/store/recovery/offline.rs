//! `store accept` without a running gateway. It has no audit log, so it leaves its audit record in
//! the store for the next gateway to write.

use std::time::SystemTime;

use serde_json::{Value, json};

use crate::store::{Error, Store};
use crate::telemetry::audit;

const KIND: &str = "accept";

impl Store {
    /// Like `accept`, and stores the audit record.
    pub async fn accept_offline(&self) -> Result<bool, Error> {
        if !self.check_for_loss().await? {
            return Ok(false);
        }
        let record = json!({
            "action": "accept",
            "operator": null,
            "uid": rustix::process::geteuid().as_raw(),
            "accepted_at": audit::timestamp(SystemTime::now()),
        });
        // This lifts a restriction, so the record comes first.
        let store = self.despite_loss();
        store.put(KIND, self.owner(), &record, None).await?;
        let accepted = self.accept().await;
        if accepted.is_err() && matches!(self.check_for_loss().await, Ok(true)) {
            let _ = store.delete(KIND, self.owner()).await;
        }
        accepted
    }

    /// `None` if it must be tried again.
    pub(super) async fn record_offline_accepts(&self, audit: &audit::AuditLog) -> Option<()> {
        for entry in self.list::<Value>(KIND).await.ok()? {
            audit.commit("store", &entry.value).await.ok()?;
            self.delete(KIND, &entry.key).await.ok()?;
        }
        Some(())
    }
}
