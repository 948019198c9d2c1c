//! The operator's side: listing what waits, and answering.

use std::time::{Duration, SystemTime};

use super::Approvals;
use super::record::{APPROVALS, Approval, GRANTS, Grant, Shown, State, VIEWS, grant_key};
use super::view::View;
use crate::common::refusal::Refusal;
use crate::store::Entry;

const MAX_GRANT: Duration = Duration::from_secs(24 * 3600);
const MAX_REASON: usize = 1000;

pub enum Answer {
    /// With a duration, the rule is granted to the sandbox for that long.
    Approve(Option<Duration>),
    Reject(Option<String>),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such approval; it may have expired")]
    NotFound,
    #[error("that approval has already been decided, or has expired")]
    Decided,
    #[error("{0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Approvals {
    /// What waits, by id.
    pub async fn list(&self, after: &str, limit: usize) -> Result<Vec<Shown>, Error> {
        let mut waiting: Vec<_> = self
            .pending()
            .await?
            .into_iter()
            .map(|entry| entry.value)
            .collect();
        waiting.retain(|approval| approval.id.as_str() > after && !approval.is_overdue());
        waiting.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(waiting
            .into_iter()
            .take(limit)
            .map(|approval| approval.show(None))
            .collect())
    }

    pub async fn describe(&self, id: &str) -> Result<Shown, Error> {
        let approval = self.find(id).await?.value;
        let view = self
            .store
            .get::<View>(VIEWS, id)
            .await
            .map_err(Refusal::from)?;
        Ok(approval.show(view.map(|entry| entry.value)))
    }

    pub async fn answer(&self, id: &str, answer: Answer, operator: &str) -> Result<Shown, Error> {
        let (action, state, granted_until, reason) = match answer {
            Answer::Approve(Some(time)) if time.is_zero() || time > MAX_GRANT => {
                return Err(Error::Invalid(
                    "a grant lasts more than no time, and at most 24h",
                ));
            }
            Answer::Reject(Some(reason)) if reason.len() > MAX_REASON => {
                return Err(Error::Invalid("a reason is at most 1000 bytes long"));
            }
            Answer::Approve(time) => (
                "approved",
                State::Approved,
                time.map(|time| SystemTime::now() + time),
                None,
            ),
            Answer::Reject(reason) => ("rejected", State::Rejected, None, reason),
        };
        let entry = self.find(id).await?;
        if entry.value.state != State::Pending || entry.value.is_overdue() {
            return Err(Error::Decided);
        }
        let settle = |approval: &mut Approval| {
            approval.settle(state, Some(operator));
            approval.granted_until = granted_until;
            approval.reason = reason.filter(|reason| !reason.trim().is_empty());
        };
        let approval = self
            .change(entry, action, settle)
            .await?
            .ok_or(Error::Decided)?;
        if granted_until.is_some() {
            let (key, grant) = (
                grant_key(&approval.sandbox_id, &approval.scope),
                Grant {
                    approval: id.into(),
                },
            );
            self.store
                .put(GRANTS, &key, &grant, granted_until)
                .await
                .inspect_err(|_| self.note("grant_failed", &approval))
                .map_err(Refusal::from)?;
            self.decided.notify_waiters();
        }
        Ok(approval.show(None))
    }

    async fn find(&self, id: &str) -> Result<Entry<Approval>, Error> {
        let entries = self
            .store
            .list::<Approval>(APPROVALS)
            .await
            .map_err(Refusal::from)?;
        entries
            .into_iter()
            .find(|entry| entry.value.id == id)
            .ok_or(Error::NotFound)
    }
}
