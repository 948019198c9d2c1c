//! Checks that a service's settings make on a request that a rule has allowed: `vendor_fetch`, and
//! that no alias hides a field from `mask_fields`.

use http::HeaderMap;

use crate::common::{Host, Refusal, Target};
use crate::policy::{NamePattern, Policy, Service};
use crate::protocols::llm::request::fetch::{self, Fetch};
use crate::protocols::llm::usage::Meter;
use crate::protocols::{BufferedBody, Protocol, find_aliased, may_alias_fields};

/// A cheap pre-check: whether `needs_body` could be true for any service.
pub fn may_need_body(target: &Target, headers: &HeaderMap) -> bool {
    fetch::needs_body(target, headers) || may_alias_fields(target)
}

pub fn needs_body(service: &Service, target: &Target, headers: &HeaderMap) -> bool {
    (service.vendor_fetch.is_some() && fetch::needs_body(target, headers))
        || (!service.mask_fields.is_empty() && may_alias_fields(target))
}

/// Whether `new` could refuse a body that `old` let through.
pub fn has_stricter_body_checks(new: &Service, old: &Service) -> bool {
    let fetches_less = match (&new.vendor_fetch, &old.vendor_fetch) {
        (Some(new), Some(old)) => !old.iter().all(|names| names.is_within(new)),
        (new, _) => new.is_some(),
    };
    fetches_less || (new.mask_fields.iter()).any(|name| !old.mask_fields.contains(name))
}

pub struct ServiceChecks<'a> {
    pub policy: &'a Policy,
    pub service: &'a Service,
    pub target: &'a Target,
    pub headers: &'a HeaderMap,
    pub body: Option<&'a BufferedBody<'a>>,
}

impl ServiceChecks<'_> {
    /// `protocol` gives the protocol that rules have read the request as.
    pub fn run(&self, protocol: impl Fn() -> Option<Protocol>) -> Result<(), Refusal> {
        let (service, target) = (self.service, self.target);
        if let Some(hosts) = &service.vendor_fetch {
            if matches!(service.meter, Some(Meter::Gemini | Meter::Vertex))
                && fetch::has_unknown_system_parameter(target)
            {
                let what = "a `$` parameter that the gateway does not know";
                self.check_fetch(hosts, Fetch::Anywhere(what))?;
            }
            let body = fetch::needs_body(target, self.headers).then(|| self.body());
            fetch::for_each_fetch(target, body.transpose()?, &mut |fetch| {
                self.check_fetch(hosts, fetch)
            })?;
        }
        if !service.mask_fields.is_empty()
            && (may_alias_fields(target) || protocol().is_some_and(Protocol::has_aliases))
            && let Some(name) = find_aliased(service.mask_fields.iter(), target, self.body()?)?
        {
            let why = format!("an alias hides the field `{name}` from the service's `mask_fields`");
            return Err(self.denied("mask_fields", why));
        }
        Ok(())
    }

    fn check_fetch(&self, hosts: &[NamePattern], fetch: Fetch) -> Result<(), Refusal> {
        let why = match fetch {
            Fetch::Host(host) if hosts.iter().any(|names| names.matches(&host)) => {
                return self.policy.check_blocks(&host);
            }
            Fetch::Domain(domain) if hosts.iter().any(|names| names.matches(&domain)) => {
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

    fn body(&self) -> Result<&BufferedBody<'_>, Refusal> {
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
