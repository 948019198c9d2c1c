//! A secret's value as requests use it.

use std::time::SystemTime;

use anyhow::bail;
use http::HeaderValue;
use tokio::sync::Notify;

use super::grant::Grant;
use crate::common::secret::Secret;
use crate::scan::mask;
use crate::secrets::sigv4::Keys;

pub struct Lease {
    pub value: Secret,
    pub keys: Option<Keys>,
    /// Only for a secret that a service sends as it is.
    pub headers: Option<Headers>,
    pub usable: SystemTime,
    pub ends: Option<SystemTime>,
    /// Told when the value was turned down, as by an origin's 401.
    pub rejected: Notify,
}

/// The value alone and after `Bearer`, made once rather than for each request.
pub struct Headers {
    pub plain: HeaderValue,
    pub bearer: HeaderValue,
}

impl Lease {
    /// What is `sent` to origins must fit a header and be maskable. A private key need not.
    pub fn new(grant: &Grant, sent: bool) -> anyhow::Result<Self> {
        if sent {
            grant.echoes().iter().try_for_each(check)?;
        }
        let as_is = sent && grant.keys.is_none();
        Ok(Self {
            value: grant.value.clone(),
            keys: grant.keys.clone(),
            headers: as_is.then(|| Headers::new(&grant.value)).transpose()?,
            usable: grant.term.usable,
            ends: grant.term.ends,
            rejected: Notify::new(),
        })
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

/// A header value that is kept out of HTTP/2's compression tables and out of debug output.
pub fn sensitive(text: String) -> Result<HeaderValue, http::header::InvalidHeaderValue> {
    let mut value = HeaderValue::try_from(text)?;
    value.set_sensitive(true);
    Ok(value)
}
