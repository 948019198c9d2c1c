//! Requests that an agent makes and can do without. They are judged like any other.

use super::{Match, RequestPattern};
use crate::target::Host;

#[derive(Debug)]
pub struct Quiet {
    pub host: Host,
    pub request: RequestPattern,
}

impl Quiet {
    /// From `HOST/PATH-PATTERN`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (host, path) = text.split_once('/').ok_or("expected HOST/PATH")?;
        Ok(Self {
            host: Host::parse(host).map_err(|why| why.to_string())?,
            request: RequestPattern::parse(&format!("ANY /{path}"), Match::Surely)?,
        })
    }
}
