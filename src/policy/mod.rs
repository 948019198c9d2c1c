//! The compiled policy and its verdicts. No I/O and no clock: the same request always gets the same
//! answer, here and in `explain`. Only this module can make a `Permit`.

mod action;
pub mod analysis;
mod body;
mod content;
mod expect;
mod facts;
mod fields;
mod glob;
mod hosts;
mod index;
mod logins;
mod no_rule;
mod params;
mod permit;
mod quiet;
mod reach;
mod remedy;
mod request;
mod role;
mod rule;
mod screen;
mod secrets;
mod service;
#[cfg(test)]
mod tests;
mod tools;
mod verdict;
mod view;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use http::HeaderMap;

pub use body::BodyNeed;
pub use content::{Content, GitRule, GraphqlRule, McpRule, Patterns, Protocol, Shape};
pub use expect::{Choice, Expect, Expectations};
pub use fields::{Fields, ValuePattern};
pub use hosts::{HostMap, HostPattern, Names};
pub use logins::Logins;
pub use params::check_name as check_param_name;
pub use permit::{Admission, Approvals, Decision, Permit, Question, Webhook, WebhookFormat};
pub use quiet::Quiet;
pub use remedy::{Condition, Remedy};
pub use request::RequestPattern;
pub use role::{Caller, Identify, JwtRule, Role};
pub use rule::{Effect, Excuse, Grant, Kind, Limited, Match, Place, Rule};
pub use secrets::SecretSet;
pub use service::{Auth, Credential, Inject, Placeholder, Service, Strip};
pub use tools::ToolFilter;

use crate::common::limit::{Limit, Prices};
use crate::common::refusal::Refusal;
use crate::common::target::{Host, Target};
use crate::protocols::Body;
use reach::{Claim, Reach};
use secrets::SecretSets;
use service::aws_region;
use view::View;

pub struct Policy {
    services: Vec<Arc<Service>>,
    /// In the order that settles which of two matching rules decides.
    rules: Vec<Rule>,
    roles: Vec<Arc<Role>>,
    by_role: HashMap<Arc<str>, (Arc<Role>, Arc<Reach>)>,
    /// What every caller reaches, if there are no roles.
    anonymous: Option<Arc<Reach>>,
    logins: Logins,
    claims: HostMap<Claim>,
    secrets: SecretSets,
    blocked: HostMap<()>,
    settings: Settings,
    /// The services that some `after` names.
    watched: HashSet<Arc<str>>,
    reads_bodies: bool,
    /// Whether some service reads bodies for settings of its own.
    screens_bodies: bool,
}

/// What holds for every role and service.
pub struct Settings {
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
        block: &[Names],
        settings: Settings,
    ) -> Result<Self, &'static str> {
        let mut builder = reach::Builder::new(&services, &rules);
        let mut by_role = HashMap::new();
        for role in &roles {
            let reach = builder.reach(&role.services)?;
            by_role.insert(role.name.clone(), (role.clone(), reach));
        }
        let anonymous = roles.is_empty().then(|| builder.reach(&services));
        let mut blocked = HostMap::default();
        block.iter().for_each(|names| blocked.insert(names, ()));
        let fields = rules.iter().flat_map(Rule::all_fields);
        Ok(Self {
            watched: fields.flat_map(|fields| &fields.after).cloned().collect(),
            reads_bodies: rules.iter().any(|rule| rule.contents().next().is_some()),
            screens_bodies: (services.iter())
                .any(|s| s.vendor_fetch.is_some() || !s.mask_fields.is_empty()),
            logins: Logins::new(&roles),
            claims: builder.claims(),
            secrets: SecretSets::new(&services),
            anonymous: anonymous.transpose()?,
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

    pub fn logins(&self) -> &Logins {
        &self.logins
    }

    pub fn placeholders(&self, role: &str) -> Vec<Placeholder> {
        let services = self.services_of(role);
        let placeholders = services.iter().flat_map(|service| &service.placeholders);
        let mut placeholders: Vec<_> = placeholders.cloned().collect();
        placeholders.extend(aws_region(services, &placeholders));
        placeholders
    }

    /// Every limit that can bind a sandbox of this role.
    pub fn limits_of(&self, role: &str) -> Vec<Arc<Limit>> {
        let services = self.services_of(role);
        let of_rules = (self.rules.iter())
            .filter_map(|rule| Some((&rule.service, rule.limited.as_ref()?)))
            .filter(|(owner, _)| (services.binary_search_by_key(&owner.index, |s| s.index)).is_ok())
            .flat_map(|(_, limited)| &limited.limits);
        let of_role = self.role(role).into_iter().flat_map(|role| &role.limits);
        let of_services = services.iter().flat_map(|service| &service.limits);
        of_role
            .chain(of_services)
            .chain(of_rules)
            .cloned()
            .collect()
    }

    pub fn services_of(&self, role: &str) -> &[Arc<Service>] {
        match self.role(role) {
            Some(role) => &role.services,
            None if self.roles.is_empty() => &self.services,
            None => &[],
        }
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
        !self.watched.is_empty()
    }

    pub fn admit(&self, caller: Caller, host: &Host, port: u16) -> Admission {
        match View::new(self, caller).and_then(|view| view.admit(host, port)) {
            Ok(admission) => admission,
            // Clients hide the body of a failed CONNECT, so on the web's ports it is refused inside.
            Err(_) if matches!(port, 80 | 443) => Admission::Inspect,
            Err(refusal) => Admission::Refuse(refusal),
        }
    }

    /// What `judge` must be given of the body. Nothing, for most services.
    pub fn needs_body(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Option<BodyNeed> {
        let screens = self.screens_bodies && screen::may_need_body(target, headers);
        let view = (self.reads_bodies || screens)
            .then(|| View::new(self, caller))?
            .ok()?;
        let of_rules = view.of_body_rules(target, headers, |rules, facts| rules.need(facts));
        of_rules.or_else(|| screens.then(|| view.need_of_service(target, headers))?)
    }

    fn check_blocks(&self, host: &Host) -> Result<(), Refusal> {
        match self
            .blocked
            .get(host)
            .chain(self.blocked.catch_all())
            .next()
        {
            Some(()) => Err(Refusal::Blocked),
            None => Ok(()),
        }
    }

    /// The protocol that rules read this request by, and so the form that its refusal should take.
    pub fn protocol(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Option<Protocol> {
        let view = View::new(self, caller).ok()?;
        view.of_body_rules(target, headers, |rules, _| rules.protocol())
    }

    /// A request whose body is needed but not given is refused.
    pub fn judge(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&Body>,
    ) -> Result<Decision, Refusal> {
        View::new(self, caller)?.decide(target, headers, body)
    }

    /// The same for a request that `earlier` let out. Its body is needed only where a rule reads
    /// it, or the service's settings have become stricter.
    pub fn judge_again(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&Body>,
        earlier: &Service,
    ) -> Result<Decision, Refusal> {
        View::new(self, caller)?.decide_after(target, headers, body, Some(earlier))
    }

    /// Whether a rule reads the body, so that it must be kept for `judge_again`.
    pub fn rules_read_body(&self, caller: Caller, target: &Target, headers: &HeaderMap) -> bool {
        let view = self
            .reads_bodies
            .then(|| View::new(self, caller).ok())
            .flatten();
        view.is_some_and(|view| {
            view.of_body_rules(target, headers, |_, _| Some(()))
                .is_some()
        })
    }
}
