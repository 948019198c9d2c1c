//! Copies the user's package mirror settings into the sandbox, without their logins.
//!
//! A variable stays a variable and a user's file stays a user's file, so a project's own settings
//! win as they do outside. Only known keys are copied. No package manager is run: that would be
//! slow, and would run outside the sandbox a program or a setting that the sandbox can write.

mod address;
mod cargo;
mod go;
mod javascript;
mod maven;
mod prune;
mod python;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{RunPlan, generated_file};
use crate::app::App;
use crate::cli::output::announce;
use crate::common::text::printable;
use crate::common::text_file;
use crate::policy::{HostMap, HostPattern};
use crate::sandbox::files::MountPlan;
use crate::sandbox::{Additions, Placement};
use address::VariableSyntax;

const FILE_LIMIT: u64 = 1 << 20;
/// The kernel's limit on symbolic links in one path lookup.
const MAX_LINKS: usize = 40;

pub fn additions(plan: &RunPlan, app: &App, view: &MountPlan) -> Additions {
    let Some(home) = dirs::home_dir() else {
        return Additions::default();
    };
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let hosts = plan.services().iter().flat_map(|service| &service.hosts);
    let secrets = app.secret_masker();
    let holds_secret = |text: &str| secrets.finds_secret(text.as_bytes());
    // A file that is read-only now may have been written earlier, so check its ancestors too.
    let is_writable = |real: &Path| {
        real.starts_with(&view.working) || real.ancestors().any(|path| view.is_writable(path))
    };
    let variables = variables.collect();
    let mirrors = MirrorSettings::collect(home, variables, hosts, &holds_secret, &is_writable);
    mirrors.warnings.iter().for_each(|line| announce(line));
    mirrors.additions
}

struct MirrorSettings<'a> {
    /// The user's real home, never a sandbox's kept home.
    home: PathBuf,
    variables: BTreeMap<String, String>,
    listed: HostMap<&'a HostPattern>,
    holds_secret: &'a dyn Fn(&str) -> bool,
    /// Whether a real path is one that a sandbox or a cloned repository may have written.
    is_writable: &'a dyn Fn(&Path) -> bool,
    /// `Some` only while reading a file whose variables may be expanded.
    syntax: Option<VariableSyntax>,
    /// The file or variable that is being read, for warnings.
    source: String,
    additions: Additions,
    warnings: Vec<String>,
}

impl<'a> MirrorSettings<'a> {
    fn collect(
        home: PathBuf,
        variables: BTreeMap<String, String>,
        hosts: impl IntoIterator<Item = &'a HostPattern>,
        holds_secret: &'a dyn Fn(&str) -> bool,
        is_writable: &'a dyn Fn(&Path) -> bool,
    ) -> Self {
        let mut listed = HostMap::default();
        for pattern in hosts {
            listed.insert(&pattern.names, pattern);
        }
        let mut mirrors = Self {
            home,
            variables,
            listed,
            holds_secret,
            is_writable,
            syntax: None,
            source: String::new(),
            additions: Additions::default(),
            warnings: Vec::new(),
        };
        javascript::copy(&mut mirrors);
        python::copy(&mut mirrors);
        cargo::copy(&mut mirrors);
        go::copy(&mut mirrors);
        maven::copy(&mut mirrors);
        mirrors
    }

    /// Copies each variable with a wanted name, keeping the part that `filter` returns.
    fn copy_variables(
        &mut self,
        wanted: impl Fn(&str) -> bool,
        filter: impl Fn(&mut Self, &str) -> Option<String>,
    ) {
        let chosen = self.variables.iter().filter(|(name, _)| wanted(name));
        let chosen: Vec<_> = chosen.map(|(n, v)| (n.clone(), v.clone())).collect();
        for (name, value) in chosen {
            self.source.clone_from(&name);
            let kept = filter(self, &value);
            (self.additions.variables).extend(kept.map(|value| (name, value)));
        }
    }

    /// Copies the part of the file `from` that `filter` returns to `to`, under the sandbox's home.
    fn copy_file(
        &mut self,
        from: &Path,
        to: &str,
        filter: impl Fn(&mut Self, &str) -> Option<String>,
    ) {
        let Some(real) = self.locate(from) else {
            return;
        };
        // A variable may point at a file in any repository, so only the default path is trusted.
        let is_users_own = from == self.home.join(to) && !(self.is_writable)(&real);
        self.syntax = VariableSyntax::of(to).filter(|_| is_users_own);
        let kept = self.read(&real).and_then(|text| filter(self, &text));
        self.syntax = None;
        if let Some(text) = kept.filter(|text| !text.is_empty()) {
            (self.additions.files).push(generated_file(to, text, Placement::Default));
        }
    }

    /// The real path of a settings file.
    fn locate(&mut self, path: &Path) -> Option<PathBuf> {
        self.source = path.to_string_lossy().into_owned();
        // Opening a FIFO would block.
        if !path.is_file() {
            return None;
        }
        if self.has_writable_link(&std::path::absolute(path).ok()?, MAX_LINKS) {
            return self.unreadable("a link on the way to it is in a writable folder");
        }
        path.canonicalize().ok()
    }

    fn has_writable_link(&self, path: &Path, depth: usize) -> bool {
        // Drop any trailing slash, with which a link would pass for a folder.
        let path: PathBuf = path.components().collect();
        path.ancestors().any(|link| {
            let (Ok(target), Some(folder)) = (link.read_link(), link.parent()) else {
                return false;
            };
            folder.canonicalize().ok().is_none_or(|folder| {
                depth == 0
                    || (self.is_writable)(&folder)
                    || self.has_writable_link(&folder.join(target), depth - 1)
            })
        })
    }

    fn read(&mut self, path: &Path) -> Option<String> {
        match text_file::read(path, FILE_LIMIT) {
            Ok(text) => Some(text),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
            Err(error) => self.unreadable(&error.to_string()),
        }
    }

    /// `why` must not quote the file's content, as a parser's error might.
    fn unreadable<T>(&mut self, why: &str) -> Option<T> {
        self.warn(&format!("{why}, so the sandbox gets no mirror from it"));
        None
    }

    fn warn(&mut self, text: &str) {
        let line = printable(&format!("{}: {text}", self.source));
        if !self.warnings.contains(&line) {
            self.warnings.push(line);
        }
    }

    /// The path in the first of these variables that is set, or else `default` under home.
    fn path(&self, variables: &[&str], default: &str) -> PathBuf {
        let mut values = variables
            .iter()
            .filter_map(|&name| self.variables.get(name));
        (values.find(|value| !value.is_empty())).map_or(self.home.join(default), PathBuf::from)
    }

    fn config_folder(&self) -> PathBuf {
        self.path(&["XDG_CONFIG_HOME"], ".config")
    }
}

/// `None` if there are no parts.
fn joined(parts: impl IntoIterator<Item = String>, separator: &str) -> Option<String> {
    let parts: Vec<_> = parts.into_iter().collect();
    (!parts.is_empty()).then(|| parts.join(separator))
}
