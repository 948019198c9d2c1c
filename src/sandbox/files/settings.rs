//! Protects the files that editors, shells and agents obey by themselves.

use std::fs;
use std::io::Write;
use std::path::Path;

use super::covers::Covers;
use super::names::{AT_THE_TOP, ON_PATH, SETTINGS_FILES, SETTINGS_FOLDERS, UNDER_HOME};
use super::nofollow::{self, Folder};
use super::orders::{Cover, PROJECT};
use super::redact::{Redactor, Style};
use super::run_folder::private_folder;
use super::secret_files::MAX_FILE;
use super::stubs::{self, Stub};
use super::survey::{Finding, Kind};
use super::{names, search_path};

/// Where agents save what one user chose for one folder, such as the commands that they may run.
const LOCAL_SETTINGS: &[&str] = &["*.local.json"];
/// What agents keep in their folders for their own use.
const AGENTS_OWN: &[&str] = &[
    ".gitignore",
    "*.local.json",
    "*.lock",
    "node_modules",
    "package*.json",
    "worktrees",
];

/// `project` is this working folder's part of the state folder.
pub fn protect(
    covers: &mut Covers,
    found: &[Finding],
    project: &Path,
    redactor: &Redactor,
) -> anyhow::Result<()> {
    let view = covers.view;
    for name in SETTINGS_FOLDERS {
        let path = view.working.join(name);
        if covers.is_exposed(&path) {
            covers.stub(&path, Stub::Folder)?;
            if nofollow::metadata(&path).is_ok_and(|found| found.is_dir()) {
                covers.named.insert((&path).into());
                covers.cover(&path, layer(&path, name, project, redactor)?)?;
            }
        }
    }
    for (name, stub) in SETTINGS_FILES {
        covers.protect(&view.working.join(name), Some(*stub))?;
    }
    for finding in found.iter().filter(|finding| finding.kind == Kind::Obeyed) {
        if finding.path.is_symlink() || finding.path.parent() == Some(&view.working) {
            covers.protect(&finding.path, None)?;
        } else if covers.is_exposed(&finding.path) && !view.working.starts_with(&finding.path) {
            // No pin: its folder may be renamed, and the mount moves along.
            covers.cover(&finding.path, Cover::ReadOnly)?;
        }
    }
    let folders = search_path()
        .into_iter()
        .filter(|folder| view.can_plant_in(folder));
    let programs = folders.flat_map(|folder| ON_PATH.iter().map(move |name| folder.join(name)));
    let in_home = UNDER_HOME.iter().map(|name| view.home.join(name));
    let at_the_top = AT_THE_TOP.iter().map(|name| view.working.join(name));
    in_home
        .chain(programs)
        .chain(at_the_top)
        .try_for_each(|path| covers.protect(&path, None))
}

/// The layers in which the command has left something new since `since`, by name.
pub fn layers_in_use(project: &Path, since: std::time::SystemTime) -> Vec<&'static str> {
    let is_in_use = |name: &&str| {
        let entries = fs::read_dir(project.join(name))
            .into_iter()
            .flatten()
            .flatten();
        (entries.filter(|entry| !names::is_among(AGENTS_OWN, &entry.file_name()))).any(|entry| {
            entry
                .metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|time| time >= since)
        })
    };
    SETTINGS_FOLDERS.iter().copied().filter(is_in_use).collect()
}

fn layer(host: &Path, name: &str, project: &Path, redactor: &Redactor) -> std::io::Result<Cover> {
    let own = project.join(name);
    private_folder(&own)?;
    Folder::open(&own)?.unlock()?;
    let entries = Folder::open(host)?
        .entries()
        .unwrap_or_default()
        .into_iter();
    let mut except = Vec::new();
    for entry in entries.filter(|entry| names::is_among(LOCAL_SETTINGS, &entry.name)) {
        let Ok(content) = nofollow::read(&host.join(&entry.name), MAX_FILE) else {
            continue;
        };
        // Once the command has saved its own, that one stays.
        let (folder, present) = (
            Folder::open(&own)?,
            nofollow::metadata(&own.join(&entry.name)),
        );
        if present.ok().is_none_or(|found| stubs::is_marked(&found)) {
            let content = (redactor.file(&content, Style::Settings, false)).unwrap_or(content);
            let _ = folder.remove(&entry.name);
            if let Ok(mut copy) = folder.create(&entry.name) {
                copy.write_all(&content)?;
                stubs::mark(&copy)?;
            }
        }
        except.push(entry.name);
    }
    Ok(Cover::Layered {
        source: Path::new(PROJECT).join(name).into(),
        except,
    })
}
