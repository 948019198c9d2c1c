//! A secret's value, with the time for which it may be used.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use http::HeaderValue;

use crate::mask;
use crate::secret::Secret;

pub struct Lease {
    pub value: Secret,
    /// The value as a header, alone and after `Bearer`, made once rather than for each request.
    pub plain: HeaderValue,
    pub bearer: HeaderValue,
    pub refresh: Instant,
    pub expires: Instant,
}

impl Lease {
    /// Space around the value is an editor's, never part of a key.
    pub fn new(text: &str, refresh: Duration, life: Duration) -> anyhow::Result<Self> {
        let text = text.trim();
        ensure!(!text.is_empty(), "it is empty");
        ensure!(
            !text.contains(char::is_control),
            "it holds a line break or another control character; a key is one line"
        );
        let value = Secret::new(text);
        if let Some(why) = mask::unmaskable(&value) {
            bail!("it could not be masked in replies: {why}");
        }
        let now = Instant::now();
        Ok(Self {
            plain: sensitive(text.into())?,
            bearer: sensitive(format!("Bearer {text}"))?,
            value,
            refresh: now + refresh,
            expires: now + life,
        })
    }

    pub fn is_live(&self) -> bool {
        Instant::now() < self.expires
    }
}

/// A header value that is kept out of HTTP/2's compression tables and out of debug output.
pub fn sensitive(text: String) -> Result<HeaderValue, http::header::InvalidHeaderValue> {
    let mut value = HeaderValue::try_from(text)?;
    value.set_sensitive(true);
    Ok(value)
}
