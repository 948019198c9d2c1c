//! Checks, adds, removes and lists the entries of the blocklist.

use std::ops::Bound;
use std::time::SystemTime;

use serde_json::json;

use super::blocklist::{BlockedHost, KIND};
use super::{AppliedChange, Identities, IdentityError};
use crate::common::{Host, Refusal, Scheme};
use crate::policy::{HostPattern, NamePattern};
use crate::telemetry::audit::timestamp;

const MAX_BLOCKS: usize = 10_000;

impl Identities {
    /// While the store is down, the last known list applies.
    pub fn check_host(&self, host: &Host) -> Result<(), Refusal> {
        match self.blocks.read().covers(host) {
            true => Err(Refusal::Blocked),
            false => Ok(()),
        }
    }

    pub async fn block(
        &self,
        host: &str,
        operator: &str,
    ) -> Result<AppliedChange<BlockedHost>, IdentityError> {
        let host = canonical_host(host)?;
        self.refresh().await;
        let known = self.blocks.read().listed.get(&host).cloned();
        if let Some(block) = known {
            // Store it again: another replica may have lifted it while this one could not read the
            // store.
            self.unsaved.blocks.lock().insert(host, block.clone());
            return Ok(self.apply_now(block).await);
        }
        if self.blocks.read().listed.len() >= MAX_BLOCKS {
            let why = format!("{MAX_BLOCKS} hosts are blocked already; use the policy's `block`");
            return Err(IdentityError::Conflict(why));
        }
        let block = BlockedHost {
            host,
            operator: operator.into(),
            created_at: timestamp(SystemTime::now()),
        };
        (self.unsaved.blocks.lock()).insert(block.host.clone(), block.clone());
        let event = json!({ "action": "add", "host": block.host, "operator": operator });
        self.audit.record("block", &event);
        Ok(self.apply_now(block).await)
    }

    pub async fn unblock(&self, host: &str, operator: &str) -> Result<(), IdentityError> {
        let host = canonical_host(host)?;
        self.save_unsaved().await?;
        self.catch_up().await?;
        if !self.blocks.read().listed.contains_key(&host) {
            return Err(IdentityError::NotFound(format!(
                "`{host}` is not on the list"
            )));
        }
        let event = json!({ "action": "remove", "host": host, "operator": operator });
        self.audit.commit("block", &event).await?;
        if let Err(error) = self.store.delete(KIND, &host).await {
            self.audit.retract("block", event);
            return Err(error.into());
        }
        Ok(self.catch_up().await?)
    }

    /// Up to `limit` blocks whose hosts come after `after`, in order.
    pub async fn list_blocks(
        &self,
        after: &str,
        limit: usize,
    ) -> Result<Vec<BlockedHost>, IdentityError> {
        self.catch_up_despite_loss().await?;
        let blocks = self.blocks.read();
        let range = (Bound::Excluded(after), Bound::Unbounded);
        let page = blocks.listed.range::<str, _>(range).take(limit);
        Ok(page.map(|(_, block)| block.clone()).collect())
    }
}

/// The canonical form of a host or wildcard.
fn canonical_host(text: &str) -> Result<String, IdentityError> {
    let names = NamePattern::parse(text.trim()).map_err(|why| {
        IdentityError::Invalid(match text.contains('/') || text.matches(':').count() == 1 {
            true => "a block covers a whole host: leave out the scheme, port and path".into(),
            false => why,
        })
    })?;
    let scheme = Scheme::Https;
    let port = scheme.default_port();
    Ok(HostPattern {
        scheme,
        names,
        port,
    }
    .to_string())
}
