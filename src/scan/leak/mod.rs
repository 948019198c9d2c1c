//! Looks for secrets in what a sandbox sends out. `docs/leak-guard.md` has the rules.
//!
//! `key_formats` and `search` find keys in plain bytes; `compressed`, `pack` and `websocket` decode
//! their input; `stream` decides which bytes may be sent; `body` applies that to an upload.

mod aws_chunks;
mod body;
mod compressed;
mod key_formats;
mod pack;
mod search;
mod stream;
#[cfg(test)]
mod tests;
mod websocket;

use std::sync::Arc;

use http::HeaderMap;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;

pub use body::LeakCheckedBody;
pub use stream::LeakCheckedStream;

use crate::common::Target;
use crate::scan::ScanError;
use crate::scan::mask::Masker;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Audit what is found, and send the request all the same.
    Record,
    /// Stop the request before the matching bytes leave.
    Refuse,
}

/// A finding names the kind of leak, and never holds the value.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum LeakFinding {
    #[error("it holds a value that must not leave the sandbox, of the kind `{0}`")]
    Leak(&'static str),
    #[error("it cannot be searched for secrets: {0}")]
    Unreadable(&'static str),
    #[error("too many compressed streams are being decoded at once")]
    NoMemory,
}

const UNKNOWN_CODING: LeakFinding = LeakFinding::Unreadable(
    "its Content-Encoding is not just one of gzip, deflate, br and zstd; use one of those, or none",
);

impl LeakFinding {
    /// `secret`, `canary`, a key format's name, or `unreadable`.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Leak(kind) => kind,
            Self::Unreadable(_) | Self::NoMemory => "unreadable",
        }
    }
}

impl From<ScanError> for LeakFinding {
    fn from(error: ScanError) -> Self {
        match error {
            ScanError::Unreadable(why) => Self::Unreadable(why),
            ScanError::UnknownCoding(_) => UNKNOWN_CODING,
            ScanError::NoMemory => Self::NoMemory,
            ScanError::Body(_) | ScanError::Echo => Self::Unreadable("it broke off"),
        }
    }
}

/// The values to look for, besides the well-known key formats.
pub struct LeakGuard {
    pub secrets: Masker,
    pub canaries: Masker,
    /// Placeholders are never a leak, even if they match a key format.
    pub placeholders: Vec<String>,
}

impl LeakGuard {
    /// Searches a short, complete text. Secrets match in any case, since hosts are lowercased.
    fn search_complete(&self, bytes: &[u8], found: &mut Vec<&'static str>) {
        found.extend(self.secrets.finds_secret(bytes).then_some("secret"));
        found.extend(self.canaries.finds_secret(bytes).then_some("canary"));
        let padded = [&key_formats::START_PADDING, bytes].concat();
        key_formats::find(&padded, &self.placeholders, found);
    }
}

/// Checks one request for leaks.
pub struct LeakCheck {
    guard: Arc<LeakGuard>,
    mode: Mode,
    report: Box<dyn Fn(LeakFinding) + Send + Sync>,
    reported: Vec<LeakFinding>,
}

impl LeakCheck {
    /// `report` is called once per finding in either mode. Only `Refuse` also returns an error.
    pub fn new(
        guard: Arc<LeakGuard>,
        mode: Mode,
        report: impl Fn(LeakFinding) + Send + Sync + 'static,
    ) -> Self {
        Self {
            guard,
            mode,
            report: Box::new(report),
            reported: Vec::new(),
        }
    }

    /// `headers` are the ones that will be sent, before the gateway's credential is injected.
    pub fn check_head(&mut self, target: &Target, headers: &HeaderMap) -> Result<(), LeakFinding> {
        let path = target.path_and_query().as_str();
        let mut text = format!("{} {}{path}\n", target.method(), target.origin()).into_bytes();
        if path.contains('%') {
            text.extend(percent_decode_str(path));
        }
        self.check_headers(text, headers)
    }

    pub fn has_found(&self) -> bool {
        !self.reported.is_empty()
    }

    fn check_headers(&mut self, mut text: Vec<u8>, fields: &HeaderMap) -> Result<(), LeakFinding> {
        for (name, value) in fields {
            for part in [b"\n", name.as_str().as_bytes(), b"\n", value.as_bytes()] {
                text.extend_from_slice(part);
            }
        }
        let mut found = Vec::new();
        self.guard.search_complete(&text, &mut found);
        self.report_leaks(found)
    }

    fn report_leaks(&mut self, kinds: Vec<&'static str>) -> Result<(), LeakFinding> {
        (kinds.into_iter()).try_for_each(|kind| self.report_finding(LeakFinding::Leak(kind)))
    }

    fn report_finding(&mut self, finding: LeakFinding) -> Result<(), LeakFinding> {
        if !self.reported.contains(&finding) {
            self.reported.push(finding);
            (self.report)(finding);
        }
        match self.mode {
            Mode::Record => Ok(()),
            Mode::Refuse => Err(finding),
        }
    }
}
