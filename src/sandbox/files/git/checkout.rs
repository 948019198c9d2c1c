//! A checkout that the scan found, and the settings that apply in it.

use std::path::PathBuf;

use super::{GitProgram, SourcedSetting, common_folder, read_gitfile, sourced};
use crate::sandbox::files::scan::{EntryKind, ScannedEntry};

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
            all.extend(sourced(&file, settings.unwrap_or_default()));
        }
        git.with_includes(all)
    }
}
