//! Asks git what a repository holds beside its working tree.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::super::nofollow;
use super::super::orders::RawPath;
use super::{Git, MAX_CONFIG, fields, path_of};

/// The commits that there were before the command ran.
#[derive(Serialize, Deserialize)]
pub struct History {
    top: RawPath,
    tips: String,
}

impl History {
    pub fn of(top: &Path, git: &Git) -> Option<Self> {
        let tips = git.run(top, ["rev-parse", "--all"], &[])?;
        Some(Self {
            top: top.into(),
            tips: String::from_utf8(tips).ok()?,
        })
    }

    /// The files at or under these paths that the next checkout or merge could overwrite with what
    /// the command committed or staged. No mount stops a commit.
    pub fn changes<'a>(
        &self,
        paths: impl Iterator<Item = &'a Path>,
        git: &Git,
    ) -> BTreeSet<PathBuf> {
        let paths = paths.filter_map(|path| path.strip_prefix(&*self.top).ok());
        let paths: Vec<_> = paths
            .filter(|path| !path.starts_with(".git"))
            .map(Path::as_os_str)
            .collect();
        if paths.is_empty() {
            return BTreeSet::new();
        }
        let raw = |command: &str, input: &str| {
            let args = format!("--literal-pathspecs --no-replace-objects {command} --");
            let args = args.split(' ').map(OsStr::new).chain(paths.iter().copied());
            git.run(&self.top, args, input.as_bytes())
                .unwrap_or_default()
        };
        let old: String = self.tips.lines().map(|tip| format!("^{tip}\n")).collect();
        let format = "--raw -z --no-abbrev --no-renames --diff-filter=d";
        let log = "log --no-show-signature --format= --root --full-history -m --ignore-missing";
        let committed = raw(
            &format!("{log} {format} --branches --glob=refs/stas[h] HEAD --stdin"),
            &old,
        );
        let staged = raw(&format!("diff-index --cached {format} HEAD"), "");

        let mut versions = BTreeMap::<&Path, BTreeSet<&[u8]>>::new();
        let fields: Vec<_> = fields(&committed)
            .chain(fields(&staged))
            .filter(|field| !field.is_empty())
            .collect();
        for [change, path] in fields.as_chunks().0 {
            let new = change
                .split(|&byte| byte == b' ')
                .nth(3)
                .unwrap_or_default();
            versions.entry(path_of(path)).or_default().insert(new);
        }
        // One that the working tree has is the user's, who could change it there.
        let is_checked_out = |path: &Path, versions: &BTreeSet<&[u8]>| {
            let content = nofollow::read(path, MAX_CONFIG).ok();
            let id = content
                .and_then(|content| git.run(&self.top, ["hash-object", "--stdin"], &content));
            id.is_some_and(|id| versions.iter().all(|version| *version == id.trim_ascii()))
        };
        let changed = versions
            .into_iter()
            .map(|(path, versions)| (self.top.join(path), versions));
        changed
            .filter(|(path, versions)| !is_checked_out(path, versions))
            .map(|(path, _)| path)
            .collect()
    }
}

/// What the index has for each of these files that git tracks.
pub fn staged<'a>(
    top: &Path,
    files: impl Iterator<Item = &'a PathBuf>,
    git: &Git,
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
