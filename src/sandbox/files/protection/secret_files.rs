//! Mounts a read-only copy with placeholders over each file that holds secrets.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::ensure;

use super::overmounts::Overmounts;
use crate::sandbox::files::git::{self, GitSetting, commits};
use crate::sandbox::files::host_fs::{nofollow, resolve};
use crate::sandbox::files::mount_request::{GeneratedMount, Overmount};
use crate::sandbox::files::names;
use crate::sandbox::files::redact::{Redaction, Redactor};
use crate::sandbox::files::state::RunFolder;
use crate::sandbox::{Placement, RUNTIME_DIR, display_path};

/// A larger file is masked whole.
pub const MAX_FILE: u64 = 1 << 20;

#[derive(Default)]
pub struct SecretFiles {
    copies: Vec<RedactedCopy>,
    pub warnings: Vec<String>,
}

struct RedactedCopy {
    real: PathBuf,
    file: File,
    style: Redaction,
    /// A tracked file's copy keeps its size, or git would report it as modified.
    is_tracked: bool,
    modified: Option<SystemTime>,
}

impl SecretFiles {
    pub fn protect(
        &mut self,
        overmounts: &mut Overmounts,
        found: impl Iterator<Item = (PathBuf, Redaction)>,
        redactor: &Redactor,
        run: &RunFolder,
    ) -> anyhow::Result<()> {
        let plan = overmounts.plan;
        let mut files = BTreeMap::new();
        for (path, style) in found {
            if let Ok(resolved) = resolve(&path)
                && nofollow::metadata(&resolved.real).is_ok_and(|found| found.is_file())
                && plan.is_visible(&resolved.real)
                && !has_own_copy(overmounts, &resolved.real)
            {
                // The target's own name counts too: a command can create or remove a symlink.
                let parts = resolved.real.parent().zip(resolved.real.file_name());
                let own = parts.and_then(|(folder, name)| names::redaction(folder, name));
                let known = files.entry(resolved.real).or_insert(style);
                *known = own
                    .filter(|own| *own >= Redaction::Settings)
                    .unwrap_or(style.max(*known));
                for link in &resolved.links {
                    overmounts.protect_link(&link.path);
                }
            }
        }
        let repository = plan.repository.as_ref();
        let staged = repository
            .map(|repository| commits::staged_contents(&repository.top, files.keys(), &plan.git));
        let staged = staged.unwrap_or_default();
        for (real, style) in files {
            let staged = staged.get(&real).map(Vec::as_slice);
            if let Some(overmount) =
                self.overmount_for(&real, style, staged, overmounts, redactor, run)?
            {
                // If a parent folder were renamed, a later run might not find the file.
                overmounts.pin_parents(&real);
                overmounts.all.insert(real, overmount);
            }
        }
        Ok(())
    }

    fn overmount_for(
        &mut self,
        real: &Path,
        style: Redaction,
        staged: Option<&[u8]>,
        overmounts: &Overmounts,
        redactor: &Redactor,
        run: &RunFolder,
    ) -> anyhow::Result<Option<Overmount>> {
        let modified = modified(real);
        let content = nofollow::read(real, MAX_FILE).ok();
        let has_secret = |bytes: &[u8]| redactor.has_gateway_secret(bytes);
        let has_gateway_secret = content.as_deref().is_some_and(has_secret);
        if overmounts.plan.granted.contains_key(real) {
            ensure!(
                !has_gateway_secret,
                "{} holds one of the policy's secrets, so the command cannot be given it; take that value out first",
                display_path(real)
            );
            return Ok(None);
        }
        if staged.is_some_and(has_secret) {
            self.warnings.push(format!(
                "git has {} with one of the policy's secrets in it, where the command can read it; change that secret",
                display_path(real)
            ));
        }
        // The user may add a secret to a `.env` at any time.
        let always_copies = style == Redaction::Variables || has_gateway_secret;
        if !always_copies && staged.is_some() && staged == content.as_deref() {
            return Ok(None);
        }
        let Some(content) = content.filter(|_| style != Redaction::Opaque) else {
            return Ok(Some(Overmount::Hidden));
        };
        let redacted = match redactor.file(&content, style, staged.is_some()) {
            None if !always_copies => return Ok(None),
            redacted => redacted.unwrap_or(content),
        };
        let copy = run.file(&redacted)?;
        let file = File::options().write(true).open(&copy.on_host)?;
        fs::set_permissions(&copy.on_host, nofollow::metadata(real)?.permissions())?;
        self.copies.push(RedactedCopy {
            real: real.into(),
            file,
            style,
            is_tracked: staged.is_some(),
            modified,
        });
        Ok(Some(Overmount::Replaced(copy.source.into())))
    }

    /// Returns the settings for a clean filter that makes git in the sandbox see each copy as the
    /// staged file, so that no commit puts placeholders in the repository.
    pub fn git_filter(
        &self,
        top: &Path,
        run: &RunFolder,
        generated_mounts: &mut Vec<GeneratedMount>,
    ) -> std::io::Result<Vec<GitSetting>> {
        let tracked = self.copies.iter().filter(|copy| copy.is_tracked);
        let relative = tracked.filter_map(|copy| copy.real.strip_prefix(top).ok());
        let lines: String = relative
            .map(|path| git::pattern(path) + " filter=keystile\n")
            .collect();
        if lines.is_empty() {
            return Ok(Vec::new());
        }
        let path = format!("{RUNTIME_DIR}/git/attributes");
        generated_mounts.push(GeneratedMount {
            path: (&path).into(),
            source: run.file(lines.as_bytes())?.source.into(),
            placement: Placement::ReadOnly,
        });
        Ok(vec![
            GitSetting::new("core.attributesfile", path),
            GitSetting::new("filter.keystile.clean", "git cat-file blob :0:%f"),
        ])
    }

    /// Redacts again each file that the user has changed outside.
    pub fn refresh(&mut self, redactor: &Redactor) {
        for copy in &mut self.copies {
            let now = modified(&copy.real);
            if std::mem::replace(&mut copy.modified, now) != now
                && let Ok(content) = nofollow::read(&copy.real, MAX_FILE)
            {
                let redacted = redactor.file(&content, copy.style, copy.is_tracked);
                let _ = overwrite(&mut copy.file, &redacted.unwrap_or(content));
            }
        }
    }
}

fn has_own_copy(overmounts: &Overmounts, real: &Path) -> bool {
    let layer = real.parent().and_then(|folder| overmounts.all.get(folder));
    matches!(
        overmounts.all.get(real),
        Some(Overmount::Replaced(_) | Overmount::Hidden)
    ) || matches!(layer, Some(Overmount::Layered { except, .. }) if except.iter().any(|name| real.ends_with(name)))
}

fn modified(real: &Path) -> Option<SystemTime> {
    nofollow::metadata(real).ok()?.modified().ok()
}

/// Writes in place, since the sandbox has this inode mounted.
fn overwrite(file: &mut File, content: &[u8]) -> std::io::Result<()> {
    std::io::Seek::rewind(file)?;
    file.write_all(content)?;
    file.set_len(content.len() as u64)
}
