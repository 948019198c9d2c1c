//! The services, rules and roles of the files that have been compiled so far.

use std::sync::Arc;

use super::rules::RuleListCompiler;
use super::{CompileContext, service, tunnels};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::ConfiguredAgent;
use crate::config::presets::{self, ServiceEntry};
use crate::config::teams::claims::{Claim, FileClaim};
use crate::config::warnings::risks;
use crate::policy::{Role, Rule, Service};

pub type PlacedService = Spanned<Arc<Service>>;

#[derive(Default)]
pub struct Definitions {
    /// How many services come before these.
    pub first_index: usize,
    pub services: Vec<PlacedService>,
    /// The name of an agent's service, and a companion service that its preset adds.
    pub companions: Vec<(String, Arc<Service>)>,
    pub rules: Vec<Rule>,
    pub roles: Vec<Spanned<Arc<Role>>>,
    pub agents: Vec<ConfiguredAgent>,
    pub claims: Vec<FileClaim>,
    pub warnings: Vec<Diagnostic>,
}

impl Definitions {
    /// Compiles a file's services. `given` are those of the policy that it may use too.
    pub fn add_services(
        &mut self,
        entries: Vec<ServiceEntry>,
        given: &[PlacedService],
        context: &mut CompileContext,
    ) -> Result<(), Diagnostic> {
        let mut rules = RuleListCompiler::default();
        for (index, entry) in (self.first_index..).zip(entries) {
            let (name, mut typed) = (entry.name, entry.typed);
            let preset = presets::apply_preset(&mut typed, entry.base, &mut self.warnings)?;
            let value = service::compile(index, &name, &typed, &preset, context)?;
            service::check_secret_hosts(&value, context.secrets).map_err(|why| name.error(why))?;
            let (value, at) = (Arc::new(value), name.at);
            (self.companions).extend(entry.owner.map(|owner| (owner, value.clone())));
            risks::check_service(&value, at, &typed, &preset, &mut self.warnings);
            rules.add(&value, &typed, &preset, context, &mut self.warnings)?;
            self.claim(Claim::Service(value.name.clone()), &name, context);
            self.services.push(Spanned { value, at });
        }
        let visible = [given, &self.services].concat();
        tunnels::check(&visible, &mut self.warnings)?;
        self.rules = rules.finish(&visible)?;
        Ok(())
    }

    pub fn rules_of(&self, service: &Service) -> &[Rule] {
        let start = |index| (self.rules).partition_point(|rule| rule.service.index < index);
        let range = start(service.index)..start(service.index + 1);
        self.rules.get(range).unwrap_or_default()
    }

    pub fn append(&mut self, other: Self) {
        self.services.extend(other.services);
        self.companions.extend(other.companions);
        self.rules.extend(other.rules);
        self.roles.extend(other.roles);
        self.agents.extend(other.agents);
        self.claims.extend(other.claims);
        self.warnings.extend(other.warnings);
    }

    pub fn claim<T>(&mut self, value: Claim, place: &Spanned<T>, context: &CompileContext) {
        self.claims.push(FileClaim {
            team: context.kind.team(),
            claim: Spanned {
                value,
                at: place.at,
            },
        });
    }
}
