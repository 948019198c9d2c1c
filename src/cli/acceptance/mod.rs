//! Records which policies the user has accepted: one file in the state folder for each policy path,
//! holding the policy's fingerprint.

pub mod review;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{self, SHA256};

use super::output::shell_quote;
use crate::app::{PolicyValidator, default_state_dir};
use crate::common::text::printable;
use crate::config::Config;
use crate::sandbox::files::{private_folder, project_name};

const FOLDER: &str = "trusted";
/// Programs in these folders are fingerprinted by path only: system updates change them, and a
/// cloned repository cannot.
const SYSTEM_FOLDERS: &[&str] = &["/bin", "/gnu/store", "/nix/store", "/sbin", "/snap", "/usr"];

/// The policy that a command started with. Each reload is compared with it.
pub struct Acceptance {
    state_dir: PathBuf,
    files: Vec<(PathBuf, [u8; 32])>,
    outer_boundaries: Vec<(PathBuf, [u8; 32])>,
    /// The policy's files, kept open so that their inode numbers are not reused.
    originals: Vec<File>,
    /// What the policy reads, runs and sends. `None` if the user named the policy with a flag.
    capabilities: Option<BTreeSet<String>>,
}

/// What a sandbox could do to the policy's files.
#[derive(Clone, Copy, PartialEq)]
pub enum PolicyExposure {
    OutOfReach,
    /// A mount protects each file, until the host replaces that file.
    Covered,
    Writable,
}

impl Acceptance {
    /// Trusts a policy that the user named. For an implicit one that is not yet accepted, prompts
    /// the user.
    pub fn obtain(config: &Config, is_implicit: bool, state_dir: &Path) -> anyhow::Result<Self> {
        if is_implicit && !is_accepted(config, state_dir) {
            prompt(config)?;
            accept(config, state_dir)?;
        }
        let regular = config
            .files
            .iter()
            .chain(&config.outer_boundaries)
            .filter(|(path, _)| path.is_file());
        Ok(Self {
            state_dir: state_dir.into(),
            files: config.files.clone(),
            outer_boundaries: config.outer_boundaries.clone(),
            originals: regular.flat_map(|(path, _)| File::open(path)).collect(),
            capabilities: is_implicit.then(|| review::lines(config)),
        })
    }

    pub fn into_validator(self) -> PolicyValidator {
        Arc::new(move |config| self.check(config, |_| PolicyExposure::OutOfReach))
    }

    /// Fails if a reloaded policy needs accepting again. An edit in place counts as the user's own,
    /// since git and sandboxes replace files instead.
    pub fn check(
        &self,
        config: &Config,
        exposure: impl Fn(&Path) -> PolicyExposure,
    ) -> anyhow::Result<()> {
        let inode = |found: fs::Metadata| (found.dev(), found.ino());
        let originals = self.originals.iter().flat_map(File::metadata);
        let originals: Vec<_> = originals.map(inode).collect();
        let is_original =
            |path: &Path| fs::metadata(path).is_ok_and(|found| originals.contains(&inode(found)));
        let gains_capability = || {
            (self.capabilities.as_ref()).is_some_and(|old| !review::lines(config).is_subset(old))
        };
        let is_exposed = |file: &(PathBuf, _)| match exposure(&file.0) {
            _ if self.outer_boundaries.contains(file) => false,
            PolicyExposure::Covered => !is_original(&file.0),
            other => other == PolicyExposure::Writable,
        };
        ensure!(
            !config.outer_boundaries.iter().any(is_exposed),
            "the sandbox could have written its boundary, so only a new run can loosen that"
        );
        let is_changed = |file: &&_| !self.files.contains(file);
        let mut changed = config.files.iter().filter(is_changed);
        let reason = changed.find_map(|(path, _)| match (exposure(path), is_original(path)) {
            (PolicyExposure::Writable, _) | (PolicyExposure::Covered, false) => {
                Some("the sandbox could have written it")
            }
            (PolicyExposure::OutOfReach, false) if gains_capability() => {
                Some("it reads, runs or sends more than the one that you accepted")
            }
            _ => None,
        });
        if let Some(reason) = reason.filter(|_| !is_accepted(config, &self.state_dir)) {
            let file = printable(&policy_path(config)?.to_string_lossy());
            bail!(
                "{reason}; `keystile trust {}` shows and accepts it",
                shell_quote(&file)
            );
        }
        Ok(())
    }
}

pub fn accept(config: &Config, state_dir: &Path) -> anyhow::Result<()> {
    let (path, folder) = (policy_path(config)?, state_dir.join(FOLDER));
    let save = || {
        private_folder(&folder)?;
        fs::write(folder.join(project_name(&path)), fingerprint(config)?)
    };
    save().with_context(|| format!("cannot record the acceptance in {}", folder.display()))
}

/// An acceptance belongs to the user, so one in the default state folder counts too.
fn is_accepted(config: &Config, state_dir: &Path) -> bool {
    let (Ok(path), Ok(fingerprint)) = (policy_path(config), fingerprint(config)) else {
        return false;
    };
    let folders = [state_dir.into()].into_iter().chain(default_state_dir());
    let mut records = folders.map(|folder| folder.join(FOLDER).join(project_name(&path)));
    records.any(|record| fs::read_to_string(record).is_ok_and(|saved| saved == fingerprint))
}

fn prompt(config: &Config) -> anyhow::Result<()> {
    let file = printable(&policy_path(config)?.to_string_lossy());
    ensure!(
        io::stdin().is_terminal() && io::stderr().is_terminal(),
        "{file} is new or has changed, and a policy can read your files and send them anywhere. \
         Run `keystile trust` to see what it does and accept it, or name it with --policy"
    );
    // Discard typed-ahead input, so that it cannot answer the prompt.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    let review = review::text(config);
    write!(
        io::stderr(),
        "{file} is new or has changed. {review}Accept it? [y/N] "
    )?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let is_yes = ["y", "yes"].contains(&&*answer.trim().to_ascii_lowercase());
    ensure!(is_yes, "the policy was not accepted");
    Ok(())
}

/// The policy's paths are relative to its folder, even if the file is a link.
fn policy_path(config: &Config) -> anyhow::Result<PathBuf> {
    let (path, _) = config.files.first().context("there is no policy file")?;
    let parts = path.parent().zip(path.file_name());
    let (folder, name) = parts.context("it is no file")?;
    Ok(folder.canonicalize()?.join(name))
}

/// A digest of the policy, the files that it includes, and the programs that it runs.
fn fingerprint(config: &Config) -> io::Result<String> {
    let mut sum = digest::Context::new(&SHA256);
    for (_, digest) in &config.files {
        sum.update(digest);
    }
    let folder = (config.files.first()).and_then(|(path, _)| path.parent()?.canonicalize().ok());
    for program in config.secrets.programs() {
        let real = program.canonicalize()?;
        let is_beside = folder.iter().any(|folder| real.starts_with(folder));
        sum.update(digest::digest(&SHA256, real.as_os_str().as_encoded_bytes()).as_ref());
        if is_beside || !SYSTEM_FOLDERS.iter().any(|system| real.starts_with(system)) {
            sum.update(digest::digest(&SHA256, &fs::read(real)?).as_ref());
        }
    }
    Ok(hex::encode(sum.finish()))
}
