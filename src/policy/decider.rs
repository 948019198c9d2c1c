//! A service of the operator's that must agree to the requests of the rules that name it.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use rustls::pki_types::CertificateDer;

use super::request::{Caller, RequestFacts};
use crate::common::{Params, Refusal, Target};

#[derive(Debug, PartialEq)]
pub struct Decider {
    pub name: Arc<str>,
    /// The name of the secret that holds the URL.
    pub url: Arc<str>,
    /// The name of the secret that signs each call.
    pub secret: Arc<str>,
    pub timeout: Duration,
    pub sends_query: bool,
    pub sends_body: bool,
    /// Trusted beside the system's roots.
    pub roots: Vec<CertificateDer<'static>>,
}

impl Decider {
    /// The decoded path. A decider is shown one method and one path, so a request that an origin
    /// could take for another is refused.
    pub fn only_path<'a>(target: &'a Target, headers: &HeaderMap) -> Result<&'a str, Refusal> {
        let params = Params::new();
        let facts = RequestFacts::new(Caller::new("", &params), target, headers)?;
        let mut readings = target.readings();
        match (readings.next(), readings.next()) {
            (Some((path, _)), None) if !facts.overrides_method() => Ok(path),
            _ => Err(Refusal::AmbiguousPath(
                "a decider must judge it, so it needs a plain path and no method override".into(),
            )),
        }
    }
    /// What refusals and the audit log give as the rule when it refuses.
    pub fn rule_name(&self) -> String {
        format!("decide:{}", self.name)
    }
}
