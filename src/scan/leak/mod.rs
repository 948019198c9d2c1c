//! Looks for secrets in what a sandbox sends out. `docs/leak-guard.md` has the rules.
//!
//! `shapes` and `search` find keys in plain bytes; `pack` and `websocket` unwrap them; `stream`
//! decides what may leave; `body` applies that to an upload.

mod body;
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

pub use body::Guarded;
pub use stream::Stream;

use crate::common::target::Target;
use crate::scan::Error;
use crate::scan::mask::Masker;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Audit what is found, and send the request all the same.
    Record,
    /// Stop the request before the matching bytes leave.
    Refuse,
}

/// It names a kind, and never holds a value.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Finding {
    #[error("it holds a value that must not leave the sandbox, of the kind `{0}`")]
    Leak(&'static str),
    #[error("it cannot be searched for secrets: {0}")]
    Unreadable(&'static str),
}

impl Finding {
    /// `secret`, `canary`, a shape's name, or `unreadable`.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Leak(kind) => kind,
            Self::Unreadable(_) => "unreadable",
        }
    }
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreadable(why) => Self::Unreadable(why),
            Error::Body(_) | Error::Echo => Self::Unreadable("it broke off"),
        }
    }
}

/// What to look for, besides the well-known shapes.
pub struct Guard {
    pub secrets: Masker,
    pub canaries: Masker,
    /// These never count, whatever their shape.
    pub placeholders: Vec<String>,
}

impl Guard {
    /// Searches something short and complete. Hosts and header names have lost their letter case.
    fn whole(&self, bytes: &[u8], found: &mut Vec<&'static str>) {
        found.extend(self.secrets.finds(bytes).then_some("secret"));
        found.extend(self.canaries.finds(bytes).then_some("canary"));
        let padded = [&key_formats::NOTHING_BEFORE, bytes].concat();
        key_formats::find(&padded, &self.placeholders, found);
    }
}

/// Guards one request.
pub struct Watch {
    guard: Arc<Guard>,
    mode: Mode,
    report: Box<dyn Fn(Finding) + Send + Sync>,
    reported: Vec<Finding>,
}

impl Watch {
    /// `report` hears of each finding once, in either mode. Only `Refuse` also makes it an error.
    pub fn new(
        guard: Arc<Guard>,
        mode: Mode,
        report: impl Fn(Finding) + Send + Sync + 'static,
    ) -> Self {
        Self {
            guard,
            mode,
            report: Box::new(report),
            reported: Vec::new(),
        }
    }

    /// `headers` are those that will be sent, before the gateway's own credential joins them.
    pub fn head(&mut self, target: &Target, headers: &HeaderMap) -> Result<(), Finding> {
        let path = target.path_and_query().as_str();
        let mut text = format!("{} {}{path}\n", target.method(), target.origin()).into_bytes();
        if path.contains('%') {
            text.extend(percent_decode_str(path));
        }
        self.fields(text, headers)
    }

    pub fn has_found(&self) -> bool {
        !self.reported.is_empty()
    }

    fn fields(&mut self, mut text: Vec<u8>, fields: &HeaderMap) -> Result<(), Finding> {
        for (name, value) in fields {
            for part in [b"\n", name.as_str().as_bytes(), b"\n", value.as_bytes()] {
                text.extend_from_slice(part);
            }
        }
        let mut found = Vec::new();
        self.guard.whole(&text, &mut found);
        self.leaks(found)
    }

    fn leaks(&mut self, kinds: Vec<&'static str>) -> Result<(), Finding> {
        (kinds.into_iter()).try_for_each(|kind| self.note(Finding::Leak(kind)))
    }

    fn note(&mut self, finding: Finding) -> Result<(), Finding> {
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
