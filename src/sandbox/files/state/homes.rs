//! Kept homes: `homes/NAME` in the state folder. The command controls their content, so nothing
//! outside reads it or follows a symlink in it.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};
use rustix::fs::FileType;

use super::private_folder;
use crate::common::text::printable;
use crate::sandbox::Placement;
use crate::sandbox::files::host_fs::RawPath;
use crate::sandbox::files::host_fs::nofollow::{self, Folder, MAX_DEPTH};
use crate::sandbox::files::mount_request::GeneratedMount;

const PARENT: &str = "homes";
const FILES: &str = "home";
const DEFAULTS: &str = "defaults.json";
/// Holds the working folder of the last run. Each run has a shared lock on it.
const LAST_USE: &str = "last-use";

pub struct KeptHome {
    pub(in crate::sandbox::files) files: PathBuf,
    _in_use: File,
}

pub struct KeptHomeInfo {
    pub name: String,
    pub bytes: u64,
    pub last_used: SystemTime,
    pub last_folder: String,
}

impl KeptHome {
    pub fn open(state_dir: &Path, name: &str, working: &Path) -> anyhow::Result<Self> {
        let folder = state_dir.join(PARENT).join(name);
        let open = || {
            let files = folder.join(FILES);
            private_folder(&files)?;
            let last_use = folder.join(LAST_USE);
            fs::write(&last_use, working.as_os_str().as_encoded_bytes())?;
            let in_use = File::open(last_use)?;
            in_use.lock_shared()?;
            let files = files.canonicalize()?;
            Folder::open(&files)?.restore_access()?;
            std::io::Result::Ok(Self {
                files,
                _in_use: in_use,
            })
        };
        open().with_context(|| format!("cannot open the kept home {}", folder.display()))
    }

    /// Records which default files this run writes. Returns the last run's that are now outdated.
    pub(in crate::sandbox::files) fn swap_defaults(
        &self,
        generated: &[GeneratedMount],
    ) -> std::io::Result<Vec<RawPath>> {
        let record = self.files.with_file_name(DEFAULTS);
        let is_default = |mount: &&GeneratedMount| mount.placement == Placement::Default;
        let defaults = Vec::from_iter(generated.iter().filter(is_default).map(|it| &it.path));
        let earlier = fs::read(&record).unwrap_or_default();
        let mut earlier: Vec<RawPath> = serde_json::from_slice(&earlier).unwrap_or_default();
        earlier.retain(|path| !defaults.contains(&path));
        nofollow::replace(&record, &serde_json::to_vec(&defaults)?)?;
        Ok(earlier)
    }

    pub fn list(state_dir: &Path) -> Vec<KeptHomeInfo> {
        let entries = fs::read_dir(state_dir.join(PARENT)).into_iter().flatten();
        let info = |entry: fs::DirEntry| {
            let last_use = entry.path().join(LAST_USE);
            let files = Folder::open(&entry.path().canonicalize().ok()?.join(FILES));
            Some(KeptHomeInfo {
                name: entry.file_name().into_string().ok()?,
                bytes: files.map_or(0, |files| size(&files, 0)),
                last_used: fs::metadata(&last_use).ok()?.modified().ok()?,
                last_folder: String::from_utf8_lossy(&fs::read(last_use).ok()?).into(),
            })
        };
        let mut all: Vec<_> = entries.flatten().filter_map(info).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn remove(state_dir: &Path, name: &str) -> anyhow::Result<()> {
        let (folder, shown) = (state_dir.join(PARENT).join(name), printable(name));
        if !folder.is_dir() {
            bail!("there is no kept home `{shown}`; `keystile home list` names them");
        }
        let in_use = File::options()
            .append(true)
            .create(true)
            .open(folder.join(LAST_USE))?;
        if let Err(TryLockError::WouldBlock) = in_use.try_lock() {
            bail!("the kept home `{shown}` is in use; end its runs first");
        }
        nofollow::remove_all(&folder.canonicalize()?)
            .with_context(|| format!("cannot remove all of {}", folder.display()))
    }
}

fn size(folder: &Folder, depth: usize) -> u64 {
    let entries = folder.entries().unwrap_or_default().into_iter();
    let sizes = entries.map(|entry| match entry.kind {
        FileType::Directory if depth < MAX_DEPTH => {
            (folder.child(&entry.name)).map_or(0, |child| size(&child, depth + 1))
        }
        _ => (folder.metadata(&entry.name)).map_or(0, |found| found.blocks() * 512),
    });
    sizes.sum()
}
