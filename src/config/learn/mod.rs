//! Drafts a policy from audit records. An agent chose their hosts and paths, so no logged text may
//! act as a pattern or as YAML. The draft is loaded and tested before it is shown.

mod coverage;
mod draft;
pub mod literal;
mod observed;
mod paths;
mod presets;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Context;

use crate::config::{Config, PolicySource};
use crate::policy::{NamePattern, Policy};
use crate::protocols::postgres;
use crate::telemetry::audit::reader::ParsedRecord;
use coverage::PolicyCoverage;
use observed::{ObservedOrigin, ObservedRequest};

const MAX_ORIGINS: usize = 1000;
/// The cap on request patterns over all origins, which keeps a draft within a policy's size limit.
const MAX_PATTERNS: usize = 10_000;

pub struct Learner<'a> {
    policy: Option<&'a Policy>,
    /// Keyed by origin, and by whether it is a tunnel.
    origins: BTreeMap<(String, bool), ObservedOrigin>,
    pattern_count: usize,
    left_out: LeftOut,
}

/// How many requests the draft does not allow, for each reason.
#[derive(Default)]
struct LeftOut(BTreeMap<&'static str, u64>);

impl<'a> Learner<'a> {
    /// With a policy, only requests that it does not cover are learned.
    pub fn new(policy: Option<&'a Policy>) -> Self {
        Self {
            policy,
            origins: BTreeMap::new(),
            pattern_count: 0,
            left_out: LeftOut::default(),
        }
    }

    pub fn add(&mut self, record: &ParsedRecord) {
        match record.event.as_str() {
            "request" => (self.learn(record)).unwrap_or_else(|why| self.left_out.add(why, 1)),
            "refusals" => self.left_out.add(observed::REFUSED, record.count),
            _ => {}
        }
    }

    pub fn draft(self) -> anyhow::Result<String> {
        let origins = self.origins.into_values().collect();
        draft::write(origins, self.policy, self.left_out)
    }

    fn learn(&mut self, record: &ParsedRecord) -> Result<(), &'static str> {
        const TOO_MANY: &str =
            "past the limits on different hosts and paths; learn from less at a time";
        // Only a `postgres` service lets a session out, and a tunnel must not take its place.
        if record.was_forwarded() && record.scheme.as_deref() == Some(postgres::SCHEME) {
            return Err("PostgreSQL sessions, whose service is written by hand");
        }
        let (origin, request) = ObservedRequest::from_record(record)?;
        let coverage = |policy| coverage::check(policy, record, &origin, &request);
        let listed_by = match self.policy.map(coverage) {
            Some(PolicyCoverage::Covered) => return Ok(()),
            Some(PolicyCoverage::Excluded(why)) => return Err(why),
            Some(PolicyCoverage::Missing { listed_by }) => listed_by,
            None => None,
        };
        let key = (origin.to_string(), request.is_tunnel());
        if !self.origins.contains_key(&key) {
            if self.origins.len() >= MAX_ORIGINS {
                return Err(TOO_MANY);
            }
            request.check(&origin)?;
        }
        let observed = (self.origins.entry(key)).or_insert_with(|| {
            let is_literal = match (self.policy, &origin.names) {
                (Some(policy), NamePattern::Exact(host)) => policy.has_conditions_on(host),
                _ => false,
            };
            ObservedOrigin::new(origin, listed_by, is_literal)
        });
        self.pattern_count -= observed.patterns.len();
        // An origin's first request is always kept, so that a busy origin cannot crowd out others.
        let has_room = observed.patterns.is_empty()
            || self.pattern_count + observed.patterns.len() < MAX_PATTERNS;
        let added = observed.add(request, record.secret.as_deref(), has_room);
        self.pattern_count += observed.patterns.len();
        added?.then_some(()).ok_or(TOO_MANY)
    }
}

impl LeftOut {
    fn add(&mut self, why: &'static str, count: u64) {
        let sum = self.0.entry(why).or_default();
        *sum = sum.saturating_add(count);
    }
}

/// Loads a policy's text as `check` would.
fn load(text: &str) -> anyhow::Result<Config> {
    let mut file = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
    file.write_all(text.as_bytes())?;
    let source = PolicySource::of_file(file.path());
    source.load().context("the draft is not a valid policy")
}
