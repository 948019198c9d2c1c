//! What the policy says about a service, apart from its rules.

use std::sync::Arc;

use http::HeaderName;
use http::header::AUTHORIZATION;

use super::Team;
use super::hosts::{HostPattern, NamePattern};
use super::request::RequestPattern;
use crate::common::Host;
use crate::common::limit::Limit;
use crate::net::upstream;
use crate::protocols::llm::usage::Meter;
use crate::protocols::matching::MatchMode;
use crate::scan::leak;
use crate::scan::mask::MaskedFieldNames;

#[derive(Debug)]
pub struct Service {
    /// Its index in `Policy::services`.
    pub index: usize,
    pub name: Arc<str>,
    pub team: Team,
    /// Where its name is written; 0 for a `--preset` flag.
    pub line: u32,
    pub is_enforced: bool,
    /// For a request that goes out only because it is not enforced. Never `Inject`.
    pub auth_without_rule: Auth,
    pub hosts: Vec<HostPattern>,
    pub tunnel: bool,
    pub postgres: Option<PostgresAccess>,
    /// The origin treats `%2F` as data.
    pub literal_slash: bool,
    pub credential: Option<Credential>,
    pub strip: Strip,
    pub cookies: bool,
    pub placeholders: Vec<Placeholder>,
    pub upstream: upstream::UpstreamSettings,
    pub limits: Vec<Arc<Limit>>,
    pub meter: Option<Meter>,
    /// The hosts that a model's vendor may be asked to contact. `None` turns the check off.
    pub vendor_fetch: Option<Vec<NamePattern>>,
    pub mask_fields: MaskedFieldNames,
    /// The largest body that is buffered for inspection, in bytes.
    pub max_body: usize,
    pub leak_guard: Option<leak::Mode>,
    /// From an agent's preset. These may be on any host, not only the service's own.
    pub optional_requests: Vec<OptionalRequest>,
}

impl Service {
    /// Whether it can affect the roles of `team`. Another team's service never does.
    pub fn is_visible_to(&self, team: &Team) -> bool {
        self.team.is_none() || self.team == *team
    }

    /// Whether its hosts take HTTP requests, which its rules judge.
    pub fn is_http(&self) -> bool {
        !self.tunnel && self.postgres.is_none()
    }

    /// Whether both log in to a database as the same user, at the same address, with the same TLS.
    pub fn has_login_of(&self, other: &Self) -> bool {
        let tls = |service: &Self| service.postgres.as_ref().map(|it| it.tls);
        self.credential == other.credential
            && self.upstream.address == other.upstream.address
            && self.upstream.via == other.upstream.via
            && tls(self) == tls(other)
    }

    pub fn injections(&self) -> &[Injection] {
        self.credential.as_ref().map_or(&[], |it| &it.injections)
    }

    pub fn has_database(&self, name: &str) -> bool {
        (self.postgres.iter().flat_map(|it| &it.databases)).any(|listed| **listed == *name)
    }
}

#[derive(Debug)]
pub struct PostgresAccess {
    pub databases: Vec<Arc<str>>,
    /// Whether the server is reached over verified TLS.
    pub tls: bool,
}

/// The secrets that a service's requests carry.
#[derive(Clone, Debug, PartialEq)]
pub struct Credential {
    /// The names of the secrets, with commas between them, for records and reports.
    pub label: Arc<str>,
    /// At least one, and no two for the same place.
    pub injections: Vec<Injection>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Injection {
    /// `NAME` or `NAME.FIELD`.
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
        prefix: Arc<str>,
    },
    Basic(BasicAuth),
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
    /// The password of a SCRAM login.
    Postgres {
        /// `None` stands for the secret's `username` field.
        user: Option<Arc<str>>,
    },
}

/// The part of a Basic login that is not the secret.
#[derive(Clone, Debug, PartialEq)]
pub enum BasicAuth {
    User(Arc<str>),
    /// The user name is this field of the secret's lease.
    UserField(Arc<str>),
    Password(Arc<str>),
}

impl Credential {
    pub fn new(injections: Vec<Injection>) -> Self {
        let mut names = Vec::from_iter(injections.iter().map(|it| &*it.secret));
        names.sort_unstable();
        names.dedup();
        let label = names.join(",").into();
        Self { label, injections }
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Arc<str>> + Clone {
        self.injections.iter().map(|injection| &injection.secret)
    }
}

impl Inject {
    /// The header that it sets, if any.
    pub fn header(&self) -> Option<HeaderName> {
        match self {
            Self::Bearer | Self::Basic(_) | Self::Sigv4 { .. } => Some(AUTHORIZATION),
            Self::Header { name, .. } => Some(name.clone()),
            _ => None,
        }
    }
}

/// What happens to the credentials on a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    /// Remove the sandbox's and attach the service's secret.
    Inject,
    /// Remove the sandbox's and attach nothing.
    None,
    /// Pass on the sandbox's.
    Keep,
}

/// The further places that the policy lists, from which the sandbox's credentials are removed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Strip {
    pub headers: Vec<HeaderName>,
    pub query: Vec<String>,
    /// Top-level fields of a form or of JSON.
    pub body: Vec<String>,
}

/// The dummy value that the sandbox holds instead of the secret.
#[derive(Clone, Debug, PartialEq)]
pub struct Placeholder {
    pub env: Vec<String>,
    pub value: String,
}

/// A request that an agent sends but can do without, so that its refusal is not reported.
#[derive(Debug)]
pub struct OptionalRequest {
    /// `None` is any host, for a service that has mirrors.
    pub(super) host: Option<Host>,
    pub(super) request: RequestPattern,
}

impl OptionalRequest {
    /// From `HOST/PATH-PATTERN`, where the host may be `**`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (host, path) = text.split_once('/').ok_or("expected HOST/PATH")?;
        Ok(Self {
            host: ((host != "**").then(|| Host::parse(host)).transpose())
                .map_err(|why| why.to_string())?,
            request: RequestPattern::parse(&format!("ANY /{path}"), MatchMode::EveryReading)?,
        })
    }
}

/// AWS's SDKs take their hosts from the region, and will not start without one.
pub(super) fn aws_region(services: &[Arc<Service>], given: &[Placeholder]) -> Option<Placeholder> {
    let env = ["AWS_REGION", "AWS_DEFAULT_REGION"].map(str::to_owned);
    let is_given = (given.iter().flat_map(|p| &p.env)).any(|name| env.contains(name));
    let mut injections = services.iter().flat_map(|it| it.injections());
    let region = injections.find_map(|injection| match &injection.inject {
        Inject::Sigv4 { region, .. } => Some(region),
        _ => None,
    });
    region.filter(|_| !is_given).map(|region| Placeholder {
        env: env.into(),
        value: region.to_string(),
    })
}
