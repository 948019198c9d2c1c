//! What the policy says about a service, apart from its rules.

use std::sync::Arc;

use http::HeaderName;
use schemars::JsonSchema;
use serde::Deserialize;

use super::HostPattern;
use crate::inspect::usage::Meter;
use crate::limit::spec::Limit;
use crate::upstream;

#[derive(Debug)]
pub struct Service {
    /// Its place in `Policy::services`.
    pub index: usize,
    pub name: Arc<str>,
    pub hosts: Vec<HostPattern>,
    pub tunnel: bool,
    /// The origin treats `%2F` as data.
    pub literal_slash: bool,
    pub credential: Option<Credential>,
    pub strip: Strip,
    pub cookies: bool,
    pub placeholders: Vec<Placeholder>,
    pub upstream: upstream::Settings,
    pub limits: Vec<Arc<Limit>>,
    pub meter: Option<Meter>,
    /// The most bytes of a body that are held in order to read it.
    pub max_body: usize,
    pub leak_guard: Option<LeakGuard>,
}

/// What happens when a request holds something that looks like a secret.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LeakGuard {
    /// Send it, and note the kind of secret in the audit log.
    Record,
    /// Refuse it before the matching bytes leave.
    Refuse,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Credential {
    pub secret: Arc<str>,
    pub inject: Inject,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Inject {
    Bearer,
    Header {
        name: HeaderName,
        /// The name as typed in the policy.
        spelling: Arc<str>,
    },
    Basic {
        user: Arc<str>,
    },
    Query {
        name: Arc<str>,
    },
    Sigv4 {
        service: Arc<str>,
        region: Arc<str>,
    },
    /// The whole segment becomes the prefix and the secret.
    Path {
        /// Counted from 1.
        segment: usize,
        prefix: Arc<str>,
    },
    Form {
        name: Arc<str>,
    },
    Json {
        pointer: Arc<str>,
    },
}

/// What becomes of credentials on a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    /// Remove the sandbox's and attach the service's secret.
    Inject,
    /// Remove the sandbox's and attach nothing.
    None,
    /// Pass on the sandbox's.
    Keep,
}

/// Where else the origin takes credentials: only what the policy lists.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Strip {
    pub headers: Vec<HeaderName>,
    pub query: Vec<String>,
}

/// What the sandbox holds in the secret's place.
#[derive(Clone, Debug, PartialEq)]
pub struct Placeholder {
    pub env: Vec<String>,
    pub value: String,
}
