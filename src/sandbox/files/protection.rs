//! Drives the protection of files through one run: prepare, mount, monitor and clean up.

use std::collections::{BTreeSet, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::AsyncBufReadExt;

use super::cleanup::clean_up;
use super::git;
use super::git::commits::History;
use super::git::exclude::Exclusion;
use super::git::user_settings::{self, GitHosts};
use super::host_fs::stubs;
use super::journal::Journal;
use super::mount_request::{Cover, KEPT_HOME, KeptHome, Orders, PROJECT, RUN};
use super::plan::View;
use super::protect::overmounts::Covers;
use super::protect::repositories::Repositories;
use super::protect::secret_files::SecretFiles;
use super::protect::{bypasses, generated, settings};
use super::redact::{Redactor, Style};
use super::scan::Kind;
use super::state::homes::Home;
use super::state::run_folder::RunFolder;
use super::state::write_history::Written;
use super::state::{private_folder, project_name};
use crate::sandbox::helper::Helper;
use crate::sandbox::{GeneratedFile, Stage, shown};

/// The most overmounts and pins. Each is a mount, and the kernel allows 100,000.
const MAX_COVERS: usize = 20_000;
const REFRESH: Duration = Duration::from_millis(500);

pub struct Protection {
    state_dir: PathBuf,
    run: RunFolder,
    project: PathBuf,
    home: Option<Home>,
    stubs: stubs::Stubs,
    mounter: Option<Helper>,
    secret_files: SecretFiles,
}

/// The inputs that are known only once the gateway runs.
pub struct Inputs<'a> {
    pub files: Vec<GeneratedFile>,
    pub redactor: &'a Redactor,
    pub git_hosts: &'a dyn GitHosts,
    pub nested: bool,
}

impl Protection {
    /// Call it before bubblewrap starts, since it adds the mount helper's folders to the plan.
    pub fn prepare(view: &mut View, state_dir: &Path, home: Option<&str>) -> anyhow::Result<Self> {
        let home = home
            .map(|name| Home::open(state_dir, name, &view.working))
            .transpose()?;
        let state_dir = state_dir.canonicalize()?;
        let project = state_dir.join("projects").join(project_name(&view.working));
        let run = private_folder(&project).and_then(|()| RunFolder::create(&state_dir));
        let run = run.with_context(|| format!("cannot write in {}", shown(&state_dir)))?;
        view.staged = vec![(RUN, run.path.clone()), (PROJECT, project.clone())];
        view.staged
            .extend(home.iter().map(|home| (KEPT_HOME, home.files.clone())));
        Ok(Self {
            state_dir,
            run,
            project,
            home,
            stubs: stubs::Stubs::default(),
            mounter: None,
            secret_files: SecretFiles::default(),
        })
    }

    /// Call it once the namespaces exist and before the command starts. Returns warnings.
    pub fn mount(
        &mut self,
        view: &View,
        procfs: BorrowedFd<'_>,
        inputs: Inputs,
    ) -> anyhow::Result<Vec<String>> {
        let mounter = self.mounter.insert(Helper::start(Stage::Mounts, procfs)?);
        let mut socket = mounter.socket.try_clone()?;
        let mut journal = Journal::new(view, &self.project, inputs.nested);
        let mut covers = Covers::new(view);
        let orders = self.plan(&mut covers, &mut journal, inputs);
        // The journal is saved even after a failure, so that the cleanup removes the stubs.
        journal.stubs = covers.stubs.paths.iter().map(Into::into).collect();
        if orders.is_err() {
            journal.mounts.clear();
            journal.opened.clear();
        }
        journal
            .save(&self.run)
            .context("cannot write in the state folder")?;
        self.stubs = covers.stubs;
        for folder in journal.writable() {
            Written::new(&self.state_dir).begin(folder)?;
        }

        let mut line = serde_json::to_vec(&orders?)?;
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

    fn plan(
        &mut self,
        covers: &mut Covers,
        journal: &mut Journal,
        inputs: Inputs,
    ) -> anyhow::Result<Orders> {
        let (view, redactor) = (covers.view, inputs.redactor);
        let found = bypasses::survey(view, &HashSet::new())?;
        let mut places = Vec::new();
        settings::protect(covers, &found, &self.project, redactor)?;
        let with_secrets = found.iter().filter_map(|finding| match finding.kind {
            Kind::Secrets(style) => Some((finding.path.clone(), style)),
            _ => None,
        });
        (self.secret_files).cover(covers, with_secrets, redactor, &self.run)?;
        let repository = view.repository.as_ref();
        let top = repository.map_or(&view.working, |repository| &repository.top);
        let filter = self.secret_files.git_filter(top, &self.run, &mut places)?;
        let outer = view.git.outer_settings(&view.working);
        let mut repositories = Repositories {
            covers,
            journal,
            places: &mut places,
            redactor,
            run: &self.run,
            outer: &outer,
            config_files: BTreeSet::new(),
        };
        let own_settings = repositories.protect(&found, &filter)?;
        let config_files = repositories.config_files.into_iter();
        let config_files = config_files.map(|file| (file, Style::Git));
        (self.secret_files).cover(covers, config_files, redactor, &self.run)?;
        bypasses::cover(covers, &found)?;
        covers.open_named()?;
        ensure!(
            covers.all.len() + covers.pins.len() <= MAX_COVERS,
            "the command's folders hold more than {MAX_COVERS} things to protect; give it fewer"
        );

        let mut ignored = String::new();
        match repository.filter(|repository| view.lets_write(&repository.common)) {
            Some(repository) => {
                journal.history = view.git.0.as_ref().map(|_| History::of(top, &view.git));
                journal.exclusion =
                    Exclusion::add(repository, &view.working, &covers.stubs.paths).ok();
            }
            // Hides the stubs from a repository that the command may create.
            None => {
                let stubs = covers.stubs.paths.iter();
                let relative = stubs.filter_map(|stub| stub.strip_prefix(top).ok());
                ignored.extend(relative.map(|stub| git::pattern(stub) + "\n"));
            }
        }
        journal.named = std::mem::take(&mut covers.named);
        let closed = covers
            .all
            .iter()
            .filter(|(_, cover)| !matches!(cover, Cover::Writable));
        journal.note(&found, closed.map(|(path, _)| path.clone()));

        let mut files =
            user_settings::files(&outer, &own_settings, inputs.git_hosts, &ignored, redactor);
        files.extend(inputs.files);
        places.extend(generated::places(&files, view, &self.run)?);
        Ok(Orders {
            pins: covers.pins.iter().map(Into::into).collect(),
            kept_home: match &self.home {
                Some(home) => Some(KeptHome {
                    path: (&view.home).into(),
                    mounts: view.mounts_in_home().map(Into::into).collect(),
                    outdated: home.swap_defaults(&places)?,
                }),
                None => None,
            },
            places,
            covers: std::mem::take(&mut covers.all)
                .into_iter()
                .map(|(path, cover)| (path.into(), cover))
                .collect(),
            given_sockets: view.given_sockets().map(Into::into).collect(),
        })
    }

    /// Refreshes the redacted copies. Returns, with the reason, only if the command must be killed.
    pub async fn keep_up(&mut self, redactor: &Redactor) -> String {
        let socket = self.mounter.as_ref().map(|mounter| &mounter.socket);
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

    /// Cleans up once no process of the sandbox is left. Returns messages for the user.
    pub fn finish(self) -> Vec<String> {
        if let Some(mounter) = self.mounter {
            mounter.finish();
        }
        drop(self.stubs);
        clean_up(self.run, &self.state_dir, false).messages()
    }

    /// Cleans up after each earlier run that was killed. Returns messages for the user.
    pub fn recover(state_dir: &Path) -> Vec<String> {
        let state_dir = state_dir.canonicalize().unwrap_or(state_dir.into());
        let mut messages = Vec::new();
        for run in RunFolder::abandoned(&state_dir) {
            let report = clean_up(run, &state_dir, true);
            let prefix = format!("after a run in {} that was killed", shown(&report.working));
            messages.extend((report.messages().iter()).map(|text| format!("{prefix}: {text}")));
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
