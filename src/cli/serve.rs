//! `keystile serve`

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use super::ca::CaFlags;
use super::flags::{StateFlags, name_server};
use super::policy_flags::PolicyFlags;
use super::{Outcome, logging, runtime};
use crate::app::{self, App};
use crate::audit::Destination;
use crate::proxy;

/// Run the gateway
///
/// The policy is reloaded when it changes and on SIGHUP. SIGTERM lets open requests finish; a
/// second signal ends them.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFlags,
    /// Address of the proxy
    #[arg(
        long,
        env = "KEYSTILE_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:3128"
    )]
    listen: SocketAddr,
    /// Address for health, readiness and metrics
    #[arg(
        long,
        env = "KEYSTILE_ADMIN",
        value_name = "ADDR",
        default_value = "127.0.0.1:9901"
    )]
    admin: SocketAddr,
    /// Serve unidentified clients on an address other than loopback
    #[arg(long, env = "KEYSTILE_ALLOW_ANONYMOUS", value_parser = clap::builder::BoolishValueParser::new())]
    allow_anonymous: bool,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    ca: CaFlags,
    /// Audit log, or - for standard output [default: audit.jsonl in the state folder]
    #[arg(long, env = "KEYSTILE_AUDIT_LOG", value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Name server for origins' names [default: the system's]
    #[arg(long, env = "KEYSTILE_DNS", value_name = "ADDR", value_parser = name_server)]
    dns: Option<SocketAddr>,
    /// Threads that serve connections [default: one per core]
    #[arg(long, env = "KEYSTILE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Most client connections at once
    #[arg(
        long,
        env = "KEYSTILE_MAX_CONNECTIONS",
        value_name = "N",
        default_value = "20000"
    )]
    max_connections: NonZeroUsize,
    /// Time that a client has for a request's headers or a TLS handshake
    #[arg(long, env = "KEYSTILE_HEAD_TIMEOUT", value_name = "D", default_value = "30s", value_parser = humantime::parse_duration)]
    head_timeout: Duration,
    /// Time that open requests have to finish after SIGTERM
    #[arg(long, env = "KEYSTILE_DRAIN_TIMEOUT", value_name = "D", default_value = "25s", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    /// How much to say on standard error
    #[arg(
        long,
        env = "KEYSTILE_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: logging::Level,
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    logging::start(args.log_level);
    let state_dir = args.state.dir()?;
    let options = app::Options {
        source: args.policy.source(),
        listen: args.listen,
        admin: args.admin,
        allow_anonymous: args.allow_anonymous,
        imported_ca: args.ca.imported(),
        audit_log: match args.audit_log {
            Some(path) if path.as_os_str() == "-" => Destination::Stdout,
            path => Destination::File(path.unwrap_or_else(|| state_dir.join("audit.jsonl"))),
        },
        state_dir,
        dns: args.dns,
        proxy: proxy::Settings {
            max_connections: app::connection_cap(args.max_connections.get()),
            head_timeout: args.head_timeout,
            console: std::io::stderr().is_terminal(),
        },
    };
    let threads = args
        .threads
        .map_or_else(std::thread::available_parallelism, Ok)?;
    runtime::block_on(threads, serve(options, args.drain_timeout))
}

async fn serve(options: app::Options, drain_timeout: Duration) -> anyhow::Result<Outcome> {
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut told_to_stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let audit_log = options.audit_log.clone();
    let app = App::start(options).await?;
    // Scripts wait for these lines, so they show at every log level.
    logging::announce(&format!("audit log {audit_log}"));
    logging::announce(&format!("admin listening on {}", app.admin_address));
    logging::announce(&format!("proxy listening on {}", app.proxy_address));
    loop {
        tokio::select! {
            _ = hang_up.recv() => app.reload(),
            () = told_to_stop() => break,
        }
    }
    tracing::info!("draining");
    let deadline = async {
        let _ = tokio::time::timeout(drain_timeout, told_to_stop()).await;
    };
    app.stop(deadline).await;
    Ok(Outcome::Yes)
}
