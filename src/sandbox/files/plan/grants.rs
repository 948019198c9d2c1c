//! Adds the user's grants to the plan: the working folder and its repository, home, and the paths
//! from `--read`, `--write` and `--device`.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::{Mount, MountPlan, is_reserved};
use crate::sandbox::display_path;
use crate::sandbox::files::git::{GitProgram, GitRepository};
use crate::sandbox::files::host_fs::{ResolvedPath, resolve};

/// For a user whose HOME is unset or the root folder.
const FALLBACK_HOME: &str = "/home/sandbox";

#[derive(Default)]
pub struct Grants {
    pub working: PathBuf,
    pub home: Option<PathBuf>,
    pub state_dir: PathBuf,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub devices: Vec<PathBuf>,
}

impl MountPlan {
    pub(super) fn add_grants(&mut self, grants: &Grants) -> anyhow::Result<()> {
        let home = (grants.home.as_deref())
            .filter(|home| home.is_absolute() && home.parent().is_some())
            .unwrap_or(Path::new(FALLBACK_HOME));
        let home = resolve(home)?;
        self.home = home.real.clone();
        self.working = resolve(&grants.working)?.real;

        let lists = [
            (&grants.read, Mount::ReadOnly),
            (&grants.write, Mount::ReadWrite),
            (&grants.devices, Mount::Device),
        ];
        let mut named = Vec::new();
        for (paths, mount) in lists {
            for path in paths {
                let resolved = check(path, &mount)
                    .with_context(|| format!("cannot give the command {}", display_path(path)))?;
                self.granted.insert(resolved.real.clone(), mount.clone());
                named.push(resolved);
            }
        }
        self.unprotected = self.writable_grants().cloned().collect();
        self.grant_working_folder()?;
        for (path, mount) in &self.granted {
            // Inside a writable folder, a mount of its own would keep it from being renamed over.
            if *mount != Mount::ReadWrite || !self.is_writable(path) {
                self.mounts.insert(path.clone(), mount.clone());
            }
        }
        self.grant_repository();

        for resolved in named {
            if let Some(link) = self.untrusted_link(&resolved) {
                bail!(
                    "{} is a link that an earlier command could have made; if you mean {}, name that",
                    display_path(link),
                    display_path(&resolved.real)
                );
            }
            if self.mounts.contains_key(&resolved.real) && !resolved.real.exists() {
                fs::create_dir_all(&resolved.real).with_context(|| {
                    format!("cannot make the folder {}", display_path(&resolved.real))
                })?;
            }
            self.add_links(resolved);
        }
        let can_mount_home = self.home.is_dir() || !self.is_visible(&self.home);
        if can_mount_home && !self.granted.contains_key(&self.home) {
            self.pin_parents(&home.real);
            self.mounts.insert(home.real.clone(), Mount::Tmpfs);
        }
        self.add_links(home);
        Ok(())
    }

    fn grant_working_folder(&mut self) -> anyhow::Result<()> {
        if !self.granted.contains_key(&self.working) {
            ensure!(
                self.working != self.home && self.working != Path::new("/home"),
                "the working folder is {}, so the command could read and change a whole home \
                 folder; run it in a project's folder, or pass `--write .` if you mean that",
                display_path(&self.working)
            );
            self.granted.insert(self.working.clone(), Mount::ReadWrite);
        }
        if let Some(path) = self.granted.keys().find(|path| is_reserved(path)) {
            bail!(
                "the command cannot be given {}, as the working folder or otherwise; \
                 choose a project's folder",
                display_path(path)
            );
        }
        Ok(())
    }

    /// In a subfolder or a linked worktree, git needs to read the rest of the working tree, and
    /// needs the same access to the git directory as to the working folder.
    fn grant_repository(&mut self) {
        self.git = GitProgram(self.find_program("git").map(Into::into));
        let is_apart = |folder: &Path| {
            !is_reserved(folder)
                && !self.home.starts_with(folder)
                && self.mounts.get(folder) != Some(&Mount::Tmpfs)
        };
        self.repository =
            GitRepository::containing(&self.working, &self.home, &self.git).filter(|found| {
                (found.top == self.working || is_apart(&found.top)) && is_apart(&found.common)
            });
        let Some(GitRepository { top, common }) = self.repository.clone() else {
            return;
        };
        if !self.is_visible(&top) {
            self.mounts.insert(top, Mount::ReadOnly);
        }
        if !self.granted.contains_key(&common) && !self.is_writable(&common) {
            let mount = self.granted.get(&self.working).unwrap_or(&Mount::ReadOnly);
            self.mounts.insert(common, mount.clone());
        }
    }
}

fn check(path: &Path, mount: &Mount) -> anyhow::Result<ResolvedPath> {
    let resolved = resolve(path)?;
    let is_pty = resolved.real.starts_with("/dev/pts") || resolved.real.starts_with("/dev/ptmx");
    ensure!(!is_pty, "the sandbox has terminals of its own");
    let kind = match fs::metadata(path) {
        Err(error)
            if error.kind() == std::io::ErrorKind::NotFound
                && *mount == Mount::ReadWrite
                && !resolved.real.starts_with("/dev") =>
        {
            return Ok(resolved);
        }
        found => found?.file_type(),
    };
    let is_device = kind.is_char_device()
        || kind.is_block_device()
        || (kind.is_dir()
            && resolved.real.starts_with("/dev")
            && !resolved.real.starts_with("/dev/shm"));
    match (is_device, *mount == Mount::Device) {
        (true, false) => bail!("a device needs --device"),
        (false, true) => bail!("it is not a device; use --read or --write"),
        _ => Ok(resolved),
    }
}
