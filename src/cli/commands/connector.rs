//! `keystile connector`: lets gateways reach servers in a network that takes no inbound connection.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::app::connector::{AllowedOrigin, Connector};
use crate::cli::flags::NetworkFlags;
use crate::cli::output::logging::{self, LogLevel};
use crate::cli::{Outcome, runtime};
use crate::common::{Origin, Scheme};
use crate::config::check_name;
use crate::net::descriptors;

/// Let gateways reach servers in this network, with no inbound port
///
/// It dials out to each gateway's --connector-listen, and reconnects by itself. A service with
/// `upstream.via: NAME` is then reached through it. Run it twice for failover.
#[derive(clap::Args)]
pub struct ConnectorArgs {
    /// A gateway, such as https://gateway.example:3130 (repeatable: one for each replica)
    #[arg(long, env = "KEYSTILE_GATEWAY", value_name = "URL", required = true)]
    #[arg(num_args = 1.., value_delimiter = ',', value_parser = gateway_url)]
    gateway: Vec<Origin>,

    /// Its name under `connectors` in the gateway's policy
    #[arg(long, env = "KEYSTILE_NAME", value_name = "NAME", value_parser = name)]
    name: String,

    /// File that holds its token
    #[arg(long, env = "KEYSTILE_TOKEN_FILE", value_name = "FILE")]
    token_file: PathBuf,

    /// A server that gateways may reach. HOST may have a wildcard or be a network (repeatable)
    #[arg(
        long,
        env = "KEYSTILE_ALLOW",
        value_name = "HOST:PORT",
        required = true
    )]
    #[arg(num_args = 1.., value_delimiter = ',')]
    allow: Vec<AllowedOrigin>,

    /// CA certificates for the gateway, beside the system's: usually ca.pem from its state folder
    #[arg(long, env = "KEYSTILE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,

    #[command(flatten)]
    network: NetworkFlags,

    /// How much to say on standard error
    #[arg(
        long,
        env = "KEYSTILE_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: LogLevel,
}

fn gateway_url(text: &str) -> Result<Origin, &'static str> {
    let authority = text
        .strip_prefix("https://")
        .map(|it| it.trim_end_matches('/'));
    (authority.and_then(|it| Origin::parse(Scheme::Https, it).ok()))
        .ok_or("expected https://HOST:PORT")
}

fn name(text: &str) -> Result<String, &'static str> {
    check_name(text).map(Into::into)
}

pub fn run(args: ConnectorArgs) -> anyhow::Result<Outcome> {
    logging::start(args.log_level);
    descriptors::raise_limit();
    let connector = Arc::new(Connector {
        name: args.name,
        token_file: args.token_file,
        ca_file: args.ca_file,
        allowed: args.allow,
        dialer: args.network.dialer()?,
        requester: Arc::default(),
    });
    connector.check_files()?;
    runtime::block_on(std::thread::available_parallelism()?, async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let links = args
            .gateway
            .into_iter()
            .map(|it| connector.clone().stay_connected(it));
        let mut links = JoinSet::from_iter(links);
        tokio::select! {
            _ = terminate.recv() => Ok(Outcome::Yes),
            _ = interrupt.recv() => Ok(Outcome::Yes),
            Some(Err(failure)) = links.join_next() => Err(failure.into()),
        }
    })
}
