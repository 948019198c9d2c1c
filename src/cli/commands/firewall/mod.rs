//! `keystile firewall`: the nftables rules that leave a sandbox no way out but the gateway.

mod rules;

use std::io::{self, Write};
use std::num::NonZeroU16;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use clap::value_parser;

use crate::cli::Outcome;
use rules::{ConfinedUsers, FirewallRules};

/// Print or apply the nftables rules that force traffic through the gateway
///
/// By default the rules confine the whole network namespace, which should be a pod's: on a host
/// they would cut off every service, SSH included. There, use --agent-uid.
///
/// TCP is redirected to `serve --transparent` and DNS to `serve --dns-listen`, both on loopback.
/// All else is rejected. To undo: nft delete table inet keystile
#[derive(clap::Args)]
pub struct FirewallArgs {
    /// Load the rules with nft, replacing earlier ones in one step; needs CAP_NET_ADMIN
    #[arg(long, env = "KEYSTILE_APPLY", value_parser = clap::builder::BoolishValueParser::new())]
    apply: bool,
    /// The one user that may go out; the default is the container image's
    #[arg(long, env = "KEYSTILE_GATEWAY_UID", value_name = "UID")]
    #[arg(default_value = "31280", value_parser = uid())]
    gateway_uid: u32,
    /// Confine only this user, and leave the rest of the host alone (repeatable)
    #[arg(long, env = "KEYSTILE_AGENT_UID", value_name = "UID")]
    #[arg(value_delimiter = ',', value_parser = uid(), conflicts_with = "gateway_uid")]
    agent_uid: Vec<u32>,
    /// The port of `serve --transparent`
    #[arg(long, env = "KEYSTILE_TRANSPARENT_PORT", value_name = "PORT")]
    #[arg(default_value = "3129")]
    transparent_port: NonZeroU16,
    /// The port of `serve --dns-listen`
    #[arg(long, env = "KEYSTILE_DNS_PORT", value_name = "PORT")]
    #[arg(default_value = "3153")]
    dns_port: NonZeroU16,
    /// With --agent-uid: the host's own TCP ports that stay open to it, such as the proxy's
    #[arg(long, env = "KEYSTILE_LOCAL_PORT", value_name = "PORT")]
    #[arg(value_delimiter = ',', default_value = "3128", requires = "agent_uid")]
    local_port: Vec<NonZeroU16>,
    /// A TCP port on which the agent may answer callers, unjudged and unrecorded (repeatable)
    #[arg(long, env = "KEYSTILE_INBOUND_PORT", value_name = "PORT")]
    #[arg(value_delimiter = ',')]
    inbound_port: Vec<NonZeroU16>,
}

/// Rejects uid 0: most containers run as root, and a confined root can change its uid.
fn uid() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..i64::from(u32::MAX))
}

pub fn run(args: FirewallArgs) -> anyhow::Result<Outcome> {
    ensure!(
        args.transparent_port != args.dns_port,
        "--transparent-port and --dns-port must differ"
    );
    let confine = if args.agent_uid.is_empty() {
        ConfinedUsers::AllBut(args.gateway_uid)
    } else {
        ConfinedUsers::Only {
            uids: args.agent_uid,
            local_ports: args.local_port,
        }
    };
    let rules = FirewallRules {
        confine,
        transparent_port: args.transparent_port,
        dns_port: args.dns_port,
        inbound_ports: args.inbound_port,
    };
    if args.apply {
        apply(&rules.script())?;
    } else {
        io::stdout().write_all(rules.script().as_bytes())?;
    }
    Ok(Outcome::Yes)
}

/// nft loads a script as one transaction, so a failure leaves the earlier rules in force.
fn apply(script: &str) -> anyhow::Result<()> {
    let mut nft = (Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()))
        .spawn()
        .context("cannot run nft; install nftables and put it on PATH")?;
    let mut input = nft.stdin.take().context("nft has no input")?;
    let written = input.write_all(script.as_bytes());
    drop(input);
    ensure!(
        nft.wait()?.success(),
        "nft did not take the rules, so nothing changed; it needs CAP_NET_ADMIN and a kernel with \
         nftables NAT"
    );
    Ok(written?)
}
