//! Scans the command's folders, before and after it runs, for files that need protection.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::{FileType, readlinkat};

use super::host_fs::nofollow::{Folder, FolderEntry, MAX_DEPTH};
use super::names;
use super::parallel_walk::walk_in_parallel;
use super::redact::Redaction;
use crate::sandbox::display_path;

/// The folders of the state folder in which commands write.
const WRITTEN_STATE: &[&str] = &["active", "homes", "projects"];
/// Each may hold `MAX_DEPTH` descriptors, and 1024 is the usual limit.
const MAX_THREADS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum EntryKind {
    /// A file or folder that editors, shells or agents load without being asked.
    Settings,
    Secrets(Redaction),
    /// A folder that git would take for a git directory.
    GitFolder,
    /// A `.git` file, which points to a git directory.
    GitFile,
    /// A symlink or FIFO in or as a git directory. git writes through one, and blocks on the other.
    GitLink,
    /// A symlink that may lead into the state folder.
    StateLink,
    /// A hard link to one of the scanner's `inodes`.
    HardLink(u64),
    Socket,
    Unreadable,
    TooDeep,
}

pub struct ScannedEntry {
    pub path: PathBuf,
    pub kind: EntryKind,
    pub in_dependency: bool,
}

pub struct FolderScan<'a> {
    pub descends_into: &'a (dyn Fn(&Path) -> bool + Sync),
    /// Whether to make an unreadable folder readable.
    pub restores_access: bool,
    pub inodes: &'a HashSet<u64>,
    /// Whether a root belongs entirely to some tool, as a cache does.
    pub is_cache: &'a (dyn Fn(&Path) -> bool + Sync),
}

#[derive(Clone, Copy, Default)]
struct ScanContext {
    depth: usize,
    git: bool,
    /// Under `.git` a protected name is only a branch's name. `git` does not suffice for that,
    /// since any folder can be made to look like a git directory.
    dot_git: bool,
    dependency: bool,
}

struct PendingFolder {
    /// `None` for a root.
    parent: Option<Arc<Folder>>,
    path: PathBuf,
    within: ScanContext,
}

impl FolderScan<'_> {
    /// Returns the results sorted by path.
    pub fn run<'r>(
        &self,
        roots: impl IntoIterator<Item = &'r Path>,
    ) -> anyhow::Result<Vec<ScannedEntry>> {
        let roots: BTreeSet<_> = roots.into_iter().collect();
        let enters = |path: &Path| !roots.contains(path) && (self.descends_into)(path);
        let scan = FolderScan {
            descends_into: &enters,
            ..*self
        };
        let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let mut found = Vec::new();
        // Outermost first, since its walk may have to restore access to a root inside it.
        for &root in &roots {
            let root = PendingFolder {
                parent: None,
                path: root.into(),
                within: ScanContext {
                    dependency: (self.is_cache)(root),
                    ..ScanContext::default()
                },
            };
            let visit = |folder, found: &mut _| scan.visit(folder, found);
            found.extend(walk_in_parallel(threads.min(MAX_THREADS), root, visit)?);
        }
        // For one path, what its parent's listing showed comes before what its own did.
        let is_own =
            |it: &ScannedEntry| matches!(it.kind, EntryKind::GitFolder | EntryKind::Unreadable);
        found.sort_by(|a, b| (&a.path, is_own(a)).cmp(&(&b.path, is_own(b))));
        Ok(found)
    }

    /// Returns the subfolders to visit.
    fn visit(
        &self,
        pending: PendingFolder,
        found: &mut Vec<ScannedEntry>,
    ) -> anyhow::Result<Vec<PendingFolder>> {
        let (path, mut within) = (&*pending.path, pending.within);
        let folder = match pending.parent {
            Some(parent) => parent.child(path.file_name().unwrap_or_default()),
            None => Folder::open(path),
        };
        let mut add = |path, kind, within: ScanContext| {
            let in_dependency = within.dependency;
            found.push(ScannedEntry {
                path,
                kind,
                in_dependency,
            });
        };
        let listed = folder.and_then(|folder| Ok((self.entries(&folder)?, folder)));
        let (entries, folder) = match listed {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
            Err(error) if error.kind() == PermissionDenied => {
                add(path.into(), EntryKind::Unreadable, within);
                return Ok(Vec::new());
            }
            failed => failed.with_context(|| format!("cannot search {}", display_path(path)))?,
        };
        if is_git_folder(path, &entries) {
            add(path.into(), EntryKind::GitFolder, within);
            within.git = true;
            within.dot_git |= path.ends_with(".git");
        }
        for entry in &entries {
            let kinds = self.kinds(&folder, path, entry, within);
            for kind in kinds.into_iter().flatten() {
                add(path.join(&entry.name), kind, within);
            }
        }
        let (folder, mut subfolders) = (Arc::new(folder), Vec::new());
        let is_folder = |entry: &&FolderEntry| entry.kind == FileType::Directory;
        for entry in entries.iter().filter(is_folder) {
            let path = path.join(&entry.name);
            let is_dependency =
                !within.git && names::matches_any(names::DEPENDENCY_FOLDERS, &entry.name);
            let within = ScanContext {
                depth: within.depth + 1,
                dependency: within.dependency || is_dependency,
                ..within
            };
            if within.depth < MAX_DEPTH && (self.descends_into)(&path) {
                let parent = Some(folder.clone());
                subfolders.push(PendingFolder {
                    parent,
                    path,
                    within,
                });
            }
        }
        Ok(subfolders)
    }

    fn entries(&self, folder: &Folder) -> io::Result<Vec<FolderEntry>> {
        match folder.entries() {
            Err(_) if self.restores_access && folder.restore_access().is_ok() => folder.entries(),
            entries => entries,
        }
    }

    fn kinds(
        &self,
        folder: &Folder,
        path: &Path,
        entry: &FolderEntry,
        within: ScanContext,
    ) -> [Option<EntryKind>; 3] {
        let is_dot_git = entry.name.eq_ignore_ascii_case(".git");
        let by_type = match entry.kind {
            FileType::Symlink | FileType::Fifo if within.git || is_dot_git => {
                Some(EntryKind::GitLink)
            }
            FileType::Symlink => {
                may_lead_to_state(folder, &entry.name).then_some(EntryKind::StateLink)
            }
            FileType::RegularFile if self.inodes.contains(&entry.inode) => {
                Some(EntryKind::HardLink(entry.inode))
            }
            FileType::RegularFile if is_dot_git => Some(EntryKind::GitFile),
            FileType::Directory if within.depth + 1 == MAX_DEPTH => Some(EntryKind::TooDeep),
            FileType::Socket => Some(EntryKind::Socket),
            _ => None,
        };
        if within.dot_git || within.dependency || !names::may_need_protection(&entry.name) {
            return [by_type, None, None];
        }
        let is_file = matches!(entry.kind, FileType::RegularFile | FileType::Symlink);
        [
            by_type,
            names::is_obeyed(&entry.name).then_some(EntryKind::Settings),
            names::redaction(path, &entry.name)
                .filter(|_| is_file)
                .map(EntryKind::Secrets),
        ]
    }
}

fn is_git_folder(path: &Path, entries: &[FolderEntry]) -> bool {
    let has = |name| (entries.iter()).any(|entry| entry.name.eq_ignore_ascii_case(name));
    // An incomplete `.git` counts too, since `git init` would complete it and keep its content.
    path.file_name()
        .is_some_and(|name| name.eq_ignore_ascii_case(".git"))
        || (has("HEAD") && (has("commondir") || (has("objects") && has("refs"))))
}

/// In any chain of symlinks into the state folder, one target must name one of these folders.
fn may_lead_to_state(folder: &Folder, name: &OsStr) -> bool {
    readlinkat(&folder.0, name, []).is_ok_and(|target| {
        let mut parts = Path::new(OsStr::from_bytes(target.as_bytes())).iter();
        parts.any(|part| names::matches_any(WRITTEN_STATE, part))
    })
}

/// Whether a folder that was named with `--write` is, or lies in, a dependency folder.
pub fn is_cache(named: &Path, working: &Path) -> bool {
    (named.ancestors())
        .take_while(|folder| !working.starts_with(folder))
        .filter_map(Path::file_name)
        .any(|name| names::matches_any(names::DEPENDENCY_FOLDERS, name))
}
