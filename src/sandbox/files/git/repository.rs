//! Finds the repository that the working folder belongs to, and the checkouts in a scan.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{GitProgram, SourcedSetting, path_of, with_source_file};
use crate::sandbox::files::host_fs::{ResolvedPath, nofollow, resolve};
use crate::sandbox::files::scan::{EntryKind, ScannedEntry};

const MAX_POINTER: u64 = 8192;

#[derive(Clone)]
pub struct GitRepository {
    /// The top of the working tree.
    pub top: PathBuf,
    /// Holds the objects, refs and settings that all its worktrees share.
    pub common: PathBuf,
}

impl GitRepository {
    /// An earlier command may have written any `.git` file on the way, so its git directory counts
    /// only if that points back to this working tree. A repository that contains home is ignored.
    pub fn containing(working: &Path, home: &Path, git: &GitProgram) -> Option<Self> {
        let mut folders = working
            .ancestors()
            .take_while(|folder| !home.starts_with(folder));
        let (top, found) =
            folders.find_map(|top| Some((top, nofollow::metadata(&top.join(".git")).ok()?)))?;
        if top != working && found.uid() != rustix::process::geteuid().as_raw() {
            return None;
        }
        let dot_git = top.join(".git");
        let common = if found.is_dir() {
            dot_git
        } else {
            let own = read_gitfile(&dot_git)?.real;
            let common = common_folder(&own);
            let is_worktree = own.parent() == Some(&common.join("worktrees"))
                && read_path_file(&own.join("gitdir"), "").is_some_and(|back| back.real == dot_git);
            let is_submodule = || {
                let settings = git.read(&own.join("config")).unwrap_or_default();
                settings.iter().any(|setting| {
                    setting.key == "core.worktree"
                        && resolve(&own.join(&setting.value)).is_ok_and(|back| back.real == top)
                })
            };
            (is_worktree || (common == own && is_submodule())).then_some(common)?
        };
        Some(Self {
            top: top.into(),
            common,
        })
    }
}

/// The git directory that a `.git` file points to.
pub fn read_gitfile(dot_git: &Path) -> Option<ResolvedPath> {
    read_path_file(dot_git, "gitdir: ")
}

pub fn common_folder(git_folder: &Path) -> PathBuf {
    read_path_file(&git_folder.join("commondir"), "")
        .map_or(git_folder.into(), |common| common.real)
}

/// The path in one of git's one-line files.
pub fn read_path_file(file: &Path, prefix: &str) -> Option<ResolvedPath> {
    let content = nofollow::read(file, MAX_POINTER).ok()?;
    let mut path = content.strip_prefix(prefix.as_bytes())?;
    while let [rest @ .., b'\n' | b'\r'] = path {
        path = rest;
    }
    // git would stop reading at a NUL, and so use another path.
    if path.contains(&0) {
        return None;
    }
    resolve(&file.parent()?.join(path_of(path))).ok()
}

/// A working tree or a bare repository, and its git directory.
pub struct Checkout {
    pub top: PathBuf,
    pub folder: PathBuf,
}

impl Checkout {
    pub fn of(finding: &ScannedEntry) -> Option<Self> {
        let (path, parent) = (&finding.path, finding.path.parent()?);
        let (top, folder) = match finding.kind {
            EntryKind::GitFile => (parent, read_gitfile(path)?.real),
            EntryKind::GitFolder if path.ends_with(".git") => (parent, path.clone()),
            EntryKind::GitFolder => (&**path, path.clone()),
            _ => return None,
        };
        Some(Self {
            top: top.into(),
            folder,
        })
    }

    pub fn config_files(&self) -> [PathBuf; 2] {
        [
            common_folder(&self.folder).join("config"),
            self.folder.join("config.worktree"),
        ]
    }

    /// Every setting that git may obey here.
    pub fn settings(&self, outer: &[SourcedSetting], git: &GitProgram) -> Vec<SourcedSetting> {
        let mut all = outer.to_vec();
        for file in self.config_files() {
            let settings = file.canonicalize().ok().and_then(|real| git.read(&real));
            all.extend(with_source_file(&file, settings.unwrap_or_default()));
        }
        git.with_includes(all)
    }
}
