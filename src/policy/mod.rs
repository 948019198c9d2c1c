//! The compiled policy and its verdicts. No I/O and no clock: the same request always gets the same
//! answer, here and in `explain`. Only this module can make a `Permit`.

mod facts;
mod fields;
mod glob;
mod hosts;
mod index;
mod no_rule;
mod params;
mod permit;
mod reach;
mod request;
mod role;
mod rule;
mod service;
#[cfg(test)]
mod tests;
mod verdict;
mod view;

use std::collections::HashMap;
use std::sync::Arc;

use http::HeaderMap;

pub use fields::{Fields, ValuePattern};
pub use hosts::{HostMap, HostPattern, Names};
pub use params::check_name as check_param_name;
pub use permit::{Admission, Approvals, Decision, Permit, Question, Webhook, WebhookFormat};
pub use request::RequestPattern;
pub use role::{Caller, Identify, JwtRule, Role};
pub use rule::{Effect, Excuse, Grant, Kind, Match, Place, Rule};
pub use service::{Auth, Credential, Inject, Placeholder, Service, Strip};

use crate::refusal::Refusal;
use crate::target::{Host, Target};
use reach::{Claim, Reach};
use view::View;

pub struct Policy {
    services: Vec<Arc<Service>>,
    /// In the order that settles which of two matching rules decides.
    rules: Vec<Rule>,
    roles: Vec<Arc<Role>>,
    by_role: HashMap<Arc<str>, (Arc<Role>, Arc<Reach>)>,
    /// What every caller reaches, if there are no roles.
    anonymous: Option<Arc<Reach>>,
    claims: HostMap<Claim>,
    blocked: HostMap<()>,
    settings: Settings,
}

/// What holds for every role and service.
pub struct Settings {
    pub unmatched: Unmatched,
    pub approvals: Approvals,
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
        Ok(Self {
            claims: builder.claims(),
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

    pub fn placeholders(&self, role: &str) -> Vec<Placeholder> {
        let services = match self.role(role) {
            Some(role) => &role.services[..],
            None if self.roles.is_empty() => &self.services,
            None => &[],
        };
        let placeholders = services.iter().flat_map(|service| &service.placeholders);
        placeholders.cloned().collect()
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The secrets that can go to this host, on any port or scheme. Names may repeat.
    pub fn secrets_for<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a Arc<str>> {
        self.claims.get(host).flat_map(|claim| &*claim.secrets)
    }

    pub fn approvals(&self) -> &Approvals {
        &self.settings.approvals
    }

    pub fn admit(&self, caller: Caller, host: &Host, port: u16) -> Admission {
        match View::new(self, caller).and_then(|view| view.admit(host, port)) {
            Ok(admission) => admission,
            // Clients hide the body of a failed CONNECT, so on the web's ports it is refused inside.
            Err(_) if matches!(port, 80 | 443) => Admission::Inspect,
            Err(refusal) => Admission::Refuse(refusal),
        }
    }

    pub fn judge(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Result<Decision, Refusal> {
        View::new(self, caller)?.decide(target, headers)
    }

    /// For a caller that cannot hold a request.
    pub fn decide(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Result<Permit, Refusal> {
        match self.judge(caller, target, headers)? {
            Decision::Permit(permit) => Ok(permit),
            Decision::Ask(question) => Err(Refusal::NoRule {
                service: question.service().map(|service| service.name.clone()),
                why: "it needs a person's approval".into(),
            }),
        }
    }
}
