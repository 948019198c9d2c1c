//! The messages that tell the user what the cleanup found and did.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use crate::common::text::{printable, truncate};
use crate::sandbox::display_path;

/// Limits on the output, since the command controls the number of files and their names.
const MAX_LISTED: usize = 50;
const MAX_NAME: usize = 300;

#[derive(Default)]
pub struct CleanupReport {
    /// Paths are shown relative to this.
    pub working: PathBuf,
    disarmed: Vec<String>,
    failed: Vec<String>,
    pub replaced: BTreeSet<PathBuf>,
    pub committed: BTreeSet<PathBuf>,
    pub notes: Vec<String>,
}

impl CleanupReport {
    /// `keys` lists the settings that were removed. It is empty if the whole file was disarmed.
    pub fn disarmed(&mut self, path: &Path, keys: String, outcome: io::Result<PathBuf>) {
        let name = match &*keys {
            "" => self.name(path),
            keys => format!(
                "{} in {}",
                printable(truncate(keys, MAX_NAME)),
                self.name(path)
            ),
        };
        match outcome {
            Ok(aside) => (self.disarmed).push(format!("{name}, kept as {}", self.name(&aside))),
            // Another run has disarmed it first.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => self.failed.push(format!("{name}: {error}")),
        }
    }

    pub fn made_unreadable(&mut self, path: &Path, outcome: io::Result<()>) {
        let name = self.name(path);
        match outcome {
            Ok(()) => (self.disarmed).push(format!("{name}, too deep to search, has mode 000 now")),
            Err(error) => self.failed.push(format!("{name}: {error}")),
        }
    }

    pub fn fail(&mut self, error: &anyhow::Error) {
        self.failed.push(format!("{error:#}"));
    }

    pub fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Each is one message, which may have several lines.
    pub fn messages(&self) -> Vec<String> {
        let names = |paths: &BTreeSet<PathBuf>| paths.iter().map(|path| self.name(path)).collect();
        let lists: [(&str, Vec<String>); 4] = [
            (
                "NOT DISARMED; check these before you use git or an editor here:",
                self.failed.clone(),
            ),
            (
                "disarmed, since it could have run outside the sandbox (`--write PATH` allows it):",
                self.disarmed.clone(),
            ),
            (
                "protected files were committed or staged; read them before you check out or merge:",
                names(&self.committed),
            ),
            (
                "replaced during the run, and so unprotected for a moment; check that it is as you saved it:",
                names(&self.replaced),
            ),
        ];
        let lists = lists
            .into_iter()
            .filter(|(_, items)| !items.is_empty())
            .map(|(title, mut items)| {
                let rest = items.len().saturating_sub(MAX_LISTED);
                items.truncate(MAX_LISTED);
                items.extend((rest > 0).then(|| format!("and {rest} more")));
                format!("{title}\n  {}", items.join("\n  "))
            });
        lists.chain(self.notes.iter().cloned()).collect()
    }

    fn name(&self, path: &Path) -> String {
        let relative = path.strip_prefix(&self.working).unwrap_or(path);
        truncate(&display_path(relative), MAX_NAME).into()
    }
}
