//! Asks git what was committed or staged.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{GitProgram, MAX_CONFIG, fields, path_of};
use crate::sandbox::files::host_fs::{RawPath, nofollow};

/// Past this many, files are not compared with the working tree.
const MAX_COMPARED: usize = 200;
const RAW: &str = "--raw -z --no-abbrev --no-renames --diff-filter=d";
/// The command could write a commit graph that hides a commit.
const LOG: &str = "-c core.commitGraph=false log --no-show-signature --format= --root --full-history -m --ignore-missing";

/// A snapshot of the refs before the command ran.
#[derive(Serialize, Deserialize)]
pub struct RefSnapshot {
    top: RawPath,
    refs: String,
}

#[derive(Clone, Copy)]
pub enum RefScope {
    All,
    /// Local branches and the stash, without fetched refs.
    Local,
}

impl RefSnapshot {
    pub fn of(top: &Path, git: &GitProgram) -> Self {
        let listed = git.run(top, ["show-ref", "--head"], &[]);
        Self {
            top: top.into(),
            refs: String::from_utf8_lossy(&listed.unwrap_or_default()).into(),
        }
    }

    /// Returns `None` for a path that git cannot track.
    pub fn pathspec(&self, path: &Path) -> Option<OsString> {
        let relative = path.strip_prefix(&*self.top).ok();
        let relative = relative.filter(|path| !path.starts_with(".git"))?;
        let mut pathspec = OsString::from(":(literal,icase)");
        pathspec.push(relative);
        Some(pathspec)
    }

    /// The matching files that a checkout or merge could overwrite with what the command committed
    /// or staged, which no mount prevents. Returns `None` if git cannot tell.
    pub fn changes(
        &self,
        pathspecs: &[OsString],
        refs: RefScope,
        git: &GitProgram,
    ) -> Option<BTreeSet<PathBuf>> {
        let now = Self::of(&self.top, git).refs;
        let old: BTreeSet<_> = self.refs.lines().collect();
        // A new replace ref can substitute any object, including those in old commits.
        let is_new_replacement =
            |line: &str| line.contains(" refs/replace/") && !old.contains(line);
        if now.lines().any(is_new_replacement) {
            return None;
        }
        let run = |command: &str, input: &str| {
            let args = command.split(' ').chain(["--"]).map(OsStr::new);
            let args = args.chain(pathspecs.iter().map(|spec| &**spec));
            git.run(&self.top, args, input.as_bytes())
        };
        let tips = old.iter().filter_map(|line| line.split(' ').next());
        let tips: String = tips.map(|tip| format!("^{tip}\n")).collect();
        let refs = match refs {
            RefScope::All => "--all",
            RefScope::Local => "--branches --glob=refs/stas[h]",
        };
        let committed = run(&format!("{LOG} {RAW} {refs} HEAD --stdin"), &tips)?;
        let staged_since = |tree: &str| run(&format!("diff-index --cached {RAW} {tree}"), "");
        let staged = staged_since("HEAD").or_else(|| {
            let nothing = git.run(&self.top, ["hash-object", "-t", "tree", "--stdin"], &[])?;
            staged_since(String::from_utf8_lossy(&nothing).trim())
        })?;

        let mut versions = BTreeMap::<PathBuf, BTreeSet<&[u8]>>::new();
        let fields: Vec<_> = (fields(&committed).chain(fields(&staged)))
            .filter(|field| !field.is_empty())
            .collect();
        for [change, path] in fields.as_chunks().0 {
            let new = change.split(|&byte| byte == b' ').nth(3);
            let path = self.top.join(path_of(path));
            versions.entry(path).or_default().extend(new);
        }
        if versions.len() <= MAX_COMPARED {
            // A version that equals the working tree's is the user's, or was checked already.
            versions.retain(|path, versions| {
                self.id_of(path, git)
                    .is_none_or(|id| versions.iter().any(|version| *version != id.trim_ascii()))
            });
        }
        Some(versions.into_keys().collect())
    }

    fn id_of(&self, path: &Path, git: &GitProgram) -> Option<Vec<u8>> {
        let content = nofollow::read(path, MAX_CONFIG).ok()?;
        git.run(&self.top, ["hash-object", "--stdin"], &content)
    }
}

/// The staged content of each of these files that git tracks.
pub fn staged_contents<'a>(
    top: &Path,
    files: impl Iterator<Item = &'a PathBuf>,
    git: &GitProgram,
) -> BTreeMap<PathBuf, Vec<u8>> {
    let relative = |file: &'a PathBuf| Some((file, file.strip_prefix(top).ok()?.to_str()?));
    let files: Vec<_> = files
        .filter_map(relative)
        .filter(|(_, name)| !name.contains(['\n', '\r']))
        .collect();
    let names: String = files
        .iter()
        .map(|(_, name)| format!(":0:{name}\n"))
        .collect();
    let ask = || git.run(top, ["cat-file", "--batch=%(objectsize)"], names.as_bytes());
    let output = (!files.is_empty()).then(ask).flatten().unwrap_or_default();

    let (mut staged, mut rest) = (BTreeMap::new(), &output[..]);
    for (file, _) in files {
        let Some((line, after)) =
            memchr::memchr(b'\n', rest).and_then(|end| rest.split_at_checked(end + 1))
        else {
            break;
        };
        rest = after;
        if let Ok(size) = String::from_utf8_lossy(line).trim().parse::<usize>()
            && let Some((content, after)) = rest.split_at_checked(size)
        {
            staged.insert(file.clone(), content.to_vec());
            rest = after.get(1..).unwrap_or_default();
        }
    }
    staged
}
