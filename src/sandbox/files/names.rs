//! The names of protected and secret files. A test checks that docs/files.md lists them all.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::LazyLock;

use super::host_fs::stubs::Stub;
use super::redact::Redaction;

/// Folders of settings that editors and agents obey when they open a folder. At the top of the
/// working folder, the command has a layer of its own over each.
pub const SETTINGS_FOLDERS: &[&str] = &[
    ".claude",
    ".codex",
    ".cursor",
    ".gemini",
    ".idea",
    ".opencode",
    ".vscode",
    ".zed",
];

/// Settings files that are obeyed the same way, each with its stub for the working folder.
pub const SETTINGS_FILES: &[(&str, Stub)] = &[
    (".envrc", Stub::Folder),
    (".mcp.json", Stub::File("{}\n")),
    ("opencode.json", Stub::File("{}\n")),
    ("opencode.jsonc", Stub::File("{}\n")),
];

/// Obeyed too, but too rare or too many for a stub.
pub const OTHER_SETTINGS: &[&str] = &[
    ".aider.conf.yml",
    ".amazonq",
    ".continue",
    ".direnv",
    ".fleet",
    ".helix",
    ".kiro",
    ".lefthook",
    ".lefthook-local",
    ".lefthook*.json",
    ".lefthook*.toml",
    ".lefthook*.yaml",
    ".lefthook*.yml",
    ".pre-commit-config.yaml",
    ".qwen",
    ".roo",
    ".windsurf",
    "lefthook*.json",
    "lefthook*.toml",
    "lefthook*.yaml",
    "lefthook*.yml",
];

/// Obeyed only at the top of the working folder.
pub const TOP_LEVEL_SETTINGS: &[&str] = &[
    ".config/mise",
    ".github/hooks",
    "mise/conf.d",
    "mise/config.toml",
];

/// Files whose programs ask the user before they obey a new or changed one.
pub const PROMPTS_FIRST: &[&str] = &[
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals.el",
    ".envrc",
    ".exrc",
    ".nvim.lua",
    ".nvimrc",
    "keystile.yaml",
];

/// mise asks once for a folder, and not again when a file changes.
pub const MISE: &[&str] = &[".mise", ".mise*.toml", "mise*.toml"];

/// Relative to home. They matter if home, or the target of a symlink there, is writable.
pub const UNDER_HOME: &[&str] = &[
    ".bash_aliases",
    ".bash_login",
    ".bash_logout",
    ".bash_profile",
    ".bashrc",
    ".bashrc.d",
    ".claude.json",
    ".config/Code/User",
    ".config/autostart",
    ".config/direnv",
    ".config/environment.d",
    ".config/fish",
    ".config/git",
    ".config/nvim",
    ".config/opencode",
    ".config/systemd",
    ".emacs",
    ".emacs.d",
    ".gitconfig",
    ".local/share/applications",
    ".profile",
    ".ssh",
    ".tmux.conf",
    ".vim",
    ".vimrc",
    ".xprofile",
    ".zlogin",
    ".zlogout",
    ".zprofile",
    ".zshenv",
    ".zshrc",
];

/// Programs that git and shell prompts start by name. They matter if a folder on PATH is writable.
pub const ON_PATH: &[&str] = &[
    "bash", "bwrap", "direnv", "env", "git", "git-lfs", "gpg", "keystile", "less", "ls", "nano",
    "sh", "ssh", "sudo", "vi", "vim",
];

/// Tools fill and remove these as they like, so nothing in them is mounted over.
pub const DEPENDENCY_FOLDERS: &[&str] = &[
    ".cache",
    ".cargo",
    ".terraform",
    ".tox",
    "_deps",
    "node_modules",
    "site-packages",
    "target",
];

const VARIABLES: &[&str] = &[
    ".env",
    ".env.*",
    ".env-*",
    ".env_*",
    "*.env",
    ".dev.vars",
    ".flaskenv",
];
const TEMPLATES: &[&str] = &[
    "*.example",
    "*.sample",
    "*.template",
    "*.dist",
    "*example.env",
    "*sample.env",
];
const ALL_SECRET: &[&str] = &[
    ".secrets",
    "secrets.json",
    "secrets.toml",
    "secrets.yaml",
    "secrets.yml",
];
const WITH_CREDENTIALS: &[&str] = &[
    ".envrc",
    ".git-credentials",
    ".mcp.json",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".yarnrc.yml",
    "*.key",
    "*.tfstate",
    "*.tfstate.backup",
    "*.tfvars",
    "auth.json",
    "client_secret*.json",
    "credentials",
    "credentials.json",
    "kubeconfig",
    "local.settings.json",
    "opencode.json",
    "opencode.jsonc",
    "service-account*.json",
];
/// Directly in one of the `SETTINGS_FOLDERS`.
const SETTINGS_WITH_CREDENTIALS: &[&str] = &["*.json", "*.toml"];
const KEYS: &[&str] = &["*.pem", "id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"];
const OPAQUE: &[&str] = &[".pgpass", ".vault-token", "*.p12", "*.pfx"];

/// The suffix of a disarmed file.
pub const DISARMED: &str = "disarmed";

pub fn executable_config_names() -> impl Iterator<Item = &'static str> {
    let lists = [SETTINGS_FOLDERS, OTHER_SETTINGS, PROMPTS_FIRST, MISE];
    let files = SETTINGS_FILES.iter().map(|(name, _)| name);
    files.chain(lists.into_iter().flatten()).copied()
}

/// False for most names, and quickly so. It is true wherever `is_obeyed` or `redaction` may apply.
pub fn may_need_protection(name: &OsStr) -> bool {
    static BY_LAST_BYTE: LazyLock<[Vec<&str>; 256]> = LazyLock::new(|| {
        std::array::from_fn(|byte| {
            let may_end_so = |pattern: &&str| {
                let last = pattern.bytes().last().unwrap_or(b'*');
                last == b'*' || last.eq_ignore_ascii_case(&(byte as u8))
            };
            let undotted = protected_patterns().filter(|pattern| !pattern.starts_with('.'));
            undotted.filter(may_end_so).collect()
        })
    });
    let bytes = name.as_encoded_bytes();
    let patterns = (bytes.last()).and_then(|&last| BY_LAST_BYTE.get(usize::from(last)));
    bytes.starts_with(b".")
        || bytes.ends_with(DISARMED.as_bytes())
        || patterns.is_some_and(|patterns| matches_any(patterns, name))
}

fn protected_patterns() -> impl Iterator<Item = &'static str> {
    let secret = [
        VARIABLES,
        ALL_SECRET,
        WITH_CREDENTIALS,
        SETTINGS_WITH_CREDENTIALS,
        KEYS,
        OPAQUE,
    ];
    executable_config_names().chain(secret.into_iter().flatten().copied())
}

pub fn is_obeyed(name: &OsStr) -> bool {
    executable_config_names().any(|pattern| matches_any(&[pattern], name))
}

/// Strips the suffix that disarming added, if there is one.
pub fn original_name(name: &OsStr) -> &OsStr {
    let path = Path::new(name);
    let is_disarmed = path.extension() == Some(DISARMED.as_ref());
    let Some(stem) = path.file_stem().filter(|_| is_disarmed) else {
        return name;
    };
    let tag = Path::new(stem).extension().map(OsStr::as_encoded_bytes);
    match tag.is_some_and(|tag| tag.len() == 8 && tag.iter().all(u8::is_ascii_hexdigit)) {
        true => Path::new(stem).file_stem().unwrap_or(stem),
        false => stem,
    }
}

/// How to redact the file `name` in `folder`, or `None` if such files hold no secrets.
pub fn redaction(folder: &Path, name: &OsStr) -> Option<Redaction> {
    let name = original_name(name);
    let is = |patterns| matches_any(patterns, name);
    let folder_name = folder.file_name().unwrap_or_default();
    let in_settings = || matches_any(SETTINGS_FOLDERS, original_name(folder_name));
    Some(match () {
        () if is(VARIABLES) && is(TEMPLATES) => Redaction::Template,
        () if is(VARIABLES) => Redaction::Variables,
        () if is(ALL_SECRET) => Redaction::EveryValue,
        () if is(WITH_CREDENTIALS) || (is(SETTINGS_WITH_CREDENTIALS) && in_settings()) => {
            Redaction::Settings
        }
        () if is(KEYS) => Redaction::Keys,
        () if is(OPAQUE) => Redaction::Opaque,
        () => return None,
    })
}

/// A pattern may have one `*`. Case is ignored, as some file systems do.
pub fn matches_any(patterns: &[&str], name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    patterns.iter().any(|pattern| {
        let Some((start, end)) = pattern.split_once('*') else {
            return name.eq_ignore_ascii_case(pattern.as_bytes());
        };
        name.split_at_checked(start.len())
            .is_some_and(|(first, rest)| {
                let last = rest.get(rest.len().saturating_sub(end.len())..);
                first.eq_ignore_ascii_case(start.as_bytes())
                    && last.is_some_and(|last| last.eq_ignore_ascii_case(end.as_bytes()))
            })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_check_passes_every_protected_name_and_few_others() {
        for pattern in protected_patterns() {
            let name = pattern.replace('*', "x");
            for name in [name.to_uppercase(), format!("{name}.{DISARMED}"), name] {
                assert!(may_need_protection(name.as_ref()), "{name}");
            }
        }
        for name in ["main.py", "index.js", "Makefile", "README.md", "lib.rs"] {
            assert!(!may_need_protection(name.as_ref()), "{name}");
        }
    }

    #[test]
    fn the_manual_has_every_name() {
        let manual = include_str!("../../../docs/files.md");
        let lists = [
            SETTINGS_FOLDERS,
            OTHER_SETTINGS,
            PROMPTS_FIRST,
            MISE,
            TOP_LEVEL_SETTINGS,
            UNDER_HOME,
            ON_PATH,
            DEPENDENCY_FOLDERS,
            VARIABLES,
            TEMPLATES,
            ALL_SECRET,
            WITH_CREDENTIALS,
            KEYS,
            OPAQUE,
        ];
        let files = SETTINGS_FILES.iter().map(|(name, _)| name);
        for name in lists.into_iter().flatten().chain(files) {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
