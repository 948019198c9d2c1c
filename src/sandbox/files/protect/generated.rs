//! Plans the mounts of generated files. None is ever written into one of the user's folders.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::io;
use std::path::PathBuf;

use crate::sandbox::files::host_fs::resolve::resolve;
use crate::sandbox::files::mount_request::{GeneratedMode, GeneratedMount};
use crate::sandbox::files::plan::MountPlan;
use crate::sandbox::files::state::run_folder::RunFolder;
use crate::sandbox::{GeneratedFile, Placement};

pub fn mounts(
    files: &[GeneratedFile],
    plan: &MountPlan,
    run: &RunFolder,
) -> io::Result<Vec<GeneratedMount>> {
    let mut mounts = BTreeMap::<PathBuf, GeneratedMount>::new();
    let mut temporary = BTreeMap::new();
    for file in files {
        let Some(path) = destination(file, plan) else {
            continue;
        };
        let (path, source, how) = match file.placement {
            Placement::ReadOnly => (
                path,
                run.file(&file.content)?.source,
                GeneratedMode::ReadOnly,
            ),
            Placement::Default => (
                path,
                run.file(&file.content)?.source,
                GeneratedMode::Default,
            ),
            Placement::Temporary => {
                let folder = path.parent().unwrap_or(&path).to_owned();
                let slot = match temporary.entry(folder.clone()) {
                    Entry::Occupied(slot) => slot.into_mut(),
                    Entry::Vacant(slot) => slot.insert(run.folder()?),
                };
                let name = path.file_name().unwrap_or_default();
                fs::write(slot.on_host.join(name), &file.content)?;
                (folder, slot.source.clone(), GeneratedMode::Writable)
            }
        };
        let mount = GeneratedMount {
            path: (&path).into(),
            source: source.into(),
            how,
        };
        mounts.insert(path, mount);
    }
    Ok(mounts.into_values().collect())
}

/// Returns `None` if the user has given the command their own files at that path.
fn destination(file: &GeneratedFile, plan: &MountPlan) -> Option<PathBuf> {
    let path = plan.home.join(&file.path);
    let folder = path.parent()?;
    let path = match plan.is_visible(folder) {
        true => resolve(folder).ok()?.real.join(path.file_name()?),
        false => path,
    };
    let whole = match file.placement {
        Placement::Temporary => path.parent()?,
        _ => &path,
    };
    let is_given =
        (plan.granted.keys()).any(|given| whole.starts_with(given) || given.starts_with(whole));
    let is_fixed = file.placement == Placement::Default && plan.is_visible(&path);
    (!is_given && !is_fixed).then_some(path)
}
