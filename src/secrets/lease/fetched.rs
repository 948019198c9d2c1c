//! A secret as its source returns it: the value, and how long it is valid.
//!
//! Times use the wall clock, which unlike the monotonic clock keeps running while a laptop sleeps.

use std::time::{Duration, SystemTime};

use super::fields::LeaseFields;
use crate::common::secret::Secret;

/// Stands for no expiry, and is small enough to add to any time.
pub const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const MAX_MARGIN: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Grant {
    pub fields: LeaseFields,
    pub term: Term,
    /// The token or id that the source needs to revoke the value, if it can be revoked.
    pub handle: Option<Secret>,
    /// The source's id for the lease. It is not secret.
    pub id: Option<String>,
    pub renewal: Option<Renewal>,
}

#[derive(Clone)]
pub struct Renewal {
    /// The lifetime that was first granted. Each renewal asks for it again.
    pub life: Duration,
    /// The Vault token that created the lease. The lease expires with it.
    pub token: Secret,
}

#[derive(Clone, Copy)]
pub struct Term {
    pub refresh: SystemTime,
    /// The value is not sent after this time.
    pub usable: SystemTime,
    /// The expiry that the source stated, if any.
    pub ends: Option<SystemTime>,
}

impl Grant {
    pub fn new(fields: impl Into<LeaseFields>, term: Term) -> Self {
        Self {
            fields: fields.into(),
            term,
            handle: None,
            id: None,
            renewal: None,
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.fields == other.fields && self.id == other.id
    }
}

impl Term {
    /// A lifetime that the source stated, counted from the time of the request. The last part goes
    /// unused, so that no request reaches the origin just after the expiry.
    pub fn stated(asked: SystemTime, life: Duration) -> Self {
        let life = life.min(FOREVER);
        Self {
            refresh: asked + life.mul_f64(0.6 + fastrand::f64() / 10.0),
            usable: asked + (life - MAX_MARGIN.min(life / 10)),
            ends: Some(asked + life),
        }
    }

    pub fn ending(ends: SystemTime) -> Self {
        Self::stated(SystemTime::now(), left(ends))
    }

    /// For a value with no stated expiry, which is trusted for `ttl` after each read.
    pub fn assumed(ttl: Duration) -> Self {
        Self::polled(ttl.mul_f64(0.4 + fastrand::f64() / 10.0), ttl)
    }

    pub fn polled(every: Duration, trusted: Duration) -> Self {
        let now = SystemTime::now();
        Self {
            refresh: now + every,
            usable: now + trusted,
            ends: None,
        }
    }

    /// Makes sure that the value is refreshed before `limit`, and not used after it.
    pub fn at_most(mut self, limit: SystemTime) -> Self {
        if limit < self.usable {
            self.usable = limit;
            self.refresh = self.refresh.min(Self::ending(limit).refresh);
        }
        self
    }
}

pub fn left(until: SystemTime) -> Duration {
    until.duration_since(SystemTime::now()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refresh_comes_before_the_last_use_and_that_before_the_end() {
        let now = SystemTime::now();
        for seconds in [1, 5, 3600, u64::MAX] {
            let term = Term::stated(now, Duration::from_secs(seconds));
            assert!(now < term.refresh && term.refresh < term.usable);
            assert!(term.usable < term.ends.unwrap());
        }
    }

    #[test]
    fn a_limit_shortens_the_use_but_not_the_time_for_masking() {
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        let term = Term::stated(now, hour * 24).at_most(now + hour);
        assert!(term.refresh < term.usable);
        assert_eq!(
            (term.usable, term.ends),
            (now + hour, Some(now + hour * 24))
        );
    }
}
