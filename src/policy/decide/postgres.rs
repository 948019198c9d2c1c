//! The verdict on a PostgreSQL session, which depends only on its host, port and database.

use super::view::CallerPolicy;
use crate::common::{Host, Refusal};
use crate::policy::{Auth, Caller, NamePattern, Permit, Policy, Service};
use crate::protocols::postgres::DatabaseTarget;

const MAX_QUOTED: usize = 8;

impl Policy {
    pub fn has_databases(&self) -> bool {
        self.services.iter().any(|it| it.postgres.is_some())
    }

    pub fn judge_database(
        &self,
        caller: Caller,
        target: &DatabaseTarget,
    ) -> Result<Permit, Refusal> {
        let own = CallerPolicy::new(self, caller)?.decide_database(target)?;
        self.narrow_permit(caller, own, |view| view.allow_database(target))
    }

    /// Finds a database by its name alone, for a client that cannot say which host it wants. The
    /// host is its service's first exact one. The result must still be judged.
    pub fn find_database(
        &self,
        role: &str,
        name: &str,
        port: Option<u16>,
    ) -> Result<DatabaseTarget, Refusal> {
        let reachable = (self.services_of(role).iter())
            .filter_map(|service| Some((&**service, exact_host(service, port)?)));
        let mut found = reachable.clone().filter(|(it, _)| it.has_database(name));
        let why = match found.next() {
            Some((_, (host, port))) if found.all(|(_, other)| other == (host, port)) => {
                return Ok(DatabaseTarget::new(host.clone(), port, name));
            }
            Some(_) => "services on different hosts have a database of that name".to_owned(),
            None => no_such_database(reachable.map(|(service, _)| service)),
        };
        Err(Refusal::NoRule {
            service: None,
            why: why.into(),
        })
    }
}

impl CallerPolicy<'_> {
    /// For an ancestor or a boundary, whose tunnel to the server lets any session out.
    pub fn allow_database(self, target: &DatabaseTarget) -> Result<Permit, Refusal> {
        (self.allow_tunnel(&target.host, target.port)).or_else(|_| self.decide_database(target))
    }
    pub fn decide_database(self, target: &DatabaseTarget) -> Result<Permit, Refusal> {
        let DatabaseTarget { host, port, .. } = target;
        self.policy.check_blocks(host)?;
        let entries = (self.host_entries(host)).filter(|entry| entry.pattern.port == *port);
        let mut services = Vec::from_iter(entries.map(|entry| &entry.services.first));
        services.retain(|service| service.postgres.is_some());
        services.sort_by_key(|service| service.index);
        services.dedup_by_key(|service| service.index);
        if let Some(service) = (services.iter()).find(|it| it.has_database(target.database())) {
            return Ok(Permit {
                auth: Auth::Inject,
                ..self.permit_for(Some(service))
            });
        }
        let why = match services.is_empty() {
            true => format!("no `postgres` service of this sandbox lists {host}:{port}"),
            false => no_such_database(services.iter().map(|service| &***service)),
        };
        Err(Refusal::NoRule {
            service: services.first().map(|service| service.name.clone()),
            why: why.into(),
        })
    }
}

fn exact_host(service: &Service, port: Option<u16>) -> Option<(&Host, u16)> {
    let mut hosts = service.hosts.iter();
    hosts.find_map(|pattern| match &pattern.names {
        NamePattern::Exact(host) if port.is_none_or(|port| port == pattern.port) => {
            Some((host, pattern.port))
        }
        _ => None,
    })
}

/// It does not quote the name that the client sent, which could be a secret.
fn no_such_database<'a>(services: impl Iterator<Item = &'a Service>) -> String {
    let names = services
        .flat_map(|it| &it.postgres)
        .flat_map(|it| &it.databases);
    let mut quoted = names.map(|name| format!("`{name}`"));
    let shown = Vec::from_iter(quoted.by_ref().take(MAX_QUOTED)).join(", ");
    let allowed = match quoted.next() {
        _ if shown.is_empty() => "none".to_owned(),
        Some(_) => format!("{shown} and more"),
        None => shown,
    };
    format!("the policy does not list that database. Here it allows {allowed}")
}
