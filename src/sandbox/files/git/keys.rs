//! Classifies git's settings: which are harmless, and which refer to files that git runs or obeys.

use std::path::{Path, PathBuf};

use super::GitSetting;

/// Sections with no setting that runs a program, names a file or reaches a host.
const HARMLESS_SECTIONS: &[&str] = &[
    "advice", "checkout", "color", "column", "feature", "gitflow", "index", "pack", "pretty",
    "rerere", "status", "user",
];

/// Harmless settings by section and name, in any subsection.
const HARMLESS: &[(&str, &str)] = &[
    (
        "branch",
        "autosetupmerge autosetuprebase description gh-merge-base github-pr-base-branch github-pr-owner-number merge rebase sort vscode-merge-base",
    ),
    ("commit", "cleanup gpgsign verbose"),
    (
        "core",
        "abbrev autocrlf bare commentchar compression eol filemode ignorecase logallrefupdates longpaths precomposeunicode quotepath repositoryformatversion safecrlf sparsecheckout sparsecheckoutcone symlinks untrackedcache whitespace",
    ),
    ("diff", "algorithm colormoved renames"),
    (
        "extensions",
        "objectformat refstorage relativeworktrees worktreeconfig",
    ),
    ("fetch", "prune prunetags"),
    ("gc", "auto autodetach"),
    ("gui", "geometry wmstate"),
    ("http", "postbuffer version"),
    ("init", "defaultbranch"),
    ("lfs", "access locksverify repositoryformatversion"),
    ("maintenance", "auto"),
    ("merge", "conflictstyle ff"),
    ("pull", "ff rebase"),
    ("push", "autosetupremote default followtags"),
    ("rebase", "autosquash autostash updaterefs"),
    (
        "receive",
        "denycurrentbranch denydeletes denynonfastforwards",
    ),
    (
        "remote",
        "fetch gh-resolved mirror partialclonefilter promisor prune tagopt",
    ),
    ("submodule", "active branch"),
    ("tag", "gpgsign sort"),
];

/// Settings whose value is a remote's name or a URL.
const REMOTES: &[(&str, &str)] = &[
    ("branch", "pushremote remote"),
    ("remote", "pushdefault pushurl url"),
    ("submodule", "url"),
];

/// What `git lfs install` writes.
const LFS: &[&str] = &[
    "git-lfs clean -- %f",
    "git-lfs smudge -- %f",
    "git-lfs filter-process",
    "true",
];

/// The last parts of the keys whose value is a command.
const COMMANDS: &str = "askpass clean cmd command difffilter driver editor external fsmonitor \
    gitproxy helper pager process program receivepack smudge sshcommand textconv uploadpack";

/// Something that git runs or obeys because a setting names it.
pub enum ReferencedPath {
    Hooks(PathBuf),
    Include(PathBuf),
    Program(PathBuf),
}

impl GitSetting {
    /// Whether git outside may obey this although the sandbox wrote it. Unknown settings are not.
    pub fn is_harmless(&self) -> bool {
        let (section, subsection, name) = self.parts();
        HARMLESS_SECTIONS.contains(&section)
            || is_in(HARMLESS, section, name)
            // `NAME::` runs a helper, and ssh takes a leading dash for an option.
            || (is_in(REMOTES, section, name) && !self.value.contains("::") && !self.value.starts_with('-'))
            || ((section, subsection) == ("filter", Some("lfs")) && LFS.contains(&&*self.value))
    }

    /// If this names a remote that is a local folder, returns the path as written.
    pub fn local_remote(&self) -> Option<&str> {
        let (section, _, name) = self.parts();
        let path = self.value.strip_prefix("file://").unwrap_or(&self.value);
        let has_host = path.split('/').next().unwrap_or_default().contains(':');
        let is_file_url = path != self.value;
        (is_in(REMOTES, section, name) && (is_file_url || !has_host)).then_some(path)
    }

    /// The paths that this setting refers to. `file` holds it, and git runs commands in `top`.
    pub fn referenced_paths(&self, file: &Path, top: &Path) -> Vec<ReferencedPath> {
        let (section, _, name) = self.parts();
        if let Some(included) = self.included_file(file) {
            return vec![ReferencedPath::Include(included)];
        }
        if ["core.hookspath", "init.templatedir"].contains(&&*self.key) && !self.value.is_empty() {
            return vec![ReferencedPath::Hooks(expand(&self.value, top))];
        }
        if section != "pager" && !COMMANDS.split(' ').any(|listed| listed == name) {
            return Vec::new();
        }
        let words = self
            .value
            .split(|c: char| c.is_whitespace() || "\"'!;|&()<>=".contains(c));
        let words = words.filter(|word| !word.is_empty()).enumerate();
        let paths = words.filter_map(|(at, word)| {
            let path = expand(word, top);
            (path.is_file() || (at == 0 && word.contains('/'))).then_some(path)
        });
        let whole = Some(expand(&self.value, top)).filter(|path| path.is_file());
        paths.chain(whole).map(ReferencedPath::Program).collect()
    }

    pub(super) fn included_file(&self, file: &Path) -> Option<PathBuf> {
        let (section, _, name) = self.parts();
        (["include", "includeif"].contains(&section) && name == "path")
            .then(|| expand(&self.value, file.parent().unwrap_or(file)))
    }
}

impl ReferencedPath {
    pub fn path(&self) -> &Path {
        let (Self::Hooks(path) | Self::Include(path) | Self::Program(path)) = self;
        path
    }

    /// The path to protect. husky's hooks, in `.husky/_`, run the scripts in the parent folder.
    pub fn protected_path(&self) -> &Path {
        match self {
            Self::Hooks(path) if path.ends_with("_") => path.parent().unwrap_or(path),
            _ => self.path(),
        }
    }
}

fn is_in(table: &[(&str, &str)], section: &str, name: &str) -> bool {
    let mut rows = table.iter().filter(|(listed, _)| *listed == section);
    rows.any(|(_, names)| names.split(' ').any(|listed| listed == name))
}

pub fn expand(path: &str, base: &Path) -> PathBuf {
    match path.strip_prefix("~/").zip(dirs::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => base.join(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_of_a_clone_are_harmless_and_commands_are_not() {
        let is_harmless = |line: &str| {
            let (key, value) = line.split_once('=').unwrap();
            GitSetting::new(key, value).is_harmless()
        };
        for line in [
            "core.bare=false",
            "remote.origin.url=git@a.test:x",
            "branch.a.b.merge=refs/heads/a.b",
            "user.name=A",
        ] {
            assert!(is_harmless(line), "{line}");
        }
        for line in [
            "core.fsmonitor=x",
            "core.worktree=/",
            "alias.st=!x",
            "include.path=x",
            "filter.lfs.clean=x",
            "remote.origin.url=ext::x",
            "remote.origin.uploadpack=x",
            "submodule.a.update=!x",
            "branch.main.mergeoptions=-s x",
            "hook.a.command=x",
            "unheard.of=x",
        ] {
            assert!(!is_harmless(line), "{line}");
        }
    }
}
