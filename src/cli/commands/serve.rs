//! `keystile serve`: runs the gateway until a signal stops it.

use std::io::IsTerminal;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use crate::app::{self, App, Listen, admin};
use crate::cli::flags::{GatewayFlags, OidcFlags};
use crate::cli::output::{logging, stderr};
use crate::cli::sandbox_env::ProxyUrl;
use crate::cli::{Outcome, runtime};
use crate::common::runtime::tasks;
use crate::net::tls;

/// Run the gateway
///
/// The policy is reloaded when it changes and on SIGHUP. SIGTERM lets open requests finish; a
/// second signal ends them.
#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    gateway: GatewayFlags,
    /// Address of the proxy, for HTTP and SOCKS5
    #[arg(long, env = "KEYSTILE_LISTEN", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:3128")]
    listen: SocketAddr,
    /// Address for health, readiness, metrics, the admin API and the console
    #[arg(long, env = "KEYSTILE_ADMIN", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:9901")]
    admin: SocketAddr,
    /// How sandboxes reach the proxy, such as http://gateway:3128 [default: the listen address]
    #[arg(long, env = "KEYSTILE_ADVERTISE", value_name = "URL")]
    advertise: Option<ProxyUrl>,
    /// File of operators and groups, each with rights, for the admin API
    #[arg(long, env = "KEYSTILE_OPERATORS", value_name = "FILE")]
    operators: Option<PathBuf>,
    /// Without roles, serve on loopback only these users, beside the gateway's own and root
    #[arg(long, env = "KEYSTILE_AGENT_UID", value_name = "UID,...", value_parser = uids, default_value = "", hide_default_value = true)]
    agent_uid: Uids,
    /// Also take connections that a firewall redirects here (repeatable; see `keystile firewall`)
    #[arg(long, env = "KEYSTILE_TRANSPARENT", value_name = "ADDR")]
    #[arg(value_delimiter = ',')]
    transparent: Vec<SocketAddr>,
    /// Also take PostgreSQL clients here: the database's name picks the service, and the password
    /// is the sandbox's token (repeatable)
    #[arg(long, env = "KEYSTILE_POSTGRES_LISTEN", value_name = "ADDR")]
    #[arg(value_delimiter = ',')]
    postgres_listen: Vec<SocketAddr>,
    /// Take connectors here, under TLS (see `keystile connector`)
    #[arg(long, env = "KEYSTILE_CONNECTOR_LISTEN", value_name = "ADDR")]
    connector_listen: Option<SocketAddr>,

    /// Certificate chain for that port [default: one from the gateway's CA]
    #[arg(long, env = "KEYSTILE_CONNECTOR_TLS_CERT", value_name = "FILE")]
    #[arg(requires_all = ["connector_tls_key", "connector_listen"])]
    connector_tls_cert: Option<PathBuf>,

    /// Its key
    #[arg(long, env = "KEYSTILE_CONNECTOR_TLS_KEY", value_name = "FILE")]
    #[arg(requires = "connector_tls_cert")]
    connector_tls_key: Option<PathBuf>,

    /// Answer sandboxes' DNS queries here, forwarding none (repeatable)
    #[arg(long, env = "KEYSTILE_DNS_LISTEN", value_name = "ADDR")]
    #[arg(value_delimiter = ',')]
    dns_listen: Vec<SocketAddr>,
    /// The address given for every name; add an IPv6 one for sandboxes that have no IPv4
    #[arg(long, env = "KEYSTILE_DNS_ANSWER", value_name = "IP")]
    #[arg(value_delimiter = ',', default_value = "198.18.0.1")]
    dns_answer: Vec<IpAddr>,
    /// Certificate chain for TLS on the proxy's own port; a renewed one is taken up
    #[arg(long, env = "KEYSTILE_TLS_CERT", value_name = "FILE")]
    #[arg(requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, env = "KEYSTILE_TLS_KEY", value_name = "FILE")]
    #[arg(requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Certificate chain for TLS on the admin port
    #[arg(long, env = "KEYSTILE_ADMIN_TLS_CERT", value_name = "FILE")]
    #[arg(requires = "admin_tls_key")]
    admin_tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, env = "KEYSTILE_ADMIN_TLS_KEY", value_name = "FILE")]
    #[arg(requires = "admin_tls_cert")]
    admin_tls_key: Option<PathBuf>,
    /// Most connections, and most requests in flight, for one sandbox [default: 4096 under roles]
    #[arg(long, env = "KEYSTILE_MAX_PER_SANDBOX", value_name = "N")]
    max_per_sandbox: Option<NonZeroUsize>,
    /// Threads that serve connections [default: one per core]
    #[arg(long, env = "KEYSTILE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Time that open requests have to finish after SIGTERM
    #[arg(long, env = "KEYSTILE_DRAIN_TIMEOUT", value_name = "D", default_value = "25s", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    #[command(flatten, next_help_heading = "Operators' single sign-on")]
    oidc: OidcFlags,
}

#[derive(Clone)]
struct Uids(Vec<u32>);

/// The variable may be set and empty, as in the systemd unit's file.
fn uids(text: &str) -> Result<Uids, std::num::ParseIntError> {
    let each = text.split(',').map(str::trim).filter(|uid| !uid.is_empty());
    each.map(str::parse).collect::<Result<_, _>>().map(Uids)
}

pub fn run(args: ServeArgs) -> anyhow::Result<Outcome> {
    logging::start(args.gateway.log_level.unwrap_or(logging::LogLevel::Info));
    runtime::seed_random_in_background();
    let listener_tls = |cert: Option<PathBuf>, key| {
        let open = |(cert, key)| tls::RenewableCert::open(cert, key);
        cert.zip(key).map(open).transpose()
    };
    let mut options = app::AppOptions {
        admin: args.admin,
        // Drop any login, which the variable may hold for the sake of `keystile env`.
        advertise: args.advertise.map(|url| url.with_login(None).to_string()),
        operators: args.operators,
        oidc: args.oidc.settings()?,
        agent_uids: args.agent_uid.0,
        transparent: args.transparent,
        postgres_listen: args.postgres_listen,
        connector_listen: args.connector_listen,
        connector_tls: listener_tls(args.connector_tls_cert, args.connector_tls_key)
            .context("--connector-tls-cert")?,
        dns_listen: args.dns_listen,
        dns_answers: args.dns_answer,
        tls: listener_tls(args.tls_cert, args.tls_key).context("--tls-cert")?,
        admin_tls: listener_tls(args.admin_tls_cert, args.admin_tls_key)
            .context("--admin-tls-cert")?,
        ..args.gateway.options(Listen::Address(args.listen))?
    };
    options.proxy.max_per_sandbox = args.max_per_sandbox.map(NonZeroUsize::get);
    options.proxy.console = std::io::stderr().is_terminal();
    let threads = args
        .threads
        .map_or_else(std::thread::available_parallelism, Ok)?;
    stderr::start_thread()?;
    let served = runtime::run_gateway(threads, serve(options, args.drain_timeout));
    stderr::flush();
    served
}

async fn serve(options: app::AppOptions, drain_timeout: Duration) -> anyhow::Result<Outcome> {
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let audit_log = options.audit_log.clone();
    let token_file = options.state_dir.join(admin::TOKEN_FILE);
    let admin_tls = options.admin_tls.is_some();
    let app = App::start(options).await?;
    // Scripts wait for these lines, so they show at every log level.
    logging::announce(&format!("audit log {audit_log}"));
    for (what, address) in &app.other_addresses {
        logging::announce(&format!("{what} listening on {address}"));
    }
    logging::announce(&format!(
        "console at {}/console/ (sign in with the token in {})",
        app::local_url(app.admin_address, admin_tls),
        token_file.display()
    ));
    logging::announce(&format!("admin listening on {}", app.admin_address));
    logging::announce(&format!("proxy listening on {}", app.proxy_address));
    loop {
        tokio::select! {
            _ = hang_up.recv() => app.reload(),
            () = stop_signal() => break,
            () = tasks::failed() => break,
        }
    }
    tracing::info!("draining");
    let deadline = async {
        tokio::select! {
            _ = tokio::time::timeout(drain_timeout, stop_signal()) => {}
            // With a background task dead, the policy may no longer be enforced on open streams.
            () = tasks::failed() => {}
        }
    };
    app.stop(deadline).await;
    Ok(Outcome::Yes)
}
