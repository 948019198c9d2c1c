//! What the policy says about a service, apart from its rules.

use std::sync::Arc;

use http::HeaderName;

use super::{HostPattern, Names, Quiet};
use crate::common::limit::Limit;
use crate::net::upstream;
use crate::protocols::llm::usage::Meter;
use crate::scan::leak;
use crate::scan::mask::FieldNames;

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
    /// The hosts that a model's vendor may be asked to contact. `None` if calls are not read for that.
    pub vendor_fetch: Option<Vec<Names>>,
    pub mask_fields: FieldNames,
    /// The most bytes of a body that are held in order to read it.
    pub max_body: usize,
    pub leak_guard: Option<leak::Mode>,
    /// From an agent's preset, on any host.
    pub quiet: Vec<Quiet>,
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
    /// Top-level fields of a form or of JSON.
    pub body: Vec<String>,
}

/// What the sandbox holds in the secret's place.
#[derive(Clone, Debug, PartialEq)]
pub struct Placeholder {
    pub env: Vec<String>,
    pub value: String,
}

/// AWS's SDKs take their hosts from the region, and will not start without one.
pub(super) fn aws_region(services: &[Arc<Service>], given: &[Placeholder]) -> Option<Placeholder> {
    let env = ["AWS_REGION", "AWS_DEFAULT_REGION"].map(str::to_owned);
    let is_given = given
        .iter()
        .flat_map(|p| &p.env)
        .any(|name| env.contains(name));
    let region = services
        .iter()
        .find_map(|service| match &service.credential.as_ref()?.inject {
            Inject::Sigv4 { region, .. } => Some(region),
            _ => None,
        });
    region.filter(|_| !is_given).map(|region| Placeholder {
        env: env.into(),
        value: region.to_string(),
    })
}
