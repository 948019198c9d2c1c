//! The policy's settings for requests that need a person's approval.

use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;

#[derive(Clone, Debug, PartialEq)]
pub struct Approvals {
    /// How long a client is kept waiting before it is told to retry.
    pub hold: Duration,
    /// How long until an unanswered approval counts as rejected.
    pub expire: Duration,
    pub webhook: Option<Webhook>,
}

impl Default for Approvals {
    fn default() -> Self {
        Self {
            hold: Duration::from_secs(50),
            expire: Duration::from_secs(30 * 60),
            webhook: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Webhook {
    /// The name of the secret that holds the URL.
    pub url: Arc<str>,
    pub format: WebhookFormat,
    /// The name of the secret that signs each message.
    pub secret: Option<Arc<str>>,
    /// Trusted beside the system's roots.
    pub roots: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WebhookFormat {
    Plain,
    Slack,
}
