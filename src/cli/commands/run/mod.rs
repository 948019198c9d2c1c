//! `keystile run`: runs one command in a sandbox, with a private gateway as its only way out.

mod agents;
mod confinement;
mod isolation;
mod missing_secrets;
mod ports;
mod program_log;
mod protected_files;
mod signing;
mod summary;
mod toolchains;

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};

use crate::app::{App, Listen};
use crate::cli::acceptance::Acceptance;
use crate::cli::flags::GatewayFlags;
use crate::cli::output::announce;
use crate::cli::output::logging::{self, LogLevel};
use crate::cli::sandbox_env::{ProxyUrl, variables};
use crate::cli::{Outcome, runtime};
use crate::common::text::printable;
use crate::common::{ANONYMOUS, Params, Sandbox};
use crate::config::{Config, ConfiguredAgent};
use crate::net::tls;
use crate::policy::{Policy, Service};
use crate::sandbox::files::{Protection, private_folder};
use crate::sandbox::process::{Confinement, ExitReason, SandboxJob, run_unconfined};
use crate::sandbox::{self, Environment, InternalStage};
use crate::telemetry::audit::LogDestination;
use confinement::ConfinementFlags;
use isolation::{FileFlags, Isolation};
use ports::{PortFlags, SandboxPorts};
use summary::RunReporter;

/// The command has exited by then, so the drain only lets the last records be written.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

/// Run a command whose only way out is the gateway
///
/// The command runs under bubblewrap, with placeholders for secrets. The system is read-only, the
/// working folder writable, and the rest of home hidden. Standard output and the exit status are
/// the command's; what it was allowed and refused follows on standard error.
#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    gateway: GatewayFlags,
    /// The command's role [default: the policy's only one]
    #[arg(long, env = "KEYSTILE_ROLE", value_name = "ROLE")]
    role: Option<String>,
    /// A value for one of the role's parameters (repeatable)
    #[arg(long, env = "KEYSTILE_PARAM", value_name = "K=V")]
    #[arg(value_delimiter = ',')]
    param: Vec<String>,
    /// The sandbox's name in the audit log [default: run- and the start of its id]
    #[arg(long, env = "KEYSTILE_NAME", value_name = "NAME")]
    name: Option<String>,
    /// Pass on this variable, or set it with NAME=VALUE (repeatable)
    #[arg(long, env = "KEYSTILE_ENV", value_name = "NAME")]
    env: Vec<String>,
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    confinement: ConfinementFlags,
    #[command(flatten)]
    ports: PortFlags,
    /// Only set the variables: the command can go round the gateway and read your files
    #[arg(long, env = "KEYSTILE_NO_ISOLATION", value_parser = clap::builder::BoolishValueParser::new())]
    no_isolation: bool,
    #[arg(long, hide = true)]
    stage: Option<InternalStage>,
    /// The command and its arguments
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    #[arg(required_unless_present = "stage")]
    command: Vec<OsString>,
}

/// The settings of a run, decided before anything starts.
pub struct RunPlan {
    pub config: Config,
    pub sandbox: Arc<Sandbox>,
    pub state_dir: PathBuf,
    pub log: PathBuf,
    pub program: OsString,
    pub isolated: bool,
    pub nested: bool,
}

impl RunPlan {
    /// The services of the sandbox's role.
    fn services(&self) -> &[Arc<Service>] {
        self.config.policy.services_of(&self.sandbox.role)
    }

    /// The agent presets of the sandbox's role.
    fn agents(&self) -> impl Iterator<Item = &ConfiguredAgent> {
        self.config.agents_of(&self.sandbox.role)
    }
}

pub fn run(args: RunArgs) -> anyhow::Result<Outcome> {
    if let Some(stage) = args.stage {
        return stage.run().map(|()| Outcome::Yes);
    }
    logging::start(args.gateway.log_level.unwrap_or(LogLevel::Warn));

    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let gateway = &args.gateway;
    let mut options = gateway.options_without_acceptance(Listen::Address(any_port))?;
    // Recover before loading the policy, since a killed run may have left a policy file behind.
    let recovered = Protection::recover(&options.state_dir);
    recovered.iter().for_each(|message| announce(message));
    let config = options.source.load()?;
    let acceptance = Acceptance::obtain(&config, gateway.policy.is_implicit(), &options.state_dir)?;
    let sandbox = args.sandbox(&config.policy).inspect_err(|_| {
        (config.team_faults.iter()).for_each(|fault| announce(&fault.to_string()));
    });
    let sandbox = Arc::new(sandbox?);
    options.sandbox = Some(sandbox.clone());
    if gateway.audit_log.is_none() {
        options.audit_log = LogDestination::File(run_log_path(&options.state_dir, &sandbox)?);
    }
    let LogDestination::File(log) = options.audit_log.clone() else {
        bail!("standard output is the command's alone; give --audit-log a file");
    };

    let plan = RunPlan {
        nested: args.confinement.is_nested(&config),
        config,
        sandbox,
        state_dir: options.state_dir.clone(),
        log,
        program: args.command.first().context("name a command")?.clone(),
        isolated: !args.no_isolation,
    };
    agents::suggest_preset(&plan);
    let reporter = RunReporter::new();
    let confinement = args.confinement.resolve(&plan)?;
    let mut ports = args.ports.bind(&plan)?;
    let mut isolation = if plan.isolated {
        Some(Isolation::start(
            &plan,
            &args.files,
            gateway,
            &confinement,
            acceptance,
            &mut options,
        )?)
    } else {
        args.files.ensure_unused()?;
        announce(
            "no isolation: only the variables are set, so the command can go round the \
             gateway and read whatever you can, secrets included",
        );
        options.validate_policy = acceptance.into_validator();
        None
    };
    // One thread carries what one agent sends, with the fewest wake-ups.
    let exit = runtime::run_gateway(NonZeroUsize::MIN, async {
        if let Some(isolation) = &isolation {
            ports.attach(isolation.process()?, &mut options)?;
        }
        let app = App::start(options).await?;
        let isolation = isolation.as_mut();
        let running = args.supervise(&plan, &app, isolation, confinement, &mut ports, &reporter);
        let exit = running.await;
        app.stop(tokio::time::sleep(DRAIN_TIMEOUT)).await;
        exit
    });
    drop(ports);
    let warnings = isolation.map(Isolation::finish).unwrap_or_default();
    if let Ok(exit) = &exit {
        args.report_exit(exit);
        reporter.print(&plan);
    }
    warnings.iter().for_each(|message| announce(message));
    std::process::exit(exit?.status())
}

impl RunArgs {
    fn sandbox(&self, policy: &Policy) -> anyhow::Result<Sandbox> {
        let mut params = Params::new();
        for given in &self.param {
            let (name, value) = given.split_once('=').context("--param takes K=V")?;
            let earlier = params.insert(name.into(), value.into());
            ensure!(earlier.is_none(), "--param {} is repeated", printable(name));
        }
        let role = match (self.role.as_deref(), policy.roles()) {
            (_, []) if !policy.is_anonymous() => bail!("the policy has `include`, but no role"),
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

    async fn supervise(
        &self,
        plan: &RunPlan,
        app: &App,
        isolation: Option<&mut Isolation>,
        confinement: Confinement,
        ports: &mut SandboxPorts,
        reporter: &RunReporter,
    ) -> anyhow::Result<ExitReason> {
        let missing = missing_secrets::check(plan, app).await?;
        let signing = signing::prepare(plan, app).await?;
        let mut additions = agents::additions(plan, &missing);
        if let Some(isolation) = &isolation {
            additions.extend(toolchains::additions(plan, app, &isolation.view)?);
            additions.extend(ports.serve(app)?);
        }
        let home = isolation.as_ref().map(|isolation| &*isolation.view.home);
        let env = self.environment(plan, app, additions.variables, home);
        let job = SandboxJob {
            program: plan.program.clone(),
            args: self.command.iter().skip(1).cloned().collect(),
            env: env.await?,
            confinement,
        };
        let Some(isolation) = isolation else {
            runtime::seed_random_in_background();
            reporter.start(plan, app);
            return run_unconfined(job).await;
        };
        let redactor = isolation.mount(plan, app, additions.files, signing)?;
        // Not earlier, when it would take a core from the sandbox's start.
        runtime::seed_random_in_background();
        reporter.start(plan, app);
        isolation.run(job, plan, app, &redactor).await
    }

    async fn environment(
        &self,
        plan: &RunPlan,
        app: &App,
        added: Vec<(String, String)>,
        sandbox_home: Option<&Path>,
    ) -> anyhow::Result<Vec<(OsString, OsString)>> {
        let (config, sandbox) = (&plan.config, &plan.sandbox);
        let passed = [&config.run.env[..], &self.env].concat();
        if !passed.is_empty() {
            app.read_secrets(sandbox).await;
        }
        let bundles = sandbox_home.map_or(&*plan.state_dir, |_| Path::new(sandbox::RUNTIME_DIR));
        let environment = Environment {
            passed: &passed,
            optional: &config.run.env,
            gateway_variables: variables(
                &ProxyUrl::from_listener(app.proxy_address)?,
                // An isolated sandbox gets its own `NO_PROXY`.
                &sandbox_home.map_or_else(
                    || config.policy.unlisted_loopback(Some(&sandbox.role)),
                    |_| Vec::new(),
                ),
                &bundles.join(tls::BUNDLE_FILE),
                &config.policy.placeholders(&sandbox.role),
            )?,
            added,
            secret_variables: &config.secrets.variables(),
            secrets: &app.secret_masker(),
            unread_secrets: &app.unread_secrets(),
            sandbox_home,
        };
        environment.build()
    }

    fn report_exit(&self, exit: &ExitReason) {
        let program = self.command.first().map(|name| name.to_string_lossy());
        let program = printable(&program.unwrap_or_default());
        announce(&match exit {
            ExitReason::Exited(_) | ExitReason::Signalled(_) => return,
            ExitReason::TimedOut => format!("{program} was ended by --timeout"),
            ExitReason::NotFound if self.no_isolation => format!("{program} was not found"),
            ExitReason::NotFound => format!(
                "{program}, or its interpreter, was not found in the sandbox; if it is installed, \
                 pass its folder to --read"
            ),
            ExitReason::NotStarted(why) => format!("cannot start {program}: {why}"),
            ExitReason::Breached(why) => format!("{program} was killed: {why}"),
        });
    }
}

/// Each run gets its own audit log, since runs share the state folder and a log has one writer.
fn run_log_path(state_dir: &Path, sandbox: &Sandbox) -> anyhow::Result<PathBuf> {
    let folder = state_dir.join("runs");
    private_folder(&folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let now = now.replace(['-', ':'], "");
    Ok(folder.join(format!("{now}-{}.jsonl", sandbox.id)))
}
