//! Adds the user's grants to the plan: the working folder and its repository, home, and the paths
//! from `--read`, `--write` and `--device`.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::mounts::{Mount, View, is_the_jails_own};
use crate::sandbox::files::git::{Git, Repository};
use crate::sandbox::files::host_fs::resolve::{Resolved, resolve};
use crate::sandbox::shown;

/// For a user whose HOME is unset or the root folder.
const SPARE_HOME: &str = "/home/sandbox";

#[derive(Default)]
pub struct Grants {
    pub working: PathBuf,
    pub home: Option<PathBuf>,
    pub state_dir: PathBuf,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub devices: Vec<PathBuf>,
}

impl View {
    pub(super) fn grant(&mut self, grants: &Grants) -> anyhow::Result<()> {
        let home = (grants.home.as_deref())
            .filter(|home| home.is_absolute() && home.parent().is_some())
            .unwrap_or(Path::new(SPARE_HOME));
        let home = resolve(home)?;
        self.home = home.real.clone();
        self.working = resolve(&grants.working)?.real;

        let lists = [
            (&grants.read, Mount::Read),
            (&grants.write, Mount::Write),
            (&grants.devices, Mount::Device),
        ];
        let mut named = Vec::new();
        for (paths, mount) in lists {
            for path in paths {
                let resolved = check(path, &mount)
                    .with_context(|| format!("cannot give the command {}", shown(path)))?;
                self.granted.insert(resolved.real.clone(), mount.clone());
                named.push(resolved);
            }
        }
        self.opened = self.writable_grants().cloned().collect();
        self.grant_working_folder()?;
        for (path, mount) in &self.granted {
            // Inside a writable folder, a mount of its own would keep it from being renamed over.
            if *mount != Mount::Write || !self.lets_write(path) {
                self.mounts.insert(path.clone(), mount.clone());
            }
        }
        self.grant_repository();

        for resolved in named {
            if let Some(link) = self.loose_link(&resolved) {
                bail!(
                    "{} is a link that an earlier command could have made; if you mean {}, name that",
                    shown(link),
                    shown(&resolved.real)
                );
            }
            if self.mounts.contains_key(&resolved.real) && !resolved.real.exists() {
                fs::create_dir_all(&resolved.real)
                    .with_context(|| format!("cannot make the folder {}", shown(&resolved.real)))?;
            }
            self.add_links(resolved);
        }
        let has_place = self.home.is_dir() || !self.shows(&self.home);
        if has_place && !self.granted.contains_key(&self.home) {
            self.pin(&home.real);
            self.mounts.insert(home.real.clone(), Mount::Scratch);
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
                shown(&self.working)
            );
            self.granted.insert(self.working.clone(), Mount::Write);
        }
        if let Some(path) = self.granted.keys().find(|path| is_the_jails_own(path)) {
            bail!(
                "the command cannot be given {}, as the working folder or otherwise; \
                 choose a project's folder",
                shown(path)
            );
        }
        Ok(())
    }

    /// In a subfolder or a linked worktree, git needs to read the rest of the working tree, and
    /// needs the same access to the git directory as to the working folder.
    fn grant_repository(&mut self) {
        self.git = Git(self.find_program("git").map(Into::into));
        let is_apart = |folder: &Path| {
            !is_the_jails_own(folder)
                && !self.home.starts_with(folder)
                && self.mounts.get(folder) != Some(&Mount::Scratch)
        };
        self.repository =
            Repository::around(&self.working, &self.home, &self.git).filter(|found| {
                (found.top == self.working || is_apart(&found.top)) && is_apart(&found.common)
            });
        let Some(Repository { top, common }) = self.repository.clone() else {
            return;
        };
        if !self.shows(&top) {
            self.mounts.insert(top, Mount::Read);
        }
        if !self.granted.contains_key(&common) && !self.lets_write(&common) {
            let mount = self.granted.get(&self.working).unwrap_or(&Mount::Read);
            self.mounts.insert(common, mount.clone());
        }
    }
}

fn check(path: &Path, mount: &Mount) -> anyhow::Result<Resolved> {
    let resolved = resolve(path)?;
    let is_pty = resolved.real.starts_with("/dev/pts") || resolved.real.starts_with("/dev/ptmx");
    ensure!(!is_pty, "the sandbox has terminals of its own");
    let kind = match fs::metadata(path) {
        Err(error)
            if error.kind() == std::io::ErrorKind::NotFound
                && *mount == Mount::Write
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
