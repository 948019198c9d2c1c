//! The life cycle of a run's sandbox: its file flags, start, mounts, command and clean-up.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use tokio::sync::mpsc;

use super::toolchains::npm_roots::{self, NpmRoots};
use super::{RunPlan, program_log, protected_files};
use crate::app::{App, AppOptions, Listen};
use crate::cli::acceptance::Acceptance;
use crate::cli::flags::GatewayFlags;
use crate::cli::output::announce;
use crate::common::text::printable;
use crate::common::{Host, Scheme};
use crate::config::{PROJECT_HOME, check_home_name};
use crate::net::tls::CertificateAuthority;
use crate::policy::{HostMap, NamePattern, Placeholder};
use crate::sandbox::GeneratedFile;
use crate::sandbox::files::{
    CommitSigning, GitHosts, Grants, MountPlan, MountPreparation, Protection, Redactor,
    RuntimeProtectionInputs, private_folder, project_name,
};
use crate::sandbox::process::{Confinement, ExitReason, SandboxJob, SandboxProcess};

#[derive(clap::Args)]
pub struct FileFlags {
    /// Let the command read this folder or file (repeatable)
    #[arg(long, env = "KEYSTILE_READ", value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let the command change this folder or file, even a protected one (repeatable)
    #[arg(long, env = "KEYSTILE_WRITE", value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Let the command use this device, such as /dev/kvm (repeatable)
    #[arg(long, env = "KEYSTILE_DEVICE", value_name = "PATH")]
    device: Vec<PathBuf>,
    /// Keep the sandbox's home for later runs; `project` is one for each working folder
    #[arg(long, env = "KEYSTILE_KEEP_HOME", value_name = "NAME", value_parser = home_name)]
    keep_home: Option<String>,
}

/// A started sandbox, before and while it runs its command.
pub struct Isolation {
    /// Taken when the command starts.
    process: Option<SandboxProcess>,
    /// Taken when the mounts are made.
    prepared: Option<MountPreparation>,
    pub view: Arc<MountPlan>,
    protection: Protection,
    /// Receives the reason when a reloaded policy cannot be enforced in this sandbox.
    reload_breach: mpsc::Receiver<String>,
}

impl FileFlags {
    pub fn ensure_unused(&self) -> anyhow::Result<()> {
        ensure!(
            self.read.is_empty()
                && self.write.is_empty()
                && self.device.is_empty()
                && self.keep_home.is_none(),
            "--no-isolation cannot enforce --read, --write, --device or --keep-home"
        );
        Ok(())
    }

    fn kept_home(&self, plan: &RunPlan, view: &MountPlan) -> anyhow::Result<Option<String>> {
        ensure!(
            self.keep_home.is_none() || view.can_keep_home(),
            "--keep-home replaces home, so home cannot also be given with --read or --write"
        );
        let name = self.keep_home.as_ref().or(plan.config.run.home.as_ref());
        let name = name.filter(|_| view.can_keep_home());
        Ok(name.map(|name| match &**name {
            PROJECT_HOME => project_name(&view.working),
            name => name.to_owned(),
        }))
    }
}

impl Isolation {
    /// Builds the sandbox, and has the gateway listen inside it.
    pub fn start(
        plan: &RunPlan,
        flags: &FileFlags,
        gateway: &GatewayFlags,
        confinement: &Confinement,
        acceptance: Acceptance,
        options: &mut AppOptions,
    ) -> anyhow::Result<Self> {
        SandboxProcess::check_system()?;
        // A mount can cover only a path that exists.
        private_folder(&plan.state_dir)
            .with_context(|| format!("cannot make the folder {}", plan.state_dir.display()))?;
        if gateway.audit_log.is_some() && !plan.log.exists() {
            let mut new = OpenOptions::new();
            (new.append(true).create(true).mode(0o640).open(&plan.log))
                .with_context(|| format!("cannot open the audit log {}", plan.log.display()))?;
        }
        let run = &plan.config.run;
        let grants = Grants {
            working: std::env::current_dir().context("cannot find the working folder")?,
            home: dirs::home_dir(),
            state_dir: plan.state_dir.clone(),
            read: [&run.read[..], &flags.read].concat(),
            write: [&run.write[..], &flags.write].concat(),
            devices: flags.device.clone(),
        };
        let guarded = protected_files::gateway_files(&plan.config, options, gateway, &plan.log)?;
        let mut view = MountPlan::new(&grants, &guarded)?;
        protected_files::check_commands(&plan.config, &view)?;
        if let Some(secret) = view.secret_in_writable_folder().filter(|_| plan.nested) {
            bail!(
                "a command that nests could move {} out from under its cover; keep it outside the writable folders",
                printable(&secret.to_string_lossy())
            );
        }
        view.warnings.iter().for_each(|warning| announce(warning));
        let home = flags.kept_home(plan, &view)?;
        let protection = Protection::prepare(&mut view, &plan.state_dir, home.as_deref())?;
        let npm_file = protection.share_file(&mut view, npm_roots::FILE);
        let started = npm_file.map_err(Into::into).and_then(|npm_file| {
            let started = start_in_parallel(plan, &view, confinement, options)?;
            let is_imported = options.imported_ca.is_some();
            Ok((
                started,
                NpmRoots::create(npm_file, &plan.state_dir, is_imported)?,
            ))
        });
        let ((process, prepared), npm_roots) = match started {
            Ok(started) => started,
            Err(error) => {
                protection.finish();
                return Err(error);
            }
        };
        let (view, (breach, reload_breach)) = (Arc::new(view), mpsc::channel(1));
        let validate =
            protected_files::reload_validator(acceptance, view.clone(), plan.nested, breach);
        options.validate_policy = Arc::new(move |config| {
            validate(config).and_then(|()| npm_roots.update(&config.policy))
        });
        Ok(Self {
            process: Some(process),
            prepared: Some(prepared),
            view,
            protection,
            reload_breach,
        })
    }

    pub fn process(&self) -> anyhow::Result<&SandboxProcess> {
        self.process.as_ref().context("the sandbox has ended")
    }

    /// Mounts the generated files and the covers, and returns the redactor for `run`.
    pub fn mount(
        &mut self,
        plan: &RunPlan,
        app: &App,
        files: Vec<GeneratedFile>,
        signing: Option<CommitSigning>,
    ) -> anyhow::Result<Redactor> {
        let mut placeholders = Vec::new();
        for Placeholder { env, value } in plan.config.policy.placeholders(&plan.sandbox.role) {
            placeholders.extend(env.into_iter().map(|name| (name, value.clone())));
        }
        let all_read = app.unread_secrets().is_empty();
        let placeholders = placeholders.into_iter().collect();
        let redactor = Redactor::new(app.secret_masker(), all_read, placeholders)?;
        let inputs = RuntimeProtectionInputs {
            files,
            redactor: &redactor,
            git_hosts: &HttpsHosts::of(plan),
            signing,
            nested: plan.nested,
        };
        let process = self.process.as_ref().context("the sandbox has ended")?;
        let mut prepared = self
            .prepared
            .take()
            .context("the mounts are made already")?;
        // A secret's command may have written the secret into the working folder.
        prepared.refresh(&self.view, protected_files::has_commands(&plan.config))?;
        let warnings = (self.protection).mount(&self.view, process.procfs(), prepared, inputs)?;
        warnings.iter().for_each(|warning| announce(warning));
        Ok(redactor)
    }

    pub async fn run(
        &mut self,
        job: SandboxJob,
        plan: &RunPlan,
        app: &App,
        redactor: &Redactor,
    ) -> anyhow::Result<ExitReason> {
        let process = self.process.take().context("the sandbox has ended")?;
        let breach = async {
            tokio::select! {
                why = self.protection.monitor(redactor) => why,
                Some(why) = self.reload_breach.recv() => why,
            }
        };
        let recorder = program_log::recorder(plan, app);
        let exit = process.run(job, &plan.state_dir, recorder, breach).await?;
        self.protection.release_helper();
        Ok(exit)
    }

    /// Returns warnings about the files that the command left behind.
    pub fn finish(self) -> Vec<String> {
        drop(self.process);
        self.protection.finish()
    }
}

/// Starts bubblewrap, and meanwhile opens the CA and scans the command's folders.
fn start_in_parallel(
    plan: &RunPlan,
    view: &MountPlan,
    confinement: &Confinement,
    options: &mut AppOptions,
) -> anyhow::Result<(SandboxProcess, MountPreparation)> {
    let (imported, authority) = (options.imported_ca.as_ref(), &mut options.authority);
    let ((process, listener), prepared) = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            *authority = Some(CertificateAuthority::open(&plan.state_dir, imported)?);
            MountPreparation::run(view)
        })?;
        let started = SandboxProcess::start(view, confinement);
        let prepared = thread.join().unwrap_or_else(|it| resume_unwind(it));
        anyhow::Ok((started?, prepared?))
    })?;
    options.listen = Listen::Socket(listener);
    Ok((process, prepared))
}

fn home_name(text: &str) -> Result<String, &'static str> {
    check_home_name(text).map(Into::into)
}

/// The hosts at which git in the sandbox can use HTTPS in place of SSH.
#[derive(Default)]
struct HttpsHosts {
    ports: HostMap<u16>,
    exact: Vec<String>,
}

impl HttpsHosts {
    fn of(plan: &RunPlan) -> Self {
        let inspected = plan.services().iter().filter(|service| service.is_http());
        let patterns = inspected.flat_map(|service| &service.hosts);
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
    fn exact_hosts(&self) -> &[String] {
        &self.exact
    }

    fn https_base(&self, host: &str) -> Option<String> {
        let host = Host::parse(host).ok()?;
        let port = self.ports.get(&host).min_by_key(|&&port| port != 443)?;
        Some(match port {
            443 => format!("https://{}/", host.as_str()),
            port => format!("https://{}:{port}/", host.as_str()),
        })
    }
}
