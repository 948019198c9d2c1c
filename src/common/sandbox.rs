//! Who is calling: one sandbox, for as long as it lasts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use tokio_util::sync::CancellationToken;

use crate::common::limit::Limit;

/// The name of the one sandbox, and of its role, under a policy without `roles`.
pub const ANONYMOUS: &str = "anonymous";

/// Values for a role's `${name}`s.
pub type Params = BTreeMap<String, String>;

/// The id alone decides whose budget and leases are used. No client has a say in it.
#[derive(Debug)]
pub struct Sandbox {
    pub id: Arc<str>,
    pub name: Arc<str>,
    pub role: Arc<str>,
    pub params: Params,
    pub expires: Option<SystemTime>,
    /// Its own, which apply beside the policy's.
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
        Self::new(
            ANONYMOUS.into(),
            ANONYMOUS.into(),
            ANONYMOUS.into(),
            Params::new(),
            None,
        )
    }

    pub fn is_live(&self) -> bool {
        !self.ended.is_cancelled()
            && self
                .expires
                .is_none_or(|expires| SystemTime::now() < expires)
    }

    /// For a revocation, and for an expiry once it is noticed.
    pub fn end(&self) {
        self.ended.cancel();
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}
