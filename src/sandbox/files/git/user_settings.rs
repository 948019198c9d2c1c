//! Generates git's settings for the sandbox's home: the user's identity, a few preferences, and
//! HTTPS in place of SSH.

use std::collections::BTreeSet;
use std::path::Path;

use super::{GitSetting, MAX_CONFIG, SourcedSetting, keys, render};
use crate::common::text_file;
use crate::sandbox::files::redact::{Redaction, Redactor};
use crate::sandbox::{GeneratedFile, Placement, RUNTIME_DIR};

/// Prefixes of the keys that are copied in. None can hold a credential or need a host program.
const COPIED_KEYS: &[&str] = &[
    "author.",
    "branch.autosetup",
    "committer.",
    "core.autocrlf",
    "core.eol",
    "fetch.prune",
    "filter.lfs.",
    "init.defaultbranch",
    "merge.conflictstyle",
    "pull.ff",
    "pull.rebase",
    "push.autosetupremote",
    "push.default",
    "rebase.autosquash",
    "rebase.autostash",
    "user.email",
    "user.name",
];

/// Whether git signs without being asked to. They are copied only under `run.sign`.
const SIGNING_KEYS: &[&str] = &["commit.gpgsign", "tag.forcesignannotated", "tag.gpgsign"];
const ALLOWED_SIGNERS: &str = ".config/git/allowed_signers";

/// The gateway signs for git.
pub struct CommitSigning {
    /// `None` if the key cannot be read now.
    pub public_key: Option<String>,
}

/// Which hosts git can reach over HTTPS.
pub trait GitHosts {
    /// The hosts that the policy names without a wildcard.
    fn exact_hosts(&self) -> &[String];
    /// The start of this host's URLs, as in `https://host/`.
    fn https_base(&self, host: &str) -> Option<String>;
}

/// The settings go in `~/.config/git`, so that `~/.gitconfig` stays writable for the command.
pub fn files(
    outer: &[SourcedSetting],
    repository: &[GitSetting],
    hosts: &dyn GitHosts,
    signing: Option<CommitSigning>,
    ignored: &str,
    redactor: &Redactor,
) -> Vec<GeneratedFile> {
    let outer = || outer.iter().map(|(_, setting)| setting);
    let is_copied =
        |setting: &&GitSetting| COPIED_KEYS.iter().any(|it| setting.key.starts_with(it));
    let mut settings: Vec<_> = outer().filter(is_copied).cloned().collect();
    settings.extend(https_for_ssh(repository, hosts));
    let mut files = Vec::new();
    if let Some(signing) = signing {
        let users = outer()
            .chain(repository)
            .filter(|it| SIGNING_KEYS.contains(&&*it.key));
        settings.extend(users.cloned().chain(signing_settings()));
        // So that `git log --show-signature` knows the key.
        let signers = signing.public_key.map(|key| format!("keystile {key}\n"));
        files.push(GeneratedFile {
            path: ALLOWED_SIGNERS.into(),
            content: signers.unwrap_or_default().into(),
            placement: Placement::ReadOnly,
        });
    }

    let users_ignore = (outer().rfind(|setting| setting.key == "core.excludesfile"))
        .map(|setting| keys::expand(&setting.value, Path::new("/")))
        .or_else(|| Some(dirs::config_dir()?.join("git/ignore")));
    let users_ignore = users_ignore.and_then(|file| text_file::read(&file, MAX_CONFIG).ok());
    let file = |path: &str, content: String, placement| GeneratedFile {
        path: path.into(),
        content: redactor.text(&content, Redaction::Template).into(),
        placement,
    };
    let ignored = ignored.to_owned() + &users_ignore.unwrap_or_default();
    files.extend([
        file(".config/git/config", render(&settings), Placement::ReadOnly),
        file(".config/git/ignore", ignored, Placement::ReadOnly),
        file(".gitconfig", String::new(), Placement::Default),
    ]);
    files
}

fn signing_settings() -> [GitSetting; 4] {
    [
        GitSetting::new("gpg.format", "ssh"),
        GitSetting::new("gpg.ssh.program", format!("{RUNTIME_DIR}/bin/keystile")),
        GitSetting::new("gpg.ssh.allowedsignersfile", format!("~/{ALLOWED_SIGNERS}")),
        // git needs a value, and only passes it to the program.
        GitSetting::new("user.signingkey", "held-by-keystile"),
    ]
}

/// Over SSH the gateway could neither attach a token nor see which refs are pushed.
fn https_for_ssh(repository: &[GitSetting], hosts: &dyn GitHosts) -> Vec<GitSetting> {
    let mut urls = Vec::new();
    for host in hosts.exact_hosts() {
        urls.extend([format!("git@{host}:"), format!("ssh://git@{host}/")]);
    }
    for setting in repository {
        if let ("remote" | "submodule", _, "url" | "pushurl") = setting.parts() {
            urls.push(setting.value.clone());
        }
    }
    let starts: BTreeSet<_> = urls.iter().filter_map(|url| ssh_prefix(url)).collect();
    let rewrite = |(start, host)| {
        let base = hosts.https_base(host)?;
        Some(GitSetting::new(format!("url.{base}.insteadof"), start))
    };
    starts.into_iter().filter_map(rewrite).collect()
}

/// The part of an SSH URL before the repository's path, and the host in that part.
fn ssh_prefix(url: &str) -> Option<(&str, &str)> {
    let (authority, path) = match url.split_once("://") {
        Some(("ssh" | "git+ssh" | "ssh+git", rest)) => rest.split_once('/')?,
        Some(_) => return None,
        None => url
            .split_once(':')
            .filter(|(host, _)| !host.contains('/'))?,
    };
    let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let host = host.split(':').next().filter(|_| !user.contains(':'))?;
    Some((url.strip_suffix(path.trim_start_matches('/'))?, host))
}

#[cfg(test)]
mod tests {
    use super::ssh_prefix;

    #[test]
    fn every_spelling_of_an_ssh_remote_is_known() {
        for start in [
            "git@a.test:",
            "a.test:/",
            "ssh://me@a.test:2222/",
            "git+ssh://a.test/",
        ] {
            assert_eq!(
                ssh_prefix(&format!("{start}team/app.git")),
                Some((start, "a.test"))
            );
        }
        for other in [
            "https://a.test/app",
            "../app",
            "./a:b",
            "ssh://me:secret@a.test/app",
        ] {
            assert_eq!(ssh_prefix(other), None);
        }
    }
}
