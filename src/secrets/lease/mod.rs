//! Leases: fetched values of secrets, each valid for a limited time.
//!
//! Requests read the current `Lease` from a `LeaseSlot`, which a `RefreshTask` fills from a
//! `SecretSource`. The `LeaseManager` holds what all leases share for the life of the process.

mod config;
mod fetched;
mod fields;
mod manager;
mod masks;
mod refresh;
mod seal;
mod slot;
mod source;
mod store;
mod telemetry;
mod tracked;

use std::time::SystemTime;

use anyhow::bail;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{HeaderValue, InvalidHeaderValue};
use tokio::sync::Notify;

pub use config::Job;
pub use fetched::{FOREVER, Grant, Renewal, Term, left};
pub use fields::{FieldMasking, LeaseField, LeaseFields};
pub use manager::Leases;
pub use masks::{Digest, Masks, digest_of};
pub use refresh::{MISSING_TARGET, keep};
pub use seal::Seal;
pub use slot::{Cause, Slot, SlotSummary};
pub use source::{ActiveSecrets, Answer, Issuer, Kind};
pub use telemetry::VAULT_TOKEN;

use crate::common::secret::Secret;
use crate::scan::mask;

pub struct Lease {
    pub fields: LeaseFields,
    /// Present only for a single value that a service injects.
    pub headers: Option<Headers>,
    pub usable: SystemTime,
    pub ends: Option<SystemTime>,
    /// Notified when the value was rejected, for example by an origin's 401.
    pub rejected: Notify,
}

/// Header values for the secret alone and after `Bearer`, built once and not for each request.
pub struct Headers {
    pub plain: HeaderValue,
    pub bearer: HeaderValue,
}

impl Lease {
    /// An injected secret must fit in a header and be maskable. A private key need not.
    pub fn new(grant: &Grant, sent: bool) -> anyhow::Result<Self> {
        if sent {
            grant.fields.values_to_mask().iter().try_for_each(check)?;
        }
        let as_is = sent && grant.fields.is_single();
        let value = grant.fields.primary_value();
        Ok(Self {
            fields: grant.fields.clone(),
            headers: as_is.then(|| Headers::new(value)).transpose()?,
            usable: grant.term.usable,
            ends: grant.term.ends,
            rejected: Notify::new(),
        })
    }

    pub fn value(&self) -> &Secret {
        self.fields.primary_value()
    }

    pub fn is_live(&self) -> bool {
        SystemTime::now() < self.usable
    }
}

#[expect(clippy::disallowed_methods, reason = "checked before it is sent")]
fn check(value: &Secret) -> anyhow::Result<()> {
    if value.expose().contains(char::is_control) {
        bail!("it holds a line break or another control character; a key is one line");
    }
    if let Some(why) = mask::unmaskable(value) {
        bail!("it could not be masked in replies: {why}");
    }
    Ok(())
}

impl Headers {
    #[expect(clippy::disallowed_methods, reason = "to be injected")]
    fn new(value: &Secret) -> anyhow::Result<Self> {
        let text = value.expose();
        Ok(Self {
            plain: sensitive(text.into())?,
            bearer: sensitive(format!("Bearer {text}"))?,
        })
    }
}

pub fn basic_auth(user: &str, password: &str) -> Result<HeaderValue, InvalidHeaderValue> {
    let pair = BASE64_STANDARD.encode(format!("{user}:{password}"));
    sensitive(format!("Basic {pair}"))
}

/// A header value that is kept out of HTTP/2's compression tables and out of debug output.
pub fn sensitive(text: String) -> Result<HeaderValue, InvalidHeaderValue> {
    let mut value = HeaderValue::try_from(text)?;
    value.set_sensitive(true);
    Ok(value)
}
