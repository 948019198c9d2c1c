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

/// An operator's own names for a sandbox, by which to list, revoke and search.
pub type Labels = BTreeMap<String, String>;

/// Leases are keyed by `id`, which no client can choose, and budgets by [`Self::family_id`].
#[derive(Debug)]
pub struct Sandbox {
    pub id: Arc<str>,
    pub name: Arc<str>,
    pub role: Arc<str>,
    pub params: Params,
    pub expires: Option<SystemTime>,
    /// The sandbox's own limits, which apply in addition to the policy's.
    pub limits: Vec<Arc<Limit>>,
    pub labels: Labels,
    parent: Option<Arc<Self>>,
    /// The parent's first.
    ancestor_roles: Vec<Arc<str>>,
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
            labels: Labels::new(),
            parent: None,
            ancestor_roles: Vec::new(),
            ended: CancellationToken::new(),
        }
    }

    pub fn anonymous() -> Self {
        let name = || ANONYMOUS.into();
        Self::new(name(), name(), name(), Params::new(), None)
    }

    /// The child ends when `parent` does.
    pub fn child_of(self, parent: &Arc<Self>) -> Self {
        Self {
            ancestor_roles: [std::slice::from_ref(&parent.role), &parent.ancestor_roles].concat(),
            ended: parent.ended.child_token(),
            parent: Some(parent.clone()),
            ..self
        }
    }

    pub fn parent(&self) -> Option<&Arc<Self>> {
        self.parent.as_ref()
    }

    pub fn ancestor_roles(&self) -> &[Arc<str>] {
        &self.ancestor_roles
    }

    /// The first ancestor, or the sandbox itself if it is nobody's child.
    pub fn root(&self) -> &Self {
        self.parent.as_ref().map_or(self, |parent| parent.root())
    }

    /// What a sandbox shares with its ancestors and descendants is keyed by this.
    pub fn family_id(&self) -> &Arc<str> {
        &self.root().id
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
