//! The requests found in an audit log, grouped by origin and escaped for use in a policy.

use std::collections::{BTreeMap, BTreeSet};

use http::HeaderMap;

use super::literal::{self, INEXPRESSIBLE};
use super::paths;
use crate::common::{ANONYMOUS, Host, Params, Scheme};
use crate::config::{DryRun, DryRunOutcome};
use crate::policy::{Caller, HostPattern, MatchMode, NamePattern, Policy, RequestPattern};
use crate::telemetry::audit::reader::ParsedRecord;

pub const REFUSED: &str = "refused at the time";

/// The cap on patterns for one origin. At twice this number, siblings are merged to make room.
const MAX_PATTERNS: usize = 1000;
/// This many paths that differ in only one segment are merged into a wildcard.
const MIN_SIBLINGS: usize = 8;
/// Siblings are looked for this deep.
const MAX_DEPTH: usize = 16;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObservedRequest {
    /// Printable ASCII, in which only the learner adds wildcards. Empty for a tunnel.
    pub path: String,
    pub method: String,
    pub websocket: bool,
}

/// One scheme, host and port.
pub struct ObservedOrigin {
    pub origin: HostPattern,
    /// The service of the existing policy that already lists this origin.
    pub listed_by: Option<String>,
    pub patterns: RequestPatterns,
    /// The names of secrets seen, up to the request that shows there to be several.
    pub secrets: BTreeSet<String>,
    /// The existing policy has conditions on this host, which a wildcard could bypass.
    pub is_literal: bool,
    /// Merging siblings freed too little room, so no more patterns are added.
    is_full: bool,
}

/// Requests by their pattern.
pub type RequestPatterns = BTreeMap<ObservedRequest, PatternStats>;

pub struct PatternStats {
    pub example: ObservedRequest,
    pub count: u64,
    pub always_had_secret: bool,
}

impl ObservedRequest {
    /// The error is why the record is not learned from.
    pub fn from_record(record: &ParsedRecord) -> Result<(HostPattern, Self), &'static str> {
        // The address guard and the leak guard refuse after the verdict.
        let was_stopped = matches!(record.error(), Some("private_address" | "leak_detected"));
        match record.verdict.as_deref() {
            _ if !record.was_forwarded() || was_stopped => return Err(REFUSED),
            _ if record.push_id.is_some() => {
                return Err("sent by the gateway itself, to prove a push");
            }
            Some("allow" | "observe") => {}
            _ => return Err("let out by an approval, which is no standing permission"),
        }
        let method = literal::method(record.method.as_deref().ok_or(INEXPRESSIBLE)?)?.to_owned();
        let (scheme, path) = match method.as_str() {
            "CONNECT" => ("https", String::new()),
            _ => (
                record.scheme.as_deref().unwrap_or("https"),
                literal::path(record.path.as_deref().ok_or(INEXPRESSIBLE)?)?,
            ),
        };
        let host =
            Host::parse(record.host.as_deref().ok_or(INEXPRESSIBLE)?).map_err(|_| INEXPRESSIBLE)?;
        let origin = HostPattern {
            scheme: Scheme::parse(scheme).map_err(|_| INEXPRESSIBLE)?,
            names: NamePattern::Exact(host),
            port: record.port.filter(|&port| port != 0).ok_or(INEXPRESSIBLE)?,
        };
        let status = record.response.as_ref().and_then(|end| end.status);
        let request = Self {
            path,
            websocket: method == "GET" && status == Some(101),
            method,
        };
        Ok((origin, request))
    }

    pub fn new(method: &str, path: &str) -> Self {
        Self {
            path: path.to_owned(),
            method: method.to_owned(),
            websocket: false,
        }
    }

    pub fn is_tunnel(&self) -> bool {
        self.method == "CONNECT"
    }

    /// Whether the request may change something or upload data.
    pub fn is_write(&self) -> bool {
        self.websocket || !["GET", "HEAD", "OPTIONS"].contains(&self.method.as_str())
    }

    /// Checks that both a rule and a test can express the request.
    pub fn check(&self, origin: &HostPattern) -> Result<(), &'static str> {
        let rule = || {
            RequestPattern::parse(
                &format!("{} {}", self.method, self.path),
                MatchMode::EveryReading,
            )
        };
        match self.dry_run(origin) {
            Some(DryRun::Tunnel(..)) => Ok(()),
            Some(DryRun::Request(..)) if rule().is_ok() => Ok(()),
            _ => Err(INEXPRESSIBLE),
        }
    }

    /// The URL as an entry of `tests` writes it.
    pub fn url(&self, origin: &HostPattern) -> String {
        let text = origin.to_string();
        let authority = text.strip_prefix("http://").unwrap_or(&text);
        let scheme = match (origin.scheme, self.websocket) {
            _ if self.is_tunnel() && origin.port == 443 => return format!("{authority}:443"),
            _ if self.is_tunnel() => return text,
            (Scheme::Https, true) => "wss",
            (Scheme::Http, true) => "ws",
            (scheme, false) => scheme.as_str(),
        };
        format!("{scheme}://{authority}{}", self.path)
    }

    /// A stand-in body for requests that git rules inspect, since bodies are not logged.
    pub fn data(&self) -> Option<&'static str> {
        match (self.method.as_str(), paths::git(&self.path)?.1) {
            ("POST", paths::PUSH) => Some("push refs/heads/main"),
            ("POST", paths::LFS) => Some(r#"{"operation":"download"}"#),
            _ => None,
        }
    }

    pub fn dry_run(&self, origin: &HostPattern) -> Option<DryRun> {
        let data = self.data().unwrap_or_default().into();
        DryRun::parse(&self.method, &self.url(origin), HeaderMap::new(), data).ok()
    }

    /// The verdict of a policy that has no roles.
    pub fn judge(&self, origin: &HostPattern, policy: &Policy) -> Option<DryRunOutcome> {
        let params = Params::new();
        let caller = Caller::new(ANONYMOUS, &params);
        Some(self.dry_run(origin)?.judge_as(policy, caller))
    }
}

impl ObservedOrigin {
    pub fn new(origin: HostPattern, listed_by: Option<String>, is_literal: bool) -> Self {
        Self {
            origin,
            listed_by,
            patterns: RequestPatterns::new(),
            secrets: BTreeSet::new(),
            is_literal,
            is_full: false,
        }
    }

    pub fn is_tunnel(&self) -> bool {
        self.patterns.keys().any(ObservedRequest::is_tunnel)
    }

    pub fn merge_siblings(&mut self) {
        if !self.is_literal {
            merge_siblings(&mut self.patterns);
        }
    }

    /// Returns false if the request needs a new pattern and there is no room for one.
    pub fn add(
        &mut self,
        request: ObservedRequest,
        secret: Option<&str>,
        has_room: bool,
    ) -> Result<bool, &'static str> {
        let pattern = ObservedRequest {
            path: match self.is_literal {
                true => request.path.clone(),
                false => paths::without_ids(&request.path),
            },
            ..request.clone()
        };
        if !self.patterns.contains_key(&pattern) {
            if self.is_full || !has_room {
                return Ok(false);
            }
            request.check(&self.origin)?;
        }
        let stats = PatternStats {
            example: request,
            count: 1,
            always_had_secret: secret.is_some(),
        };
        stats.add_to(&mut self.patterns, pattern);
        if self.secrets.len() < 2 {
            let names = secret.into_iter().flat_map(|label| label.split(','));
            self.secrets.extend(names.take(16).map(str::to_owned));
        }
        if !self.is_full && self.patterns.len() >= 2 * MAX_PATTERNS {
            self.merge_siblings();
            self.is_full = self.patterns.len() > MAX_PATTERNS;
        }
        Ok(true)
    }
}

impl PatternStats {
    pub fn add_to(self, patterns: &mut RequestPatterns, pattern: ObservedRequest) {
        match patterns.get_mut(&pattern) {
            Some(stats) => {
                stats.count += self.count;
                stats.always_had_secret &= self.always_had_secret;
            }
            None => drop(patterns.insert(pattern, self)),
        }
    }
}

/// Merges paths that were only read and differ in one segment. The first segment is
/// never merged, since that would open the whole host.
fn merge_siblings(patterns: &mut RequestPatterns) {
    loop {
        let before = patterns.len();
        let depths = patterns.keys().map(|stats| stats.path.matches('/').count());
        for depth in (2..=depths.max().unwrap_or(0).min(MAX_DEPTH)).rev() {
            merge_at(patterns, depth);
        }
        if patterns.len() == before {
            return;
        }
    }
}

fn merge_at(patterns: &mut RequestPatterns, depth: usize) {
    let mut families = BTreeMap::<ObservedRequest, Vec<ObservedRequest>>::new();
    let can_merge = |request: &&ObservedRequest| {
        !request.is_write() && !paths::must_stay_literal(&request.path)
    };
    for request in patterns.keys().filter(can_merge) {
        let mut segments: Vec<_> = request.path.split('/').collect();
        if let Some(segment) = segments.get_mut(depth) {
            *segment = "*";
            let pattern = ObservedRequest::new(&request.method, &segments.join("/"));
            families.entry(pattern).or_default().push(request.clone());
        }
    }
    for (pattern, members) in families {
        if members.len() >= MIN_SIBLINGS || members.contains(&pattern) {
            for member in members {
                if let Some(stats) = patterns.remove(&member) {
                    stats.add_to(patterns, pattern.clone());
                }
            }
        }
    }
}
