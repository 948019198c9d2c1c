//! Protects the settings files that editors, shells and agents load without being asked.

use std::io::Write;
use std::path::Path;

use super::overmounts::Overmounts;
use super::secret_files::MAX_FILE;
use crate::sandbox::files::host_fs::nofollow::{self, Folder};
use crate::sandbox::files::host_fs::stubs::{self, Stub};
use crate::sandbox::files::mount_request::{Overmount, PROJECT};
use crate::sandbox::files::names::{
    self, ON_PATH, SETTINGS_FILES, SETTINGS_FOLDERS, TOP_LEVEL_SETTINGS, UNDER_HOME,
};
use crate::sandbox::files::redact::{Redaction, Redactor};
use crate::sandbox::files::scan::{EntryKind, ScannedEntry};
use crate::sandbox::files::state::private_folder;
use crate::sandbox::search_path;

/// Where agents save what one user chose for one folder, such as the commands that they may run.
const LOCAL_SETTINGS: &[&str] = &["*.local.json"];

/// `project` is this working folder's part of the state folder.
pub fn protect(
    overmounts: &mut Overmounts,
    found: &[ScannedEntry],
    project: &Path,
    redactor: &Redactor,
) -> anyhow::Result<()> {
    let plan = overmounts.plan;
    for name in SETTINGS_FOLDERS {
        let path = plan.working.join(name);
        if overmounts.is_exposed(&path) {
            overmounts.ensure_stub(&path, Stub::Folder)?;
            if nofollow::metadata(&path).is_ok_and(|found| found.is_dir()) {
                overmounts.check_at_exit.insert((&path).into());
                overmounts.add(&path, writable_layer(&path, name, project, redactor)?)?;
            }
        }
    }
    for (name, stub) in SETTINGS_FILES {
        overmounts.protect(&plan.working.join(name), Some(*stub))?;
    }
    for finding in found.iter().filter(|it| it.kind == EntryKind::Settings) {
        if finding.path.is_symlink() || finding.path.parent() == Some(&plan.working) {
            overmounts.protect(&finding.path, None)?;
        } else if overmounts.is_exposed(&finding.path) && !plan.working.starts_with(&finding.path) {
            // No pin is needed: if its folder is renamed, the mount moves along.
            overmounts.add(&finding.path, Overmount::ReadOnly)?;
        }
    }
    let mut folders = search_path();
    folders.retain(|folder| plan.can_create_in(folder));
    let programs = (folders.iter()).flat_map(|folder| ON_PATH.iter().map(|name| folder.join(name)));
    let in_home = UNDER_HOME.iter().map(|name| plan.home.join(name));
    let top_level = TOP_LEVEL_SETTINGS.iter().map(|it| plan.working.join(it));
    for path in in_home.chain(programs).chain(top_level) {
        overmounts.protect(&path, None)?;
    }
    Ok(())
}

/// Prepares the writable layer for the settings folder `host`, with copies of its local settings.
fn writable_layer(
    host: &Path,
    name: &str,
    project: &Path,
    redactor: &Redactor,
) -> std::io::Result<Overmount> {
    let own = project.join(name);
    private_folder(&own)?;
    Folder::open(&own)?.restore_access()?;
    let mut entries = Folder::open(host)?.entries().unwrap_or_default();
    entries.retain(|entry| names::matches_any(LOCAL_SETTINGS, &entry.name));
    let mut except = Vec::new();
    for entry in entries {
        let Ok(content) = nofollow::read(&host.join(&entry.name), MAX_FILE) else {
            continue;
        };
        // A copy that the command has changed is kept.
        let folder = Folder::open(&own)?;
        let present = nofollow::metadata(&own.join(&entry.name));
        if present.ok().is_none_or(|found| stubs::is_marked(&found)) {
            let content = (redactor.file(&content, Redaction::Settings, false)).unwrap_or(content);
            let _ = folder.remove(&entry.name);
            if let Ok(mut copy) = folder.create(&entry.name) {
                copy.write_all(&content)?;
                stubs::mark(&copy)?;
            }
        }
        except.push(entry.name);
    }
    Ok(Overmount::Layered {
        source: Path::new(PROJECT).join(name).into(),
        except,
    })
}
