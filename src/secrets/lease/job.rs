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
    /// A service sends it to origins.
    pub sent: bool,
    /// A role takes it as a token, so a change must be seen soon.
    pub is_login: bool,
    pub masks: Arc<Masks>,
    pub leases: Arc<Leases>,
    /// What a shutdown waits for.
    pub tasks: TaskTracker,
}
