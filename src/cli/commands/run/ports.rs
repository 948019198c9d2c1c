//! Publishes the sandbox's ports, and sets up the names that proxy-unaware clients can dial.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use super::RunPlan;
use crate::app::{App, AppOptions};
use crate::config::PortMapping;
use crate::proxy::{ListenerKind, PublishedPort};
use crate::sandbox::Additions;
use crate::sandbox::network::{ListedHosts, PROXY_PORT, SandboxNetwork, lacks_ipv6};
use crate::sandbox::process::SandboxProcess;

/// Only spellings that every client reads alike. The machine's host name is omitted, since clients
/// match these as suffixes: a machine called `dev` would exempt all of `*.dev`.
const NO_PROXY: &str = "localhost,127.0.0.1,::1";

#[derive(clap::Args)]
pub struct PortFlags {
    /// Make a server in the sandbox reachable on this machine's loopback (repeatable)
    #[arg(long, env = "KEYSTILE_PUBLISH", value_name = "[HOST_PORT:]PORT")]
    #[arg(value_delimiter = ',')]
    publish: Vec<PortMapping>,
}

/// Must be kept until the gateway has stopped.
#[derive(Default)]
pub struct SandboxPorts {
    role: Arc<str>,
    listed: ListedHosts,
    published: Vec<(TcpListener, ListenerKind)>,
    network: Option<Arc<SandboxNetwork>>,
}

impl PortFlags {
    /// Binds the published ports on the host. Call it before the sandbox starts.
    pub fn bind(&self, plan: &RunPlan) -> anyhow::Result<SandboxPorts> {
        if !plan.isolated {
            ensure!(
                self.publish.is_empty(),
                "--no-isolation needs no --publish: the command's servers are on this machine's \
                 loopback already"
            );
            return Ok(SandboxPorts::default());
        }
        let listed = ListedHosts::new(plan.services());
        // A flag overrides the policy's entry for its port, so that two runs can share a policy.
        let is_overridden =
            |entry: &PortMapping| self.publish.iter().any(|flag| flag.port == entry.port);
        let mut all = plan.config.run.publish.clone();
        all.retain(|entry| !is_overridden(entry));
        all.extend(&self.publish);
        all.sort();
        all.dedup();
        if let Some([one, other]) =
            (all.windows(2)).find(|pair| matches!(pair, [a, b] if a.host_port == b.host_port))
        {
            bail!("cannot publish both {one} and {other}: give each its own host port");
        }
        let mut published = Vec::new();
        for entry in all {
            let listeners = listen(entry, &listed);
            let listeners = listeners.with_context(|| format!("cannot publish {entry}"))?;
            let port = Arc::new(PublishedPort::new(entry.host_port, entry.port));
            let kind = ListenerKind::Published(port);
            published.extend(listeners.into_iter().map(|it| (it, kind.clone())));
        }
        Ok(SandboxPorts {
            role: plan.sandbox.role.clone(),
            listed,
            published,
            network: None,
        })
    }
}

/// Binds both addresses of `localhost`, or a browser could reach another server by that name.
#[expect(clippy::disallowed_methods, reason = "a published port")]
fn listen(
    PortMapping { host_port, port }: PortMapping,
    listed: &ListedHosts,
) -> anyhow::Result<Vec<TcpListener>> {
    ensure!(
        port != PROXY_PORT && !listed.occupies_port(port),
        "in the sandbox, port {port} is the gateway's, and other users of this machine could use \
         your secrets through it. Have the server listen on another port"
    );
    let mut listeners = Vec::new();
    let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    for ip in loopback {
        match TcpListener::bind((ip, host_port)) {
            Ok(listener) => listeners.push(listener),
            Err(error) if ip.is_ipv6() && lacks_ipv6(&error) => {}
            Err(error) => {
                let why = match error.kind() {
                    ErrorKind::AddrInUse => "is taken. Stop what listens there, or choose",
                    ErrorKind::PermissionDenied => "is only for root. Choose",
                    _ => return Err(error.into()),
                };
                let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
                let free = free.port();
                bail!("port {host_port} of this machine {why} another: --publish {free}:{port}");
            }
        }
    }
    Ok(listeners)
}

impl SandboxPorts {
    /// Call it after the sandbox's namespaces exist and before the gateway starts.
    pub fn attach(
        &mut self,
        process: &SandboxProcess,
        options: &mut AppOptions,
    ) -> anyhow::Result<()> {
        let listed = std::mem::take(&mut self.listed);
        let network = Arc::new(SandboxNetwork::new(process, listed)?);
        options.listeners.extend(network.listen_on_loopback()?);
        options.listeners.append(&mut self.published);
        options.proxy.namespace = Some(network.clone());
        self.network = Some(network);
        Ok(())
    }

    /// Call it after `attach` and the gateway's start, and before the command starts.
    pub fn serve(&mut self, app: &App) -> anyhow::Result<Additions> {
        let network = self.network.as_ref().context("there is no sandbox")?;
        let names = ["NO_PROXY", "no_proxy"];
        Ok(Additions {
            variables: names.map(|name| (name.into(), NO_PROXY.into())).into(),
            files: network.serve_names(app.listeners(), self.role.clone())?,
        })
    }
}
