//! `keystile env`: the variables that point a sandbox's tools at the gateway.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::cli::Outcome;
use crate::cli::flags::{CaFlags, PolicyFlags, StateFlags};
use crate::cli::output::announce;
use crate::cli::sandbox_env::{EnvFormat, ProxyUrl, variables};
use crate::config::choose_role;
use crate::net::tls;
use crate::policy::Identify;

/// Print a sandbox's variables: the proxy, the CA bundle for each toolchain, and placeholders
///
/// The output holds no secret. Use it as `eval "$(keystile env)"`, or save `--format docker` for
/// `docker run --env-file`. If there is no CA yet, this makes it.
#[derive(clap::Args)]
pub struct EnvArgs {
    /// Give the placeholders of this role's services only
    #[arg(long, env = "KEYSTILE_ROLE")]
    role: Option<String>,
    /// How to print them
    #[arg(long, env = "KEYSTILE_FORMAT", value_enum, default_value = "shell")]
    format: EnvFormat,
    /// How sandboxes reach the gateway, such as http://gateway:3128 [default: the listen address]
    #[arg(long, env = "KEYSTILE_ADVERTISE", value_name = "URL")]
    advertise: Option<ProxyUrl>,
    /// Where the sandbox sees ca-bundle.pem, with ca-bundle.jks beside it for Java [default: in
    /// the state folder]
    #[arg(long, env = "KEYSTILE_BUNDLE_PATH", value_name = "PATH")]
    bundle_path: Option<PathBuf>,
    /// The address that `serve` listens on
    #[arg(long, env = "KEYSTILE_LISTEN", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:3128")]
    listen: SocketAddr,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    ca: CaFlags,
}

pub fn run(args: EnvArgs) -> anyhow::Result<Outcome> {
    let config = args.policy.source().load()?;
    args.policy.require_acceptance(&config, &args.state)?;
    let policy = &config.policy;
    let dir = args.state.dir()?;
    let proxy = match args.advertise {
        Some(url) => url,
        None => ProxyUrl::from_listener(args.listen)?,
    };
    let bundle = (args.bundle_path).unwrap_or_else(|| dir.join(tls::BUNDLE_FILE));
    let (placeholders, agents): (_, Vec<_>) =
        match (choose_role(policy, args.role.as_deref()), &args.role) {
            (Ok(role), _) => (policy.placeholders(role), config.agents_of(role).collect()),
            (Err(why), Some(_)) => anyhow::bail!(why),
            // Placeholders and agent variables are not secret, so one set may serve every role.
            (Err(_), None) => {
                let services = policy.services().iter();
                let placeholders = services.flat_map(|s| s.placeholders.clone());
                (placeholders.collect(), config.agents.iter().collect())
            }
        };
    let mut all = variables(
        &proxy,
        &policy.unlisted_loopback(args.role.as_deref()),
        &bundle,
        &placeholders,
    )?;
    for (name, value) in agents.iter().flat_map(|used| &used.agent.variables) {
        if all.iter().all(|(taken, _)| taken != name) {
            all.push((name.clone(), value.clone()));
        }
    }
    let text = args.format.render(&all)?;
    tls::ensure_published(&dir, args.ca.imported().as_ref())?;
    let chosen = |name: &str| args.role.as_deref().is_none_or(|role| role == name);
    let roles = policy.roles().iter().filter(|role| chosen(&role.name));
    let mut methods = roles.flat_map(|role| &role.identify);
    let by_address = methods.any(|method| matches!(method, Identify::Network(_)));
    if !policy.is_anonymous() && !by_address && proxy.login().is_none() {
        announce(
            "the policy has roles, so a sandbox must log in: put its token into --advertise, or \
             use `keystile sandbox create --format`",
        );
    }
    io::stdout().write_all(text.as_bytes())?;
    Ok(Outcome::Yes)
}
