//! `keystile run`: a gateway of its own for one command, and a jail around the command.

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
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::env::{ProxyUrl, variables};
use super::gateway_flags::GatewayFlags;
use super::logging::{self, Level, announce};
use super::{Outcome, runtime};
use crate::app::{App, Listen, Options};
use crate::audit::Destination;
use crate::config::Config;
use crate::jail::{self, Ending, Grants, Jail, Job, Stage, Terminal, View};
use crate::policy::Policy;
use crate::quota::Measure;
use crate::sandbox::{ANONYMOUS, Params, Sandbox};
use crate::text::printable;
use crate::tls;
use summary::Summary;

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
    /// End the command and all that it started after this long, with status 124
    #[arg(long, env = "KEYSTILE_TIMEOUT", value_name = "D", value_parser = positive_duration)]
    timeout: Option<Duration>,
    /// Most CPU time for each process
    #[arg(long, env = "KEYSTILE_CPU_TIME", value_name = "D", value_parser = positive_duration)]
    cpu_time: Option<Duration>,
    /// Most memory for each process, such as 2GiB
    #[arg(long, env = "KEYSTILE_MEMORY", value_name = "SIZE", value_parser = memory)]
    memory: Option<u64>,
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

    let terminal = Terminal::controlling();
    let isolation = args.isolate(&config, &mut options, &log, terminal.is_some())?;
    let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let work = args.supervise(&config, options, &sandbox, isolation, terminal.is_some());
    let (ending, summary) = runtime::block_on(threads, work)?;
    if let Some(terminal) = terminal {
        terminal.restore(&ending);
    }
    args.explain(&ending);
    announce(&summary.render(&config.policy, &sandbox.role, &log));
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
        on_terminal: bool,
    ) -> anyhow::Result<Option<Isolation>> {
        if self.no_isolation {
            let has_caps = self.cpu_time.is_some() || self.memory.is_some();
            ensure!(
                self.read.is_empty() && self.write.is_empty() && !has_caps,
                "--no-isolation cannot enforce --read, --write, --cpu-time or --memory"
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
        let (jail, listener) = Jail::start(&view, on_terminal, self.memory)?;
        options.listen = Listen::Socket(listener);
        Ok(Some(Isolation { jail, view }))
    }

    async fn supervise(
        &self,
        config: &Config,
        options: Options,
        sandbox: &Sandbox,
        isolation: Option<Isolation>,
        on_terminal: bool,
    ) -> anyhow::Result<(Ending, Summary)> {
        let (source, state_dir) = (options.source.clone(), options.state_dir.clone());
        let app = App::start(options).await?;
        let summary = Arc::new(Mutex::new(Summary::default()));
        let reloaded = Arc::new(Notify::new());
        app.audit().tap({
            let (summary, reloaded) = (summary.clone(), reloaded.clone());
            move |line| {
                let Ok(record) = serde_json::from_slice::<summary::Record>(line) else {
                    return;
                };
                match record.event.as_str() {
                    "policy" => reloaded.notify_one(),
                    _ => summary.lock().add(record),
                }
            }
        });

        let ending = async {
            let view = isolation.as_ref().map(|isolation| &isolation.view);
            let job = self.job(config, sandbox, &app, &state_dir, view)?;
            match isolation {
                Some(Isolation { jail, view }) => {
                    let breach = walls::outgrown(&view, source, &reloaded);
                    jail.run(job, &view, &state_dir, breach).await
                }
                None => jail::run_unconfined(job, on_terminal).await,
            }
        };
        let ending = ending.await;
        app.stop(tokio::time::sleep(DRAIN)).await;
        Ok((ending?, std::mem::take(&mut summary.lock())))
    }

    fn job(
        &self,
        config: &Config,
        sandbox: &Sandbox,
        app: &App,
        state_dir: &Path,
        view: Option<&View>,
    ) -> anyhow::Result<Job> {
        let bundles = view.map_or(state_dir, |_| Path::new(jail::OWN_FOLDER));
        let mut ours = variables(
            &ProxyUrl::of_listener(app.proxy_address)?,
            &bundles.join(tls::BUNDLE_FILE),
            &config.policy.placeholders(&sandbox.role),
        )?;
        for (name, value) in &mut ours {
            if view.is_some() && name.eq_ignore_ascii_case("no_proxy") {
                *value = walls::own_loopback(&config.policy);
            }
        }
        let home = view.map(|view| view.home.as_path());
        let (program, args) = self.command.split_first().context("name a command")?;
        let holds_secret = |value: &[u8]| app.secrets().finds(value);
        let secret = config.secrets.variables();
        Ok(Job {
            program: program.clone(),
            args: args.to_vec(),
            env: jail::environment(&self.env, &secret, holds_secret, ours, home)?,
            timeout: self.timeout,
            cpu_time: self.cpu_time,
            memory: self.memory,
        })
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

pub fn positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}

/// Sizes are spelled as in the policy.
fn memory(text: &str) -> Result<u64, &'static str> {
    match Measure::Upload.parse(text)? {
        bytes if bytes < 16 << 20 => Err("the least is 16MiB"),
        bytes => Ok(bytes),
    }
}
