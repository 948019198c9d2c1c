//! Leases: fetched values of secrets, each valid for a limited time.
//!
//! Requests read the current `Lease` from a `LeaseSlot`, which a `RefreshTask` fills from a
//! `SecretSource`. The `LeaseManager` holds what all leases share for the life of the process.

mod dependencies;
mod fetched;
mod fields;
mod gate;
mod lineage;
mod manager;
mod masks;
mod refresh;
mod schemes;
mod seal;
mod shared;
mod slot;
mod source;
mod store;
mod telemetry;
mod tracked;
mod unset;

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::bail;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{HeaderValue, InvalidHeaderValue};
use tokio::sync::Notify;

pub use dependencies::{Dependency, FetchContext, SourceDependencies};
pub use fetched::{FOREVER, FetchedSecret, RenewalParams, Validity, time_until};
pub use fields::{FieldMasking, FieldUse, LeaseField, LeaseFields};
pub use lineage::LeaseSession;
pub use manager::{LeaseManager, RefreshConfig};
pub use masks::{MaskSet, SecretDigest, digest_of};
pub use refresh::{MISSING_TARGET, spawn_refresh};
pub use seal::SealingKey;
pub use shared::{
    AccessTokenRecord, MAX_SUPPLIED_BYTES, SharedToken, SharedTokens, grant_id, merge_access_tokens,
};
pub use slot::{FetchFailure, LeaseSlot, SlotSummary};
pub use source::{ActiveSecrets, SecretSource, SourceFuture, SourceKind};
pub use store::LeaseStore;
pub use telemetry::VAULT_TOKEN;
pub use unset::SecretUnset;

use crate::common::Secret;
use crate::scan::mask;
use gate::{InFlightGuard, TokenGate};
use lineage::Lineage;

#[derive(Clone)]
pub struct Lease {
    pub fields: LeaseFields,
    /// Present only for a single value that a service injects.
    pub headers: Option<PrebuiltHeaders>,
    pub usable_until: SystemTime,
    pub expires_at: Option<SystemTime>,
    /// Notified when the value was rejected, for example by an origin's 401.
    pub rejected: Arc<Notify>,
    pub lineage: Lineage,
    /// Present for an access token that processes share.
    gate: Option<Arc<TokenGate>>,
    /// Set in one request's copy of a lease with a gate.
    _in_flight: Option<Arc<InFlightGuard>>,
}

/// Header values for the secret alone and after `Bearer`, built once and not for each request.
#[derive(Clone)]
pub struct PrebuiltHeaders {
    pub plain: HeaderValue,
    pub bearer: HeaderValue,
}

impl Lease {
    /// An injected secret must fit in a header and be maskable. A private key need not.
    fn new(fetched: &FetchedSecret, is_injected: bool, lineage: Lineage) -> anyhow::Result<Self> {
        if is_injected {
            let values = fetched.fields.sent_values();
            values.iter().try_for_each(ensure_injectable)?;
        }
        lineage.set_expiry(fetched.validity.expires_at);
        let as_is = is_injected && fetched.fields.is_single();
        let value = fetched.fields.primary_value();
        Ok(Self {
            fields: fetched.fields.clone(),
            headers: as_is.then(|| PrebuiltHeaders::new(value)).transpose()?,
            usable_until: fetched.validity.usable_until,
            expires_at: fetched.validity.expires_at,
            rejected: Arc::default(),
            lineage,
            gate: fetched.gate.clone(),
            _in_flight: None,
        })
    }

    pub fn value(&self) -> &Secret {
        self.fields.primary_value()
    }

    pub fn is_live(&self) -> bool {
        SystemTime::now() < self.usable_until && !self.lineage.is_orphaned() && !self.is_replaced()
    }

    /// Whether another process or secret has replaced this shared token.
    fn is_replaced(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.is_replaced())
    }

    /// Waits while the gate is paused. The result counts as in flight until it is dropped.
    async fn pass_gate(self: Arc<Self>) -> Option<Arc<Self>> {
        let Some(gate) = &self.gate else {
            return Some(self);
        };
        let lease = Self {
            _in_flight: Some(Arc::new(gate.enter().await?)),
            ..Self::clone(&self)
        };
        lease.is_live().then(|| Arc::new(lease))
    }
}

#[expect(clippy::disallowed_methods, reason = "checked before it is sent")]
pub fn ensure_injectable(value: &Secret) -> anyhow::Result<()> {
    if value.expose().contains(char::is_control) {
        bail!("it holds a line break or another control character; a key is one line");
    }
    if let Some(why) = mask::why_unmaskable(value) {
        bail!("it could not be masked in replies: {why}");
    }
    Ok(())
}

impl PrebuiltHeaders {
    #[expect(clippy::disallowed_methods, reason = "to be injected")]
    fn new(value: &Secret) -> anyhow::Result<Self> {
        let text = value.expose();
        Ok(Self {
            plain: sensitive_header(text.into())?,
            bearer: sensitive_header(format!("Bearer {text}"))?,
        })
    }
}

pub fn basic_auth(user: &str, password: &str) -> Result<HeaderValue, InvalidHeaderValue> {
    let pair = BASE64_STANDARD.encode(format!("{user}:{password}"));
    sensitive_header(format!("Basic {pair}"))
}

/// A header value that is kept out of HTTP/2's compression tables and out of debug output.
pub fn sensitive_header(text: String) -> Result<HeaderValue, InvalidHeaderValue> {
    let mut value = HeaderValue::try_from(text)?;
    value.set_sensitive(true);
    Ok(value)
}
