//! The command's own copy of a repository's settings.
//!
//! A symlink to the copy is mounted over `.git/config`. git follows it when it saves, so `push -u`
//! and `git config` work. At exit, the branches' tracking settings are written to the real file.
//! Other changes apply in later runs, and never outside.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{GitProgram, GitSetting, render};
use crate::sandbox::files::host_fs::{RawPath, nofollow, stubs};
use crate::sandbox::files::mount_request::GeneratedMount;
use crate::sandbox::files::redact::{Redaction, Redactor};
use crate::sandbox::files::state::{RunFolder, project_name};
use crate::sandbox::{Placement, RUNTIME_DIR};

/// The user's signing key stays outside, so these would fail every commit. Under `run.sign`,
/// `user_settings` gives them new values.
const LEFT_OUT: &[&str] = &[
    "commit.gpgsign",
    "gpg.format",
    "gpg.ssh.allowedsignersfile",
    "gpg.ssh.program",
    "push.gpgsign",
    "tag.forcesignannotated",
    "tag.gpgsign",
    "user.signingkey",
];

/// The current values of each key that was changed.
type ValuesByKey = BTreeMap<String, Vec<String>>;

#[derive(Serialize, Deserialize)]
pub struct PrivateConfig {
    /// The real file, or `None` if the command may not change the repository.
    real: Option<RawPath>,
    copy: RawPath,
    /// Holds the changes that stay in the sandbox.
    kept: RawPath,
    /// The settings that the copy took from the real file.
    seed: Vec<GitSetting>,
}

impl PrivateConfig {
    /// Also returns the mount of the copy, and the source of the symlink to it.
    pub fn create(
        real: &Path,
        is_writable: bool,
        settings: &[GitSetting],
        project: &Path,
        redactor: &Redactor,
        run: &RunFolder,
    ) -> io::Result<(Self, GeneratedMount, PathBuf)> {
        let (folder, link) = (run.folder()?, run.next_path());
        let inside = Path::new(RUNTIME_DIR)
            .join("git")
            .join(folder.on_host.file_name().unwrap_or_default());
        std::os::unix::fs::symlink(inside.join("config"), &link.on_host)?;
        let is_shown = |setting: &&GitSetting| !LEFT_OUT.contains(&&*setting.key);
        let shown = settings.iter().filter(is_shown);
        let config = Self {
            real: is_writable.then(|| real.into()),
            copy: folder.on_host.join("config").into(),
            kept: project.join(project_name(real) + ".json").into(),
            seed: shown
                .map(|setting| redact_setting(setting, redactor))
                .collect(),
        };
        let kept = fs::read(&*config.kept).unwrap_or_default();
        let kept: ValuesByKey = serde_json::from_slice(&kept).unwrap_or_default();
        let mut settings = config.seed.clone();
        settings.retain(|setting| !kept.contains_key(&setting.key));
        for (key, values) in &kept {
            settings.extend(values.iter().map(|value| GitSetting::new(key, value)));
        }
        fs::write(&*config.copy, render(&settings))?;
        stubs::mark(&fs::File::open(&*config.copy)?)?;
        let mount = GeneratedMount {
            path: inside.into(),
            source: folder.source.into(),
            placement: Placement::Temporary,
        };
        Ok((config, mount, link.source))
    }

    /// Saves the command's changes. Returns false if one could not be saved.
    pub fn save(&self, git: &GitProgram) -> bool {
        let is_untouched = nofollow::metadata(&self.copy).is_ok_and(|it| stubs::is_marked(&it));
        let Some(now) = (!is_untouched).then(|| git.read(&self.copy)).flatten() else {
            return true;
        };
        let (before, now) = (by_key(&self.seed), by_key(&now));
        let mut changed: BTreeSet<_> = before.keys().chain(now.keys()).collect();
        changed.retain(|&key| before.get(key) != now.get(key));
        let (mut kept, mut all_saved) = (ValuesByKey::new(), true);
        for key in changed {
            let values = now.get(key).cloned().unwrap_or_default();
            match &self.real {
                Some(real) if is_tracking(key, &values, &before) => {
                    all_saved &= set(git, real, key, values.first());
                }
                _ => drop(kept.insert(key.clone(), values)),
            }
        }
        let kept = serde_json::to_vec(&kept).unwrap_or_default();
        nofollow::replace(&self.kept, &kept).is_ok() && all_saved
    }
}

fn redact_setting(setting: &GitSetting, redactor: &Redactor) -> GitSetting {
    let (section, subsection, name) = setting.parts();
    let key = match subsection.filter(|subsection| subsection.contains("://")) {
        Some(url) => format!("{section}.{}.{name}", redactor.text(url, Redaction::Git)),
        None => setting.key.clone(),
    };
    let line = redactor.text(&format!("{name}={}", setting.value), Redaction::Git);
    GitSetting::new(key, line.split_once('=').unwrap_or_default().1)
}

fn by_key(settings: &[GitSetting]) -> ValuesByKey {
    let mut values = ValuesByKey::new();
    for GitSetting { key, value } in settings {
        values.entry(key.clone()).or_default().push(value.clone());
    }
    values
}

/// Whether this is a tracking setting that is safe outside. A remote that the user does not have is
/// not: it would make their git contact a host that the command chose.
fn is_tracking(key: &str, values: &[String], real: &ValuesByKey) -> bool {
    let name = key
        .strip_prefix("branch.")
        .and_then(|rest| rest.rsplit_once('.'));
    match (name.map(|(_, name)| name), values) {
        (Some(_), []) => true,
        (Some("remote" | "pushremote"), [remote]) => {
            remote == "." || real.contains_key(&format!("remote.{remote}.url"))
        }
        (Some("merge"), [branch]) => branch.starts_with("refs/"),
        (Some("rebase" | "description"), [_]) => true,
        _ => false,
    }
}

fn set(git: &GitProgram, file: &Path, key: &str, value: Option<&String>) -> bool {
    let action = value.map_or("--unset-all", |_| "--replace-all");
    let args = ["config", "--file"].map(OsStr::new).into_iter();
    let args = (args.chain([file.as_os_str()]))
        .chain([action, "--", key].map(OsStr::new))
        .chain(value.map(OsStr::new));
    nofollow::metadata(file).is_ok_and(|found| found.is_file())
        // Unsetting fails where the user has done the same meanwhile.
        && (git.run(Path::new("/"), args, &[]).is_some() || value.is_none())
}
