//! `keystile run`: a gateway of its own for one command, and a jail around the command.

mod agents;
mod confinement;
mod keys;
mod ports;
mod programs;
mod rules;
mod summary;
mod toolchains;
mod walls;

use std::ffi::OsString;
use std::fs::{DirBuilder, OpenOptions};
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};

use super::env::{ProxyUrl, variables};
use super::gateway_flags::GatewayFlags;
use super::logging::{self, Level, announce};
use super::{Outcome, runtime};
use crate::app::{App, Listen, Options};
use crate::audit::Destination;
use crate::config::Config;
use crate::jail::files::{Grants, View};
use crate::jail::process::{Confinement, Ending, Jail, Job, run_unconfined};
use crate::jail::{self, Stage};
use crate::policy::Policy;
use crate::sandbox::{ANONYMOUS, Params, Sandbox};
use crate::text::printable;
use crate::tls;
use confinement::ConfinementFlags;
pub use confinement::positive_duration;
use ports::{PortFlags, Ports};
use summary::Reporter;

/// The command is gone, so this only lets the last records be written.
const DRAIN: Duration = Duration::from_millis(200);

/// Run a command whose only way out is the gateway
///
/// The command runs under bubblewrap, with placeholders for secrets. The system is read-only, the
/// working folder writable, and the rest of home hidden. Standard output and the exit status are
/// the command's; what it was allowed and refused follows on standard error.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gateway: GatewayFlags,
    /// The command's role [default: the policy's only one]
    #[arg(long, env = "KEYSTILE_ROLE", value_name = "ROLE")]
    role: Option<String>,
    /// A value for one of the role's parameters (repeatable)
    #[arg(
        long,
        env = "KEYSTILE_PARAM",
        value_name = "K=V",
        value_delimiter = ','
    )]
    param: Vec<String>,
    /// The sandbox's name in the audit log [default: run- and the start of its id]
    #[arg(long, env = "KEYSTILE_NAME", value_name = "NAME")]
    name: Option<String>,
    /// Pass on this variable, or set it with NAME=VALUE (repeatable)
    #[arg(long, env = "KEYSTILE_ENV", value_name = "NAME")]
    env: Vec<String>,
    /// Let the command read this folder or file (repeatable)
    #[arg(long, env = "KEYSTILE_READ", value_name = "DIR")]
    read: Vec<PathBuf>,
    /// Let the command change this folder or file (repeatable)
    #[arg(long, env = "KEYSTILE_WRITE", value_name = "DIR")]
    write: Vec<PathBuf>,
    #[command(flatten)]
    confinement: ConfinementFlags,
    #[command(flatten)]
    ports: PortFlags,
    /// Only set the variables: the command can go round the gateway and read your files
    #[arg(long, env = "KEYSTILE_NO_ISOLATION", value_parser = clap::builder::BoolishValueParser::new())]
    no_isolation: bool,
    #[arg(long, hide = true)]
    stage: Option<Stage>,
    /// The command and its arguments
    #[arg(
        value_name = "CMD",
        trailing_var_arg = true,
        required_unless_present = "stage"
    )]
    command: Vec<OsString>,
}

/// What is settled before anything starts.
pub struct Plan {
    pub config: Config,
    pub sandbox: Arc<Sandbox>,
    pub state_dir: PathBuf,
    pub log: PathBuf,
    pub program: OsString,
    pub isolated: bool,
}

/// A jail that waits for its command.
struct Isolation {
    jail: Jail,
    view: View,
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    if let Some(stage) = args.stage {
        return stage.run().map(|()| Outcome::Yes);
    }
    logging::start(args.gateway.log_level.unwrap_or(Level::Warn));
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let mut options = args.gateway.options(Listen::Address(any_port))?;
    let config = options.source.load()?;
    let sandbox = Arc::new(args.sandbox(&config.policy)?);
    options.sandbox = Some(sandbox.clone());
    if args.gateway.audit_log.is_none() {
        options.audit_log = Destination::File(own_log(&options.state_dir, &sandbox)?);
    }
    let Destination::File(log) = options.audit_log.clone() else {
        bail!("standard output is the command's alone; give --audit-log a file");
    };

    let plan = Plan {
        config,
        sandbox,
        state_dir: options.state_dir.clone(),
        log,
        program: args.command.first().context("name a command")?.clone(),
        isolated: !args.no_isolation,
    };
    agents::advise(&plan);
    let reporter = Reporter::new(&plan);
    let confinement = args.confinement.settle(&plan)?;
    let mut ports = args.ports.bind(&plan)?;
    let isolation = args.isolate(&plan.config, &mut options, &plan.log, &confinement)?;
    if let Some(isolation) = &isolation {
        ports.attach(&isolation.jail, &mut options)?;
    }
    let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let work = args.supervise(&plan, options, isolation, confinement, ports, &reporter);
    let ending = runtime::block_on(threads, work)?;
    args.explain(&ending);
    reporter.print(&plan);
    std::process::exit(ending.status())
}

impl Args {
    fn sandbox(&self, policy: &Policy) -> anyhow::Result<Sandbox> {
        let mut params = Params::new();
        for given in &self.param {
            let (name, value) = given.split_once('=').context("--param takes K=V")?;
            let earlier = params.insert(name.into(), value.into());
            ensure!(earlier.is_none(), "--param {} is repeated", printable(name));
        }
        let role = match (self.role.as_deref(), policy.roles()) {
            (None, []) if params.is_empty() => None,
            (_, []) => bail!("the policy has no `roles`, so --role and --param mean nothing"),
            (None, [only]) => Some(only),
            (name, roles) => Some(name.and_then(|name| policy.role(name)).with_context(|| {
                let names: Vec<_> = roles.iter().map(|role| &*role.name).collect();
                format!("--role must be one of: {}", names.join(", "))
            })?),
        };
        if let Some(role) = role {
            role.check_params(&params).map_err(|why| anyhow!(why))?;
        }
        let id = fastrand::u128(..);
        let name = (self.name.clone()).unwrap_or_else(|| format!("run-{:08x}", id >> 96));
        ensure!(
            (1..=128).contains(&name.len()) && printable(&name) == name,
            "--name takes 1 to 128 bytes of printable text"
        );
        let lifetime = role.and_then(|role| role.lifetime);
        Ok(Sandbox::new(
            format!("{id:032x}").into(),
            name.into(),
            role.map_or(ANONYMOUS.into(), |role| role.name.clone()),
            params,
            lifetime.and_then(|lifetime| SystemTime::now().checked_add(lifetime)),
        ))
    }

    /// Builds the jail, and has the gateway listen inside it.
    fn isolate(
        &self,
        config: &Config,
        options: &mut Options,
        log: &Path,
        confinement: &Confinement,
    ) -> anyhow::Result<Option<Isolation>> {
        if self.no_isolation {
            ensure!(
                self.read.is_empty() && self.write.is_empty(),
                "--no-isolation cannot enforce --read or --write"
            );
            announce(
                "no isolation: only the variables are set, so the command can go round the \
                 gateway and read whatever you can, secrets included",
            );
            return Ok(None);
        }
        Jail::check_system()?;
        // Only what exists can be covered.
        private_folder(&options.state_dir)?;
        if self.gateway.audit_log.is_some() && !log.exists() {
            let mut new = OpenOptions::new();
            (new.append(true).create(true).mode(0o640).open(log))
                .with_context(|| format!("cannot open the audit log {}", log.display()))?;
        }
        let grants = Grants {
            working: std::env::current_dir().context("cannot find the working folder")?,
            home: dirs::home_dir(),
            read: self.read.clone(),
            write: self.write.clone(),
        };
        let guarded = walls::guarded(config, options, &self.gateway, log)?;
        let view = View::new(&grants, &guarded)?;
        walls::check_commands(config, &view)?;
        view.warnings.iter().for_each(|warning| announce(warning));
        let (jail, listener) = Jail::start(&view, confinement)?;
        options.listen = Listen::Socket(listener);
        Ok(Some(Isolation { jail, view }))
    }

    async fn supervise(
        &self,
        plan: &Plan,
        options: Options,
        isolation: Option<Isolation>,
        confinement: Confinement,
        mut ports: Ports,
        reporter: &Reporter,
    ) -> anyhow::Result<Ending> {
        let app = App::start(options).await?;
        let ending = async {
            keys::check(plan, &app).await?;
            let view = isolation.as_ref().map(|isolation| &isolation.view);
            let mut additions = agents::additions(plan);
            if plan.isolated {
                additions.extend(toolchains::additions(plan, &app)?);
                additions.extend(ports.serve(&app)?);
            }
            let bundles = view.map_or(&*plan.state_dir, |_| Path::new(jail::OWN_FOLDER));
            let mut ours = variables(
                &ProxyUrl::of_listener(app.proxy_address)?,
                &bundles.join(tls::BUNDLE_FILE),
                &plan.config.policy.placeholders(&plan.sandbox.role),
            )?;
            ours.extend(additions.variables);
            let home = view.map(|view| view.home.as_path());
            let holds_secret = |value: &[u8]| app.secrets().finds(value);
            let secret = plan.config.secrets.variables();
            let job = Job {
                program: plan.program.clone(),
                args: self.command.iter().skip(1).cloned().collect(),
                env: jail::environment(&self.env, &secret, holds_secret, ours, home)?,
                confinement,
            };
            reporter.follow(plan, &app);
            match isolation {
                Some(Isolation { jail, .. }) => {
                    let recorder = programs::recorder(plan, &app);
                    (jail.run(job, &plan.state_dir, recorder, std::future::pending())).await
                }
                None => run_unconfined(job).await,
            }
        };
        let ending = ending.await;
        app.stop(tokio::time::sleep(DRAIN)).await;
        ending
    }

    fn explain(&self, ending: &Ending) {
        let program = self.command.first().map(|name| name.to_string_lossy());
        let program = printable(&program.unwrap_or_default());
        announce(&match ending {
            Ending::Exited(_) | Ending::Signalled(_) => return,
            Ending::TimedOut => format!("{program} was ended by --timeout"),
            Ending::NotFound if self.no_isolation => format!("{program} was not found"),
            Ending::NotFound => format!(
                "{program}, or its interpreter, was not found in the sandbox; if it is installed, \
                 pass its folder to --read"
            ),
            Ending::NotStarted(why) => format!("cannot start {program}: {why}"),
            Ending::Breached(why) => format!("{program} was killed: {why}"),
        });
    }
}

/// Runs share the state folder, and a log has one writer.
fn own_log(state_dir: &Path, sandbox: &Sandbox) -> anyhow::Result<PathBuf> {
    let folder = state_dir.join("runs");
    private_folder(&folder)?;
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let now = now.replace(['-', ':'], "");
    Ok(folder.join(format!("{now}-{}.jsonl", sandbox.id)))
}

fn private_folder(path: &Path) -> anyhow::Result<()> {
    (DirBuilder::new().recursive(true).mode(0o700).create(path))
        .with_context(|| format!("cannot make the folder {}", path.display()))
}
