//! The settings that all refresh tasks of one secret share.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::TaskTracker;

use super::manager::LeaseManager;
use super::masks::MaskSet;
use super::source::SecretSource;

pub struct RefreshConfig {
    pub name: Arc<str>,
    pub source: Box<dyn SecretSource>,
    pub ttl: Option<Duration>,
    /// Whether a service sends this secret to origins.
    pub is_injected: bool,
    /// Whether a role uses this secret as its login token, so that a change must be seen soon.
    pub is_login_token: bool,
    pub masks: Arc<MaskSet>,
    pub leases: Arc<LeaseManager>,
    /// A shutdown waits for these tasks.
    pub tasks: TaskTracker,
}
