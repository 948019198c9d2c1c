//! Keeps stubs out of `git status`, `git add` and `git clean`, by lines in `info/exclude`.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{GitRepository, MAX_CONFIG, pattern};
use crate::sandbox::files::host_fs::RawPath;
use crate::sandbox::files::host_fs::nofollow::{self, Folder};
use crate::sandbox::files::state::project_name;

#[derive(Serialize, Deserialize)]
pub struct Exclusion {
    file: RawPath,
    /// Precedes each added line, and is the same for all runs in one working folder.
    comment: String,
}

impl Exclusion {
    pub fn add(repository: &GitRepository, working: &Path, stubs: &[PathBuf]) -> io::Result<Self> {
        let _ = Folder::open(&repository.common)?.create_folder("info".as_ref());
        let project = project_name(working);
        let exclusion = Self {
            file: repository.common.join("info/exclude").into(),
            comment: format!("# While `keystile run` lasts in {project}:\n"),
        };
        let in_tree = stubs
            .iter()
            .filter(|stub| !stub.starts_with(&repository.common));
        let relative = in_tree.filter_map(|stub| stub.strip_prefix(&repository.top).ok());
        let lines = relative.map(|stub| format!("{}{}\n", exclusion.comment, pattern(stub)));
        exclusion.rewrite(&lines.collect::<String>())?;
        Ok(exclusion)
    }

    pub fn remove(&self) -> io::Result<()> {
        self.rewrite("")
    }

    /// Replaces the added lines. They come first, so that the user's last line stays as it is.
    fn rewrite(&self, ours: &str) -> io::Result<()> {
        let old = match nofollow::read(&self.file, MAX_CONFIG) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            old => old?,
        };
        let mut lines = old.split_inclusive(|&byte| byte == b'\n');
        let mut new = ours.as_bytes().to_vec();
        while let Some(line) = lines.next() {
            match line == self.comment.as_bytes() {
                true => drop(lines.next()),
                false => new.extend(line),
            }
        }
        match new == old {
            true => Ok(()),
            false => nofollow::replace(&self.file, &new),
        }
    }
}
