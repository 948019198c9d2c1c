//! The hosts at which git in the sandbox can use HTTPS in place of SSH.

use super::RunPlan;
use crate::common::{Host, Scheme};
use crate::policy::{HostMap, NamePattern};
use crate::sandbox::files::GitHosts;

#[derive(Default)]
pub struct HttpsHosts {
    ports: HostMap<u16>,
    exact: Vec<String>,
}

impl HttpsHosts {
    pub fn of(plan: &RunPlan) -> Self {
        let services = plan.services().iter();
        let patterns = services
            .filter(|service| !service.tunnel)
            .flat_map(|service| &service.hosts);
        let mut hosts = Self::default();
        for pattern in patterns.filter(|pattern| pattern.scheme == Scheme::Https) {
            hosts.ports.insert(&pattern.names, pattern.port);
            if let NamePattern::Exact(host) = &pattern.names {
                hosts.exact.push(host.as_str().into());
            }
        }
        hosts
    }
}

impl GitHosts for HttpsHosts {
    fn named(&self) -> &[String] {
        &self.exact
    }

    fn https_base(&self, host: &str) -> Option<String> {
        let host = Host::parse(host).ok()?;
        Some(
            match self.ports.get(&host).min_by_key(|&&port| port != 443)? {
                443 => format!("https://{}/", host.as_str()),
                port => format!("https://{}:{port}/", host.as_str()),
            },
        )
    }
}
