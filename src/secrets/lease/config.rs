//! The settings that all refresh tasks of one secret share.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::TaskTracker;

use super::manager::Leases;
use super::masks::Masks;
use super::source::Issuer;

pub struct Job {
    pub name: Arc<str>,
    pub issuer: Box<dyn Issuer>,
    pub ttl: Option<Duration>,
    /// Whether a service sends this secret to origins.
    pub sent: bool,
    /// Whether a role uses this secret as its login token, so that a change must be seen soon.
    pub is_login: bool,
    pub masks: Arc<Masks>,
    pub leases: Arc<Leases>,
    /// A shutdown waits for these tasks.
    pub tasks: TaskTracker,
}
