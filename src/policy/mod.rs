//! The compiled policy and its verdicts. No I/O and no clock: the same request always gets the same
//! answer, here and in `explain`. Only this module can make a `Permit`.

pub mod analysis;
mod approvals;
mod decide;
mod hosts;
mod lookup;
mod permit;
mod request;
mod role;
mod rule;
mod service;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use approvals::{Approvals, Webhook, WebhookFormat};
pub use decide::Remedy;
pub use hosts::{HostMap, HostPattern, LabelPattern, NamePattern};
pub use permit::{ApprovalRequired, ConnectDecision, Decision, Permit};
pub use request::{Caller, RequestPattern};
pub use role::{Identify, JwtRule, Role};
pub use rule::{
    Effect, Exception, Rule, RuleConditions, RuleGrant, RuleKind, RuleLimits, RuleLocation,
};
pub use service::{
    Auth, BasicAuth, Credential, Inject, Injection, OptionalRequest, Placeholder, PostgresAccess,
    Service, Strip,
};

pub use crate::protocols::matching::glob::check_param_name;
pub use crate::protocols::matching::{MatchMode, ValuePattern};
pub use crate::protocols::{BodyNeed, Protocol, RemedyCondition, ToolFilter};

use crate::common::limit::{Limit, Prices};
use crate::common::{Host, Refusal};
use lookup::hosts::{HostIndex, HostIndexBuilder};
use lookup::roles::RoleIndex;
use lookup::secrets::{SecretSet, SecretSets};
use service::aws_region;

pub struct Policy {
    services: Vec<Arc<Service>>,
    /// Of two matching rules of one kind, the earlier decides.
    rules: Vec<Rule>,
    roles: Vec<Arc<Role>>,
    by_role: HashMap<Arc<str>, (Arc<Role>, Arc<HostIndex>)>,
    /// The host index of every caller, if there are no roles.
    anonymous_index: Option<Arc<HostIndex>>,
    role_index: RoleIndex,
    /// The ids of the service groups, of any role, that list each host.
    listed_by: HostMap<usize>,
    secrets: SecretSets,
    blocked: HostMap<()>,
    settings: PolicySettings,
    /// The services that some `after` names.
    after_services: HashSet<Arc<str>>,
    reads_bodies: bool,
    /// Whether some service has `vendor_fetch` or `mask_fields`, which may read a body.
    has_service_checks: bool,
}

/// The settings that apply to every role and service.
pub struct PolicySettings {
    pub unmatched: Unmatched,
    pub approvals: Approvals,
    pub prices: Prices,
    pub canaries: Vec<Arc<str>>,
}

/// What happens to a host that no service lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unmatched {
    Deny,
    Ask,
    Observe,
}

impl Policy {
    pub fn new(
        services: Vec<Arc<Service>>,
        rules: Vec<Rule>,
        roles: Vec<Arc<Role>>,
        block: &[NamePattern],
        settings: PolicySettings,
    ) -> Result<Self, &'static str> {
        let mut builder = HostIndexBuilder::new(&services, &rules);
        let mut by_role = HashMap::new();
        for role in &roles {
            let index = builder.host_index(&role.services)?;
            by_role.insert(role.name.clone(), (role.clone(), index));
        }
        let anonymous = roles.is_empty().then(|| builder.host_index(&services));
        let mut blocked = HostMap::default();
        block.iter().for_each(|names| blocked.insert(names, ()));
        let conditions = rules.iter().flat_map(Rule::all_conditions);
        Ok(Self {
            after_services: conditions.flat_map(|it| &it.after).cloned().collect(),
            reads_bodies: rules.iter().any(Rule::reads_body),
            has_service_checks: (services.iter())
                .any(|s| s.vendor_fetch.is_some() || !s.mask_fields.is_empty()),
            role_index: RoleIndex::new(&roles),
            listed_by: builder.listed_by(),
            secrets: SecretSets::new(&services),
            anonymous_index: anonymous.transpose()?,
            services,
            rules,
            roles,
            by_role,
            blocked,
            settings,
        })
    }

    /// Empty only if the policy has no `roles` key, and so one anonymous sandbox.
    pub fn roles(&self) -> &[Arc<Role>] {
        &self.roles
    }

    pub fn role(&self, name: &str) -> Option<&Arc<Role>> {
        self.by_role.get(name).map(|(role, _)| role)
    }

    pub fn role_index(&self) -> &RoleIndex {
        &self.role_index
    }

    pub fn placeholders(&self, role: &str) -> Vec<Placeholder> {
        let services = self.services_of(role);
        let placeholders = services.iter().flat_map(|service| &service.placeholders);
        let mut placeholders: Vec<_> = placeholders.cloned().collect();
        placeholders.extend(aws_region(services, &placeholders));
        placeholders
    }

    /// Every limit that can apply to a sandbox of this role.
    pub fn limits_of(&self, role: &str) -> Vec<Arc<Limit>> {
        let services = self.services_of(role);
        let of_rules = (self.rules.iter())
            .filter_map(|rule| Some((&rule.service, rule.limited.as_ref()?)))
            .filter(|(owner, _)| (services.binary_search_by_key(&owner.index, |s| s.index)).is_ok())
            .flat_map(|(_, limited)| &limited.limits);
        let of_role = self.role(role).into_iter().flat_map(|role| &role.limits);
        let of_services = services.iter().flat_map(|service| &service.limits);
        let all = of_role.chain(of_services).chain(of_rules);
        all.cloned().collect()
    }

    pub fn services_of(&self, role: &str) -> &[Arc<Service>] {
        match self.role(role) {
            Some(role) => &role.services,
            None if self.roles.is_empty() => &self.services,
            None => &[],
        }
    }

    /// The names for a sandbox's own machine, less those that the policy means for the gateway's.
    /// They are fit for `NO_PROXY`, where a name covers its subdomains and all ports.
    pub fn unlisted_loopback(&self) -> Vec<&'static str> {
        let is_listed = |name: &str| {
            let is_under = |(listed, _): (&str, _)| listed.rsplit('.').next() == Some(name);
            self.listed_by.names().any(is_under)
                || Host::parse(name).is_ok_and(|host| self.listed_by.get(&host).next().is_some())
        };
        // Python's requests takes `::1` for the end of any address.
        let hosts = self.services.iter().flat_map(|service| &service.hosts);
        let has_ipv6 =
            (hosts.filter_map(|host| host.names.addresses())).any(|it| it.addr().is_ipv6());
        let names = ["localhost", "127.0.0.1"].into_iter();
        let names = names.filter(|name| !is_listed(name));
        names.chain((!has_ipv6).then_some("::1")).collect()
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub fn secret_sets(&self) -> &[SecretSet] {
        &self.secrets.sets
    }

    /// The secrets that can go to this host, as positions in `secret_sets`: one for its name, and
    /// one for each wildcard that covers it.
    pub fn secrets_for(&self, host: &Host) -> impl Iterator<Item = usize> {
        self.secrets.at(host)
    }

    pub fn unmatched(&self) -> Unmatched {
        self.settings.unmatched
    }

    pub fn approvals(&self) -> &Approvals {
        &self.settings.approvals
    }

    pub fn prices(&self) -> &Prices {
        &self.settings.prices
    }

    /// The names of secrets that are planted in sandboxes and must never come out.
    pub fn canaries(&self) -> &[Arc<str>] {
        &self.settings.canaries
    }

    /// Whether any verdict depends on `Caller::marks`.
    pub fn uses_marks(&self) -> bool {
        !self.after_services.is_empty()
    }

    fn check_blocks(&self, host: &Host) -> Result<(), Refusal> {
        let mut blocks = self.blocked.get(host).chain(self.blocked.catch_all());
        blocks.next().map_or(Ok(()), |()| Err(Refusal::Blocked))
    }
}
