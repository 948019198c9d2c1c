//! Plans the mounts of generated files. None is ever written into one of the user's folders.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;
use std::{fs, io};

use crate::sandbox::files::host_fs::resolve;
use crate::sandbox::files::mount_request::GeneratedMount;
use crate::sandbox::files::plan::MountPlan;
use crate::sandbox::files::state::RunFolder;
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
        let (path, source) = match file.placement {
            Placement::ReadOnly | Placement::Default => (path, run.file(&file.content)?.source),
            Placement::Temporary => {
                let folder = path.parent().unwrap_or(&path).to_owned();
                let staged = match temporary.entry(folder.clone()) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry.insert(run.folder()?),
                };
                let name = path.file_name().unwrap_or_default();
                fs::write(staged.on_host.join(name), &file.content)?;
                (folder, staged.source.clone())
            }
        };
        let mount = GeneratedMount {
            path: (&path).into(),
            source: source.into(),
            placement: file.placement,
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
