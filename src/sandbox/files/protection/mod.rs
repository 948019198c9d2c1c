//! Drives the protection of files through one run: prepare, mount, monitor and clean up.
//! Each submodule chooses the overmounts for one kind of file.

mod bypasses;
mod generated;
mod overmounts;
mod repositories;
mod secret_files;
mod settings;

use std::collections::{BTreeSet, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::io::AsyncBufReadExt;

use super::cleanup::clean_up;
use super::git::commits::RefSnapshot;
use super::git::exclude::Exclusion;
use super::git::user_settings::{self, CommitSigning, GitHosts};
use super::git::{self, SourcedSetting};
use super::host_fs::stubs;
use super::journal::Journal;
use super::mount_request::{KEPT_HOME, KeptHomeMount, MountRequest, Overmount, PROJECT, RUN};
use super::plan::MountPlan;
use super::redact::{Redaction, Redactor};
use super::scan::{EntryKind, ScannedEntry};
use super::state::homes::KeptHome;
use super::state::write_history::WriteHistory;
use super::state::{RunFolder, private_folder, project_name};
use crate::sandbox::namespace_helper::NamespaceHelper;
use crate::sandbox::{GeneratedFile, InternalStage, display_path};
use overmounts::Overmounts;
use repositories::RepositoryProtector;
use secret_files::SecretFiles;

/// The most overmounts and pins. Each is a mount, and the kernel allows 100,000.
const MAX_OVERMOUNTS: usize = 20_000;
const MAX_SCAN_AGE: Duration = Duration::from_millis(100);
const REFRESH: Duration = Duration::from_millis(500);

pub struct Protection {
    state_dir: PathBuf,
    run: RunFolder,
    project: PathBuf,
    home: Option<KeptHome>,
    stubs: stubs::Stubs,
    mount_helper: Option<NamespaceHelper>,
    secret_files: SecretFiles,
}

/// The part of the work that needs neither the sandbox nor the gateway, so it is done while
/// bubblewrap starts.
pub struct MountPreparation {
    mount_helper: NamespaceHelper,
    git_settings: Vec<SourcedSetting>,
    found: Vec<ScannedEntry>,
    scanned: Instant,
}

impl MountPreparation {
    pub fn run(plan: &MountPlan) -> anyhow::Result<Self> {
        Ok(Self {
            mount_helper: NamespaceHelper::spawn(InternalStage::Mounts)?,
            git_settings: plan.git.global_settings(&plan.working),
            found: bypasses::scan(plan, &HashSet::new())?,
            scanned: Instant::now(),
        })
    }

    /// Scans again if files may have appeared while the gateway started.
    pub fn refresh(&mut self, plan: &MountPlan, ran_commands: bool) -> anyhow::Result<()> {
        if ran_commands || self.scanned.elapsed() > MAX_SCAN_AGE {
            self.git_settings = plan.git.global_settings(&plan.working);
            self.found = bypasses::scan(plan, &HashSet::new())?;
        }
        Ok(())
    }
}

/// The inputs that are known only once the gateway runs.
pub struct RuntimeProtectionInputs<'a> {
    pub files: Vec<GeneratedFile>,
    pub redactor: &'a Redactor,
    pub git_hosts: &'a dyn GitHosts,
    pub signing: Option<CommitSigning>,
    pub nested: bool,
}

impl Protection {
    /// Call it before bubblewrap starts, since it adds the mount helper's folders to the plan.
    pub fn prepare(
        plan: &mut MountPlan,
        state_dir: &Path,
        home: Option<&str>,
    ) -> anyhow::Result<Self> {
        let home = home
            .map(|name| KeptHome::open(state_dir, name, &plan.working))
            .transpose()?;
        let state_dir = state_dir.canonicalize()?;
        let project = state_dir.join("projects").join(project_name(&plan.working));
        let run = private_folder(&project).and_then(|()| RunFolder::create(&state_dir));
        let run = run.with_context(|| format!("cannot write in {}", display_path(&state_dir)))?;
        plan.staged = vec![(RUN, run.path.clone()), (PROJECT, project.clone())];
        plan.staged
            .extend(home.iter().map(|home| (KEPT_HOME, home.files.clone())));
        Ok(Self {
            state_dir,
            run,
            project,
            home,
            stubs: stubs::Stubs::default(),
            mount_helper: None,
            secret_files: SecretFiles::default(),
        })
    }

    /// Shows a new, empty file read-only in `RUNTIME_DIR`, and returns its path on the host, where
    /// it may be changed in place. Call it before bubblewrap starts.
    pub fn share_file(&self, plan: &mut MountPlan, name: &'static str) -> std::io::Result<PathBuf> {
        let file = self.run.file(&[])?.on_host;
        plan.runtime_files.push((name, file.clone()));
        Ok(file)
    }

    /// Call it once the namespaces exist and before the command starts. Returns warnings.
    pub fn mount(
        &mut self,
        plan: &MountPlan,
        procfs: BorrowedFd<'_>,
        prepared: MountPreparation,
        inputs: RuntimeProtectionInputs,
    ) -> anyhow::Result<Vec<String>> {
        let helper = self.mount_helper.insert(prepared.mount_helper);
        (helper.attach(procfs)).context("the process that protects files has ended")?;
        let mut socket = helper.socket.try_clone()?;
        let mut journal = Journal::new(plan, &self.project, inputs.nested);
        let mut overmounts = Overmounts::new(plan);
        let (found, settings) = (&prepared.found, &prepared.git_settings);
        let request = self.build_request(&mut overmounts, &mut journal, found, settings, inputs);
        // The journal is saved even after a failure, so that the cleanup removes the stubs.
        journal.stubs = overmounts.stubs.paths.iter().map(Into::into).collect();
        if request.is_err() {
            journal.mounts.clear();
            journal.opened.clear();
        }
        journal
            .save(&self.run)
            .context("cannot write in the state folder")?;
        self.stubs = overmounts.stubs;
        for folder in journal.writable() {
            WriteHistory::new(&self.state_dir).begin(folder)?;
        }

        let mut line = serde_json::to_vec(&request?)?;
        line.push(b'\n');
        let mut answer = String::new();
        let _ = socket
            .write_all(&line)
            .and_then(|()| BufReader::with_capacity(1, &socket).read_line(&mut answer));
        ensure!(
            !answer.is_empty(),
            "the sandbox's mounts could not be made; the reason is above"
        );
        ensure!(answer == "\n", "{}", answer.trim_end());
        Ok(std::mem::take(&mut self.secret_files.warnings))
    }

    fn build_request(
        &mut self,
        overmounts: &mut Overmounts,
        journal: &mut Journal,
        found: &[ScannedEntry],
        outer: &[SourcedSetting],
        inputs: RuntimeProtectionInputs,
    ) -> anyhow::Result<MountRequest> {
        let (plan, redactor) = (overmounts.plan, inputs.redactor);
        let mut generated_mounts = Vec::new();
        settings::protect(overmounts, found, &self.project, redactor)?;
        let with_secrets = found.iter().filter_map(|finding| match finding.kind {
            EntryKind::Secrets(style) => Some((finding.path.clone(), style)),
            _ => None,
        });
        (self.secret_files).protect(overmounts, with_secrets, redactor, &self.run)?;
        let repository = plan.repository.as_ref();
        let top = repository.map_or(&plan.working, |repository| &repository.top);
        let filter = self
            .secret_files
            .git_filter(top, &self.run, &mut generated_mounts)?;
        let mut repositories = RepositoryProtector {
            overmounts,
            journal,
            generated_mounts: &mut generated_mounts,
            redactor,
            run: &self.run,
            global_settings: outer,
            config_files: BTreeSet::new(),
        };
        let own_settings = repositories.protect(found, &filter)?;
        let config_files = repositories.config_files.into_iter();
        let config_files = config_files.map(|file| (file, Redaction::Git));
        (self.secret_files).protect(overmounts, config_files, redactor, &self.run)?;
        bypasses::protect(overmounts, found)?;
        overmounts.keep_named_writable()?;
        ensure!(
            overmounts.all.len() + overmounts.pins.len() <= MAX_OVERMOUNTS,
            "the command's folders hold more than {MAX_OVERMOUNTS} things to protect; give it fewer"
        );

        let mut ignored = String::new();
        match repository.filter(|repository| plan.is_writable(&repository.common)) {
            Some(repository) => {
                journal.history = plan.git.0.as_ref().map(|_| RefSnapshot::of(top, &plan.git));
                journal.exclusion =
                    Exclusion::add(repository, &plan.working, &overmounts.stubs.paths).ok();
            }
            // Hides the stubs from a repository that the command may create.
            None => {
                let stubs = overmounts.stubs.paths.iter();
                let relative = stubs.filter_map(|stub| stub.strip_prefix(top).ok());
                ignored.extend(relative.map(|stub| git::pattern(stub) + "\n"));
            }
        }
        journal.named = std::mem::take(&mut overmounts.check_at_exit);
        let is_protected = |(_, it): &(_, &Overmount)| !matches!(it, Overmount::Writable);
        let protected = overmounts.all.iter().filter(is_protected);
        journal.record_existing(found, protected.map(|(path, _)| path.clone()));

        let mut files = user_settings::files(
            outer,
            &own_settings,
            inputs.git_hosts,
            inputs.signing,
            &ignored,
            redactor,
        );
        files.extend(inputs.files);
        generated_mounts.extend(generated::mounts(&files, plan, &self.run)?);
        Ok(MountRequest {
            pins: overmounts.pins.iter().map(Into::into).collect(),
            kept_home: match &self.home {
                Some(home) => Some(KeptHomeMount {
                    path: (&plan.home).into(),
                    mounts: plan.mounts_in_home().map(Into::into).collect(),
                    outdated: home.swap_defaults(&generated_mounts)?,
                }),
                None => None,
            },
            generated: generated_mounts,
            overmounts: std::mem::take(&mut overmounts.all)
                .into_iter()
                .map(|(path, overmount)| (path.into(), overmount))
                .collect(),
            given_sockets: plan.granted_sockets().map(Into::into).collect(),
        })
    }

    /// Refreshes the redacted copies. Returns, with the reason, only if the command must be killed.
    pub async fn monitor(&mut self, redactor: &Redactor) -> String {
        let socket = self.mount_helper.as_ref().map(|helper| &helper.socket);
        let breach = async { next_line(socket?).await.ok().filter(|why| !why.is_empty()) };
        let refresh = async {
            loop {
                tokio::time::sleep(REFRESH).await;
                self.secret_files.refresh(redactor);
            }
        };
        tokio::select! {
            why = breach => why.unwrap_or("the process that protects its files is gone".into()),
            why = refresh => why,
        }
    }

    /// Call it once no process of the sandbox is left. The kernel takes some milliseconds to tear
    /// down the mount helper, and the gateway can stop meanwhile.
    pub fn release_helper(&self) {
        self.mount_helper.iter().for_each(NamespaceHelper::close);
    }

    /// Cleans up once no process of the sandbox is left. Returns messages for the user.
    pub fn finish(self) -> Vec<String> {
        if let Some(mount_helper) = self.mount_helper {
            mount_helper.finish();
        }
        drop(self.stubs);
        clean_up(self.run, &self.state_dir, false).messages()
    }

    /// Cleans up after each earlier run that was killed. Returns messages for the user.
    pub fn recover(state_dir: &Path) -> Vec<String> {
        let state_dir = state_dir.canonicalize().unwrap_or(state_dir.into());
        let mut messages = Vec::new();
        for run in RunFolder::list_abandoned(&state_dir) {
            let report = clean_up(run, &state_dir, true);
            let folder = display_path(&report.working);
            let prefixed = |text| format!("after a run in {folder} that was killed: {text}");
            messages.extend(report.messages().into_iter().map(prefixed));
        }
        messages
    }
}

async fn next_line(socket: &UnixStream) -> std::io::Result<String> {
    let socket = socket.try_clone()?;
    socket.set_nonblocking(true)?;
    let mut lines = tokio::io::BufReader::new(tokio::net::UnixStream::from_std(socket)?).lines();
    Ok(lines.next_line().await?.unwrap_or_default())
}
