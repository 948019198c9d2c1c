//! Ports into the sandbox, and the names that it can dial without knowing of a proxy.

use super::Plan;
use crate::app::{App, Options};
use crate::jail::Additions;
use crate::jail::process::Jail;
use crate::policy::{Names, Policy};

#[derive(clap::Args)]
pub struct PortFlags {}

/// Lasts as long as the gateway.
pub struct Ports {
    no_proxy: String,
}

impl PortFlags {
    /// Before anything starts.
    pub fn bind(&self, plan: &Plan) -> anyhow::Result<Ports> {
        Ok(Ports {
            no_proxy: own_loopback(&plan.config.policy),
        })
    }
}

impl Ports {
    /// Once the sandbox's namespaces exist, before the gateway starts. Only under isolation.
    pub fn attach(&mut self, _jail: &Jail, _options: &mut Options) -> anyhow::Result<()> {
        Ok(())
    }

    /// Once the gateway runs, before the command starts. Only under isolation.
    pub fn serve(&mut self, _app: &App) -> anyhow::Result<Additions> {
        let names = ["NO_PROXY", "no_proxy"];
        Ok(Additions {
            variables: names
                .map(|name| (name.into(), self.no_proxy.clone()))
                .into(),
            files: Vec::new(),
        })
    }
}

/// NO_PROXY in the jail, whose loopback is its own: the command reaches the servers that it
/// starts. A name that a service lists still goes to the gateway.
fn own_loopback(policy: &Policy) -> String {
    let is_listed = |name: &str| {
        let mut hosts = policy.services().iter().flat_map(|service| &service.hosts);
        hosts.any(|pattern| match &pattern.names {
            Names::Exact(host) | Names::OneLabelUnder(host) | Names::AnyUnder(host) => {
                host.as_str() == name || host.as_str().ends_with(&format!(".{name}"))
            }
            Names::All => false,
        })
    };
    let names = ["localhost", "127.0.0.1"].into_iter();
    let unlisted: Vec<_> = names.filter(|name| !is_listed(name)).collect();
    unlisted.join(",")
}
