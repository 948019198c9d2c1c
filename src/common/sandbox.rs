//! The identity of a caller: one sandbox, from its creation until it is revoked or expires.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use tokio_util::sync::CancellationToken;

use crate::common::limit::Limit;

/// The name of the one sandbox, and of its role, under a policy without `roles`.
pub const ANONYMOUS: &str = "anonymous";

/// Values for a role's `${name}`s.
pub type Params = BTreeMap<String, String>;

/// Budgets and leases are keyed by `id` alone, which no client can choose.
#[derive(Debug)]
pub struct Sandbox {
    pub id: Arc<str>,
    pub name: Arc<str>,
    pub role: Arc<str>,
    pub params: Params,
    pub expires: Option<SystemTime>,
    /// The sandbox's own limits, which apply in addition to the policy's.
    pub limits: Vec<Arc<Limit>>,
    ended: CancellationToken,
}

impl Sandbox {
    pub fn new(
        id: Arc<str>,
        name: Arc<str>,
        role: Arc<str>,
        params: Params,
        expires: Option<SystemTime>,
    ) -> Self {
        Self {
            id,
            name,
            role,
            params,
            expires,
            limits: Vec::new(),
            ended: CancellationToken::new(),
        }
    }

    pub fn anonymous() -> Self {
        let name = || ANONYMOUS.into();
        Self::new(name(), name(), name(), Params::new(), None)
    }

    pub fn is_live(&self) -> bool {
        !self.ended.is_cancelled() && self.expires.is_none_or(|at| SystemTime::now() < at)
    }

    /// Called when the sandbox is revoked, or when its expiry is noticed.
    pub fn end(&self) {
        self.ended.cancel();
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}
