//! Walks the command's folders, before and after it runs, for what matters outside the sandbox.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{FileType, readlinkat};

use super::names;
use super::nofollow::{Entry, Folder, MAX_DEPTH};
use super::redact::Style;
use super::shown;

/// The folders of the state folder in which commands write.
const WRITTEN_STATE: &[&str] = &["active", "homes", "projects"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Editors, shells or agents obey it by themselves.
    Obeyed,
    Secrets(Style),
    /// git would take it for a repository's own folder.
    GitFolder,
    /// A `.git` that names such a folder.
    GitFile,
    /// A link or a FIFO in such a folder, or in its place. git writes through one, and waits on the other.
    GitLink,
    /// A link that may lead into the state folder.
    StateLink,
    /// Another name of one of the wanted inodes.
    HardLink(u64),
    Socket,
    Unreadable,
    TooDeep,
}

pub struct Finding {
    pub path: PathBuf,
    pub kind: Kind,
    pub in_dependency: bool,
}

pub struct Survey<'a> {
    pub enters: &'a dyn Fn(&Path) -> bool,
    /// Whether to make a folder readable that is not.
    pub unlocks: bool,
    pub inodes: &'a HashSet<u64>,
    /// Whether all of a root belongs to some tool, as a cache does.
    pub is_cache: &'a dyn Fn(&Path) -> bool,
}

#[derive(Clone, Copy, Default)]
struct Within {
    depth: usize,
    git: bool,
    /// Where a listed name is a branch's. Any folder can be given a repository's shape, but not this name.
    dot_git: bool,
    dependency: bool,
}

impl Survey<'_> {
    /// In the order of their paths.
    pub fn of<'r>(
        &self,
        roots: impl IntoIterator<Item = &'r Path>,
    ) -> anyhow::Result<Vec<Finding>> {
        let roots: HashSet<_> = roots.into_iter().collect();
        let enters = |path: &Path| !roots.contains(path) && (self.enters)(path);
        let survey = Survey {
            enters: &enters,
            ..*self
        };
        let mut found = Vec::new();
        for root in &roots {
            let within = Within {
                dependency: (self.is_cache)(root),
                ..Within::default()
            };
            survey.walk(Folder::open(root), root, within, &mut found)?;
        }
        found.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(found)
    }

    fn walk(
        &self,
        folder: io::Result<Folder>,
        path: &Path,
        mut within: Within,
        found: &mut Vec<Finding>,
    ) -> anyhow::Result<()> {
        let mut note = |path, kind, within: Within| {
            let in_dependency = within.dependency;
            found.push(Finding {
                path,
                kind,
                in_dependency,
            });
        };
        let listed = folder.and_then(|folder| Ok((self.entries(&folder)?, folder)));
        let (entries, folder) = match listed {
            Ok(listed) => listed,
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => return Ok(()),
                io::ErrorKind::PermissionDenied => {
                    note(path.into(), Kind::Unreadable, within);
                    return Ok(());
                }
                _ => return Err(error).with_context(|| format!("cannot search {}", shown(path))),
            },
        };
        if is_git_folder(path, &entries) {
            note(path.into(), Kind::GitFolder, within);
            within.git = true;
            within.dot_git |= path.ends_with(".git");
        }
        for entry in &entries {
            for kind in self
                .kinds(&folder, path, entry, within)
                .into_iter()
                .flatten()
            {
                note(path.join(&entry.name), kind, within);
            }
        }
        for entry in entries
            .iter()
            .filter(|entry| entry.kind == FileType::Directory)
        {
            let path = path.join(&entry.name);
            let is_dependency =
                !within.git && names::is_among(names::DEPENDENCY_FOLDERS, &entry.name);
            let within = Within {
                depth: within.depth + 1,
                dependency: within.dependency || is_dependency,
                ..within
            };
            if within.depth < MAX_DEPTH && (self.enters)(&path) {
                self.walk(folder.child(&entry.name), &path, within, found)?;
            }
        }
        Ok(())
    }

    fn entries(&self, folder: &Folder) -> io::Result<Vec<Entry>> {
        match folder.entries() {
            Err(_) if self.unlocks && folder.unlock().is_ok() => folder.entries(),
            entries => entries,
        }
    }

    fn kinds(
        &self,
        folder: &Folder,
        path: &Path,
        entry: &Entry,
        within: Within,
    ) -> [Option<Kind>; 3] {
        let is_dot_git = entry.name.eq_ignore_ascii_case(".git");
        let by_type = match entry.kind {
            FileType::Symlink | FileType::Fifo if within.git || is_dot_git => Some(Kind::GitLink),
            FileType::Symlink => names_state(folder, &entry.name).then_some(Kind::StateLink),
            FileType::RegularFile if self.inodes.contains(&entry.inode) => {
                Some(Kind::HardLink(entry.inode))
            }
            FileType::RegularFile if is_dot_git => Some(Kind::GitFile),
            FileType::Directory if within.depth + 1 == MAX_DEPTH => Some(Kind::TooDeep),
            FileType::Socket => Some(Kind::Socket),
            _ => None,
        };
        if within.dot_git || within.dependency {
            return [by_type, None, None];
        }
        let is_file = matches!(entry.kind, FileType::RegularFile | FileType::Symlink);
        [
            by_type,
            names::is_obeyed(&entry.name).then_some(Kind::Obeyed),
            names::redaction(path, &entry.name)
                .filter(|_| is_file)
                .map(Kind::Secrets),
        ]
    }
}

fn is_git_folder(path: &Path, entries: &[Entry]) -> bool {
    let has = |name| {
        entries
            .iter()
            .any(|entry| entry.name.eq_ignore_ascii_case(name))
    };
    // `git init` would complete a `.git`, and keep what it holds.
    path.file_name()
        .is_some_and(|name| name.eq_ignore_ascii_case(".git"))
        || (has("HEAD") && (has("commondir") || (has("objects") && has("refs"))))
}

/// However many links lead there, one of them has to name such a folder.
fn names_state(folder: &Folder, name: &OsStr) -> bool {
    readlinkat(&folder.0, name, []).is_ok_and(|target| {
        let mut parts = Path::new(OsStr::from_bytes(target.as_bytes())).iter();
        parts.any(|part| names::is_among(WRITTEN_STATE, part))
    })
}

/// Of a folder that was named with `--write`.
pub fn is_cache(named: &Path, working: &Path) -> bool {
    let mut own = named
        .ancestors()
        .take_while(|folder| !working.starts_with(folder));
    own.any(|folder| {
        names::is_among(
            names::DEPENDENCY_FOLDERS,
            folder.file_name().unwrap_or_default(),
        )
    })
}
