//! Kept homes: `homes/NAME` in the state folder. What a home holds is the command's, so nothing
//! outside reads it or follows a link in it.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};
use aws_lc_rs::digest::{SHA256, digest};
use rustix::fs::FileType;

use super::nofollow::{self, Folder, MAX_DEPTH};
use super::orders::{How, Place, RawPath};
use super::run_folder::private_folder;
use crate::common::text::printable;

const PARENT: &str = "homes";
const FILES: &str = "home";
const DEFAULTS: &str = "defaults.json";
/// Holds the working folder of the last run. Each run has a shared lock on it.
const LAST_USE: &str = "last-use";

pub struct Home {
    pub(super) files: PathBuf,
    _in_use: File,
}

pub struct About {
    pub name: String,
    pub bytes: u64,
    pub last_used: SystemTime,
    pub last_folder: String,
}

impl Home {
    pub fn open(state_dir: &Path, name: &str, working: &Path) -> anyhow::Result<Self> {
        let folder = state_dir.join(PARENT).join(name);
        let open = || {
            let files = folder.join(FILES);
            private_folder(&files)?;
            fs::write(
                folder.join(LAST_USE),
                working.as_os_str().as_encoded_bytes(),
            )?;
            let in_use = File::open(folder.join(LAST_USE))?;
            in_use.lock_shared()?;
            let files = files.canonicalize()?;
            Folder::open(&files)?.unlock()?;
            std::io::Result::Ok(Self {
                files,
                _in_use: in_use,
            })
        };
        open().with_context(|| format!("cannot open the kept home {}", folder.display()))
    }

    /// Notes which defaults this run writes, and returns those of the last run that it does not.
    pub(super) fn swap_defaults(&self, places: &[Place]) -> std::io::Result<Vec<RawPath>> {
        let record = self.files.with_file_name(DEFAULTS);
        let defaults = places
            .iter()
            .filter(|place| matches!(place.how, How::Default));
        let defaults: Vec<_> = defaults.map(|place| &place.path).collect();
        let earlier = fs::read(&record).unwrap_or_default();
        let mut earlier: Vec<RawPath> = serde_json::from_slice(&earlier).unwrap_or_default();
        earlier.retain(|path| !defaults.contains(&path));
        nofollow::replace(&record, &serde_json::to_vec(&defaults)?)?;
        Ok(earlier)
    }

    pub fn list(state_dir: &Path) -> Vec<About> {
        let entries = fs::read_dir(state_dir.join(PARENT)).into_iter().flatten();
        let about = |entry: fs::DirEntry| {
            let last_use = entry.path().join(LAST_USE);
            let files = Folder::open(&entry.path().canonicalize().ok()?.join(FILES));
            Some(About {
                name: entry.file_name().into_string().ok()?,
                bytes: files.map_or(0, |files| size(&files, 0)),
                last_used: fs::metadata(&last_use).ok()?.modified().ok()?,
                last_folder: String::from_utf8_lossy(&fs::read(last_use).ok()?).into(),
            })
        };
        let mut all: Vec<_> = entries.flatten().filter_map(about).collect();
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

/// The name under which the state folder keeps things for a working folder.
pub fn project_name(working: &Path) -> String {
    let name = working.file_name().unwrap_or_default().to_string_lossy();
    let plain = |c: &char| c.is_ascii_alphanumeric() || *c == '-' || *c == '_';
    let name: String = name.chars().filter(plain).take(32).collect();
    let name = name.trim_start_matches(['-', '_']);
    let sum = digest(&SHA256, working.as_os_str().as_encoded_bytes());
    let sum = hex::encode(sum.as_ref().get(..8).unwrap_or_default());
    match name {
        "" => sum,
        _ => format!("{name}-{sum}"),
    }
}

fn size(folder: &Folder, depth: usize) -> u64 {
    let entries = folder.entries().unwrap_or_default().into_iter();
    let sizes = entries.map(|entry| match entry.kind {
        FileType::Directory if depth < MAX_DEPTH => {
            (folder.child(&entry.name)).map_or(0, |child| size(&child, depth + 1))
        }
        _ => (folder.handle(&entry.name).and_then(|file| file.metadata()))
            .map_or(0, |found| found.blocks() * 512),
    });
    sizes.sum()
}
