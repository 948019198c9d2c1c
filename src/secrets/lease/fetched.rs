//! A secret as its source returns it: the value, and how long it is valid.
//!
//! Times use the wall clock, which unlike the monotonic clock keeps running while a laptop sleeps.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::fields::LeaseFields;
use super::gate::TokenGate;
use crate::common::Secret;

/// Stands for no expiry, and is small enough to add to any time.
pub const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const MAX_MARGIN: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct FetchedSecret {
    pub fields: LeaseFields,
    pub validity: Validity,
    /// The token or id that the source needs to revoke the value, if it can be revoked.
    pub revocation_handle: Option<Secret>,
    /// The source's id for the lease. It is not secret.
    pub lease_id: Option<String>,
    pub renewal: Option<RenewalParams>,
    /// Present for an access token that processes share.
    pub gate: Option<Arc<TokenGate>>,
}

#[derive(Clone)]
pub struct RenewalParams {
    /// The lifetime that was first granted. Each renewal asks for it again.
    pub lifetime: Duration,
    /// The Vault token that created the lease. The lease expires with it.
    pub token: Secret,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Validity {
    pub refresh_at: SystemTime,
    /// The value is not sent after this time.
    pub usable_until: SystemTime,
    /// The expiry that the source stated, if any.
    pub expires_at: Option<SystemTime>,
}

impl FetchedSecret {
    pub fn new(fields: impl Into<LeaseFields>, validity: Validity) -> Self {
        Self {
            fields: fields.into(),
            validity,
            revocation_handle: None,
            lease_id: None,
            renewal: None,
            gate: None,
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.fields == other.fields && self.lease_id == other.lease_id
    }
}

impl Validity {
    /// A lifetime that the source stated, counted from the time of the request. The last part goes
    /// unused, so that no request reaches the origin just after the expiry.
    pub fn from_lifetime(requested_at: SystemTime, lifetime: Duration) -> Self {
        let lifetime = lifetime.min(FOREVER);
        Self {
            refresh_at: requested_at + lifetime.mul_f64(0.6 + fastrand::f64() / 10.0),
            usable_until: requested_at + (lifetime - MAX_MARGIN.min(lifetime / 10)),
            expires_at: Some(requested_at + lifetime),
        }
    }

    pub fn until(ends: SystemTime) -> Self {
        Self::from_lifetime(SystemTime::now(), time_until(ends))
    }

    /// For a value with no stated expiry, which is trusted for `ttl` after each read.
    pub fn from_ttl(ttl: Duration) -> Self {
        Self::polled(ttl.mul_f64(0.4 + fastrand::f64() / 10.0), ttl)
    }

    pub fn polled(every: Duration, trusted: Duration) -> Self {
        let now = SystemTime::now();
        Self {
            refresh_at: now + every,
            usable_until: now + trusted,
            expires_at: None,
        }
    }

    /// Makes sure that the value is refreshed before `limit`, and not used after it.
    pub fn capped_at(mut self, limit: SystemTime) -> Self {
        if limit < self.usable_until {
            self.usable_until = limit;
            self.refresh_at = self.refresh_at.min(Self::until(limit).refresh_at);
        }
        self
    }
}

pub fn time_until(until: SystemTime) -> Duration {
    until.duration_since(SystemTime::now()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refresh_comes_before_the_last_use_and_that_before_the_expiry() {
        let now = SystemTime::now();
        for seconds in [1, 5, 3600, u64::MAX] {
            let validity = Validity::from_lifetime(now, Duration::from_secs(seconds));
            assert!(now < validity.refresh_at && validity.refresh_at < validity.usable_until);
            assert!(validity.usable_until < validity.expires_at.unwrap());
        }
    }

    #[test]
    fn a_limit_shortens_the_use_but_not_the_time_for_masking() {
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        let validity = Validity::from_lifetime(now, hour * 24).capped_at(now + hour);
        assert!(validity.refresh_at < validity.usable_until);
        assert_eq!(validity.usable_until, now + hour);
        assert_eq!(validity.expires_at, Some(now + hour * 24));
    }
}
