//! The compiled policy and its verdicts. No I/O and no clock: the same request always gets the same
//! answer, here and in `explain`. Only this module can make a `Permit`.

pub mod analysis;
mod approvals;
mod boundary;
mod decide;
mod decider;
mod hosts;
mod lookup;
mod permit;
mod request;
mod role;
mod rule;
mod service;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

pub use approvals::{Approvals, Webhook, WebhookFormat};
pub use boundary::{BOUNDARY_PREFIX, Boundary};
pub use decide::{LoggedVerdict, Remedy};
pub use decider::Decider;
pub use hosts::{HostMap, HostPattern, LabelPattern, NamePattern};
pub use permit::{ApprovalRequired, ConnectDecision, Decision, Permit};
pub use request::{Caller, RequestPattern};
pub use role::{CertificateRule, Identify, JwtRule, Role};
pub use rule::{
    Effect, Exception, Rule, RuleConditions, RuleGrant, RuleKind, RuleLocation, RuleTerms,
};
pub use service::{
    Auth, BasicAuth, Credential, Inject, Injection, OptionalRequest, Placeholder, PostgresAccess,
    Service, Strip,
};

pub use crate::protocols::matching::glob::check_param_name;
pub use crate::protocols::matching::{MatchMode, ValuePattern};
pub use crate::protocols::{BodyNeed, Protocol, RemedyCondition, ToolFilter};

use crate::common::limit::{Measure, Prices};
use crate::common::{Host, Refusal};
use lookup::hosts::{HostIndex, HostIndexBuilder};
use lookup::roles::RoleIndex;
use lookup::secrets::{SecretSet, SecretSets};
use service::aws_region;

/// The included file that defines a service or role, by its path from the policy's folder. `None`
/// is the policy file itself.
pub type Team = Option<Arc<str>>;

#[derive(Clone)]
pub struct Policy {
    services: Vec<Arc<Service>>,
    /// Of two matching rules of one kind, the earlier decides.
    rules: Arc<[Rule]>,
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
    boundaries: Vec<Boundary>,
    /// The services that some `after` names, each with the files that do.
    after_services: HashMap<Arc<str>, Vec<Team>>,
    reads_bodies: bool,
    /// Whether it has `prices`, or a `spend` limit outside roles.
    sets_prices: bool,
    /// Whether some service has `vendor_fetch` or `mask_fields`, which may read a body.
    has_service_checks: bool,
}

/// The settings that apply to every role and service.
#[derive(Clone)]
pub struct PolicySettings {
    /// Whether any client may use every service, as without `roles` and `include`.
    pub is_anonymous: bool,
    pub deciders: Vec<Arc<Decider>>,
    pub unmatched: Unmatched,
    pub approvals: Approvals,
    pub prices: Prices,
    pub canaries: Vec<Arc<str>>,
    pub connectors: ConnectorTokens,
    /// The secret of `run.sign`.
    pub signing_key: Option<Arc<str>>,
}

/// For each connector, the secret that it logs in with.
pub type ConnectorTokens = std::collections::BTreeMap<Arc<str>, Arc<str>>;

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
            if role.team.is_some() {
                builder.restart_count();
            }
            let index = builder.host_index(&role.services)?;
            by_role.insert(role.name.clone(), (role.clone(), index));
        }
        let anonymous = settings.is_anonymous.then(|| builder.host_index(&services));
        let mut blocked = HostMap::default();
        block.iter().for_each(|names| blocked.insert(names, ()));
        let mut after_services = HashMap::<_, Vec<_>>::new();
        for rule in &rules {
            for name in rule.all_conditions().flat_map(|it| &it.after) {
                let teams = after_services.entry(name.clone()).or_default();
                teams.push(rule.service.team.clone());
                teams.dedup();
            }
        }
        let of_rules = rules.iter().flat_map(|rule| &rule.terms);
        let of_services = services.iter().flat_map(|service| &service.limits);
        let mut limits = of_services.chain(of_rules.flat_map(|terms| &terms.limits));
        Ok(Self {
            after_services,
            sets_prices: !settings.prices.is_empty()
                || limits.any(|it| it.measure == Measure::Spend),
            boundaries: Vec::new(),
            reads_bodies: rules.iter().any(Rule::reads_body),
            has_service_checks: (services.iter())
                .any(|s| s.vendor_fetch.is_some() || !s.mask_fields.is_empty()),
            role_index: RoleIndex::new(&roles),
            listed_by: builder.listed_by(),
            secrets: SecretSets::new(&services),
            anonymous_index: anonymous.transpose()?,
            services,
            rules: rules.into(),
            roles,
            by_role,
            blocked,
            settings,
        })
    }

    /// Whether every client is one sandbox, with no login.
    pub fn is_anonymous(&self) -> bool {
        self.settings.is_anonymous
    }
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

    pub fn services_of(&self, role: &str) -> &[Arc<Service>] {
        match self.role(role) {
            Some(role) => &role.services,
            None if self.is_anonymous() => &self.services,
            None => &[],
        }
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub fn rules_of(&self, service: &Service) -> &[Rule] {
        let start = |index| (self.rules).partition_point(|rule| rule.service.index < index);
        let range = start(service.index)..start(service.index + 1);
        self.rules.get(range).unwrap_or_default()
    }

    pub fn rule(&self, name: &str) -> Option<&Rule> {
        self.rules.iter().find(|rule| &*rule.name == name)
    }

    pub fn connectors(&self) -> &ConnectorTokens {
        &self.settings.connectors
    }

    pub fn signing_key(&self) -> Option<&Arc<str>> {
        self.settings.signing_key.as_ref()
    }

    pub fn deciders(&self) -> &[Arc<Decider>] {
        &self.settings.deciders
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

    /// A boundary's come first, or a policy could escape its `spend` limits with low prices.
    pub fn prices(&self) -> &Prices {
        let owner = self.and_boundaries().skip(1).find(|it| it.sets_prices);
        &owner.unwrap_or(self).settings.prices
    }

    /// The names of secrets that are planted in sandboxes and must never come out.
    pub fn canaries(&self) -> &[Arc<str>] {
        &self.settings.canaries
    }

    /// Whether any verdict depends on `Caller::marks`.
    pub fn uses_marks(&self) -> bool {
        (self.and_boundaries()).any(|policy| !policy.after_services.is_empty())
    }

    fn check_blocks(&self, host: &Host) -> Result<(), Refusal> {
        let mut blocks = self.blocked.get(host).chain(self.blocked.catch_all());
        blocks.next().map_or(Ok(()), |()| Err(Refusal::Blocked))
    }
}
