//! Signs the gateway's calls to a webhook or a decider.

use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;

use crate::common::Secret;

pub const HEADER: &str = "keystile-signature";

/// The time is signed too, so that a receiver can refuse a replay.
#[expect(clippy::disallowed_methods, reason = "to sign with it")]
pub fn sign(key: &Secret, body: &str) -> String {
    let time = SystemTime::now().duration_since(UNIX_EPOCH);
    let time = time.unwrap_or_default().as_secs();
    let key = hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes());
    let tag = hex::encode(hmac::sign(&key, format!("{time}.{body}").as_bytes()));
    format!("t={time},v1={tag}")
}
