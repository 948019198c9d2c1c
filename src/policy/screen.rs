//! What a service's own settings ask of a body, once a rule has let the request through:
//! `vendor_fetch`, and that no GraphQL alias gets round `mask_fields`.

use http::{HeaderMap, Method};

use super::{Names, Policy, Service};
use crate::common::refusal::Refusal;
use crate::common::target::{Host, Target};
use crate::protocols::llm::request::fetch::{self, Fetch};
use crate::protocols::llm::usage::Meter;
use crate::protocols::{Body, field_reads_as, graphql};

/// Whether any service could need the body. It spares most requests a closer look.
pub fn may_need_body(target: &Target, headers: &HeaderMap) -> bool {
    fetch::needs_body(target, headers) || is_graphql_path(target)
}

pub fn needs_body(service: &Service, target: &Target, headers: &HeaderMap) -> bool {
    (service.vendor_fetch.is_some() && fetch::needs_body(target, headers))
        || (!service.mask_fields.is_empty() && is_graphql_path(target))
}

/// Whether `new` could refuse a body that `old` let through.
pub fn is_stricter(new: &Service, old: &Service) -> bool {
    let fetches_less = match (&new.vendor_fetch, &old.vendor_fetch) {
        (Some(new), Some(old)) => !old.iter().all(|names| includes(new, names)),
        (new, _) => new.is_some(),
    };
    fetches_less
        || !new
            .mask_fields
            .iter()
            .all(|name| old.mask_fields.contains(name))
}

pub struct Screen<'a> {
    pub policy: &'a Policy,
    pub service: &'a Service,
    pub target: &'a Target,
    pub headers: &'a HeaderMap,
    pub body: Option<&'a Body<'a>>,
}

impl Screen<'_> {
    /// `is_graphql` says whether a rule has read the request as that.
    pub fn check(&self, is_graphql: impl Fn() -> bool) -> Result<(), Refusal> {
        let Self {
            service, target, ..
        } = self;
        if let Some(hosts) = &service.vendor_fetch {
            if matches!(service.meter, Some(Meter::Gemini | Meter::Vertex))
                && fetch::has_unknown_system_parameter(target)
            {
                let what = "a `$` parameter that the gateway does not know";
                self.allow(hosts, Fetch::Anywhere(what))?;
            }
            let body = fetch::needs_body(target, self.headers).then(|| self.body());
            fetch::fetches(target, body.transpose()?, &mut |fetch| {
                self.allow(hosts, fetch)
            })?;
        }
        if !service.mask_fields.is_empty() && (is_graphql_path(target) || is_graphql()) {
            self.check_aliases()?;
        }
        Ok(())
    }

    fn allow(&self, hosts: &[Names], fetch: Fetch) -> Result<(), Refusal> {
        let why = match fetch {
            Fetch::Host(host) if hosts.iter().any(|names| covers(names, &host)) => {
                return self.policy.check_blocks(&host);
            }
            Fetch::Domain(domain) if hosts.iter().any(|names| covers(names, &domain)) => {
                return self.check_blocks_under(&domain);
            }
            Fetch::Host(host) | Fetch::Domain(host) => format!(
                "it asks the model's vendor to contact {host}, which the service's `vendor_fetch` \
                 does not list"
            ),
            Fetch::Anywhere(what) => format!(
                "{what} may have the model's vendor contact any host, and the service's \
                 `vendor_fetch` is not `**`"
            ),
        };
        Err(self.denied("vendor_fetch", why))
    }

    fn check_blocks_under(&self, domain: &Host) -> Result<(), Refusal> {
        let is_under = |name: &str| {
            let before = name.strip_suffix(domain.as_str());
            before.is_some_and(|before| before.is_empty() || before.ends_with('.'))
        };
        match self.policy.blocked.names().any(|(name, _)| is_under(name)) {
            true => Err(Refusal::Blocked),
            false => self.policy.check_blocks(domain),
        }
    }

    fn check_aliases(&self) -> Result<(), Refusal> {
        let body = self.body()?;
        // It runs no query.
        if body.is_empty() && self.target.query().is_none() && !self.target.is_websocket() {
            return Ok(());
        }
        let fields = graphql::fields(self.target, body)?;
        let is_hidden = |name: &&String| {
            let aliases = Vec::from_iter(name.split('.').map(|key| fields.get(key)));
            aliases.iter().all(Option::is_some) && aliases.contains(&Some(&true))
        };
        match self.service.mask_fields.iter().find(is_hidden) {
            Some(name) => {
                let why =
                    format!("an alias hides the field `{name}` from the service's `mask_fields`");
                Err(self.denied("mask_fields", why))
            }
            None => Ok(()),
        }
    }

    fn body(&self) -> Result<&Body<'_>, Refusal> {
        let why = "its service has to read its body, which is no longer at hand";
        self.body.ok_or(Refusal::UnreadableBody(why.into()))
    }

    fn denied(&self, key: &str, why: String) -> Refusal {
        Refusal::Denied {
            service: self.service.name.clone(),
            rule: format!("{}.{key}", self.service.name).into(),
            message: Some(why.into()),
        }
    }
}

/// Whether one pattern of `list` covers every host that `names` does.
pub fn includes(list: &[Names], names: &Names) -> bool {
    list.iter().any(|listed| match (listed, names) {
        (_, Names::Exact(host)) => covers(listed, host),
        (Names::AnyUnder(domain), Names::OneLabelUnder(host) | Names::AnyUnder(host)) => {
            domain == host || covers(listed, host)
        }
        _ => listed == names,
    })
}

fn covers(names: &Names, host: &Host) -> bool {
    let labels_before = |domain: &Host| {
        let before = host.as_str().strip_suffix(domain.as_str());
        before.and_then(|before| before.strip_suffix('.'))
    };
    match names {
        Names::Exact(name) => name == host,
        Names::OneLabelUnder(domain) => labels_before(domain).is_some_and(|it| !it.contains('.')),
        Names::AnyUnder(domain) => labels_before(domain).is_some(),
        Names::All => true,
    }
}

fn is_graphql_path(target: &Target) -> bool {
    let may_run_query = || {
        let parts = target.query().unwrap_or_default().split(';');
        let mut pairs = parts.flat_map(|part| form_urlencoded::parse(part.as_bytes()));
        *target.method() == Method::POST
            || target.is_websocket()
            || pairs.any(|(name, _)| field_reads_as(&name, "query"))
    };
    target.readings().any(|(path, _)| {
        let path = path.trim_matches('/');
        let (folder, last) = path.rsplit_once('/').unwrap_or(("", path));
        let is = |name: &str| last.eq_ignore_ascii_case(name);
        // Deeper down it may be the name of a file or a repository.
        (is("graphql") && ["", "api"].contains(&folder))
            || ((is("graphql") || is("graphql.json")) && may_run_query())
    })
}
