//! Runs git, and reads and writes its settings.
//!
//! Settings are parsed by the user's own git, so that they cannot be read differently here.

pub mod commits;
pub mod exclude;
mod keys;
pub mod private_config;
mod repository;
pub mod user_settings;

use std::ffi::OsStr;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use keys::ReferencedPath;
pub use repository::{Checkout, GitRepository, common_folder, read_gitfile, read_path_file};

use super::host_fs::{RawPath, nofollow, resolve};

pub const MAX_CONFIG: u64 = 8 << 20;
/// A `commondir` that changes nothing. libgit2 would take a lone dot for the working folder.
pub const OWN_COMMONDIR: &str = "./\n";
/// Limits on one call, since the command can leave a FIFO or a huge object for git to read.
const DEADLINE: Duration = Duration::from_secs(30);
const MAX_OUTPUT: u64 = 128 << 20;
/// git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;

/// With these, git runs none of the repository's programs, and fetches no missing object.
const SAFE_OPTIONS: [&str; 5] = [
    "--no-pager",
    "-c",
    "core.fsmonitor=false",
    "-c",
    "protocol.allow=never",
];
/// Variables to remove. They are set when a hook of another repository starts this program.
const INHERITED: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_CONFIG"];

/// The path of git, if it is installed where no sandbox can change it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GitProgram(pub Option<RawPath>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GitSetting {
    /// As git lists it: its first and last parts are in lower case.
    pub key: String,
    pub value: String,
}

/// A setting and the file that has it.
pub type SourcedSetting = (PathBuf, GitSetting);

impl GitProgram {
    /// Returns git's standard output, if it succeeds.
    pub fn run<A: AsRef<OsStr>>(
        &self,
        folder: &Path,
        args: impl IntoIterator<Item = A>,
        input: &[u8],
    ) -> Option<Vec<u8>> {
        let mut command = Command::new(self.0.as_deref()?);
        // A version manager's shim would obey the files of its working folder.
        command.current_dir("/").arg("-C").arg(folder);
        command.args(SAFE_OPTIONS).args(args);
        for name in INHERITED {
            command.env_remove(name);
        }
        command.stdin(Stdio::null()).stderr(Stdio::null());
        if !input.is_empty() {
            let mut file = tempfile::tempfile().ok()?;
            file.write_all(input).and_then(|()| file.rewind()).ok()?;
            command.stdin(file);
        }
        command.env("GIT_NO_LAZY_FETCH", "1").stdout(Stdio::piped());
        let mut child = command.spawn().ok()?;
        let (mut pipe, (sender, receiver)) =
            (child.stdout.take()?.take(MAX_OUTPUT), mpsc::channel());
        std::thread::spawn(move || {
            let mut output = Vec::new();
            let is_whole = pipe.read_to_end(&mut output).is_ok() && pipe.limit() > 0;
            sender.send(is_whole.then_some(output))
        });
        let output = receiver.recv_timeout(DEADLINE).ok().flatten();
        if output.is_none() {
            let _ = child.kill();
        }
        child.wait().ok()?.success().then_some(output?)
    }

    /// The settings of one file, without those of the files that it includes.
    pub fn read(&self, path: &Path) -> Option<Vec<GitSetting>> {
        let content = nofollow::read(path, MAX_CONFIG).ok()?;
        if content.is_empty() {
            return Some(Vec::new());
        }
        let args = ["config", "--no-includes", "--file", "-", "--list", "-z"];
        let listed = self.run(Path::new("/"), args, &content)?;
        Some(fields(&listed).map(GitSetting::parse).collect())
    }

    /// Adds the settings of every file that these may include, whatever the condition.
    pub fn with_includes(&self, mut all: Vec<SourcedSetting>) -> Vec<SourcedSetting> {
        let (mut seen, mut done) = (Vec::new(), 0);
        for _ in 0..MAX_INCLUDE_DEPTH {
            let new = all.iter().skip(done);
            let included: Vec<_> = new
                .filter_map(|(file, setting)| setting.included_file(file))
                .collect();
            done = all.len();
            for file in included {
                if let Ok(resolved) = resolve(&file)
                    && !seen.contains(&resolved.real)
                {
                    let settings = self.read(&resolved.real).unwrap_or_default();
                    all.extend(with_source_file(&file, settings));
                    seen.push(resolved.real);
                }
            }
        }
        all
    }

    /// The system and global settings that apply in this folder.
    pub fn global_settings(&self, folder: &Path) -> Vec<SourcedSetting> {
        let args = ["config", "--list", "--show-scope", "--show-origin", "-z"];
        let listed = self.run(folder, args, &[]).unwrap_or_default();
        let fields: Vec<_> = fields(&listed).collect();
        let (records, _) = fields.as_chunks();
        let outer = records.iter().filter_map(|[scope, origin, setting]| {
            let file = origin.strip_prefix(b"file:")?;
            matches!(*scope, b"system" | b"global")
                .then(|| (path_of(file).into(), GitSetting::parse(setting)))
        });
        outer.collect()
    }
}

impl GitSetting {
    pub fn new(key: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            value: value.into(),
        }
    }

    fn parse(listed: &[u8]) -> Self {
        let listed = String::from_utf8_lossy(listed);
        let (key, value) = listed.split_once('\n').unwrap_or((&listed, "true"));
        Self::new(key, value)
    }

    /// Section, subsection and name.
    pub fn parts(&self) -> (&str, Option<&str>, &str) {
        let (section, rest) = self.key.split_once('.').unwrap_or(("", &self.key));
        match rest.rsplit_once('.') {
            Some((subsection, name)) => (section, Some(subsection), name),
            None => (section, None, rest),
        }
    }
}

pub fn with_source_file(
    file: &Path,
    settings: Vec<GitSetting>,
) -> impl Iterator<Item = SourcedSetting> {
    settings.into_iter().map(|setting| (file.into(), setting))
}

/// Formats the settings as a git config file.
pub fn render(settings: &[GitSetting]) -> String {
    let quoted = |text: &str| {
        let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
        format!("\"{}\"", escaped.replace('\n', r"\n"))
    };
    let (mut text, mut last) = (String::new(), None);
    for setting in settings {
        let (section, subsection, name) = setting.parts();
        if last.replace((section, subsection)) != Some((section, subsection)) && !section.is_empty()
        {
            let subsection = subsection.map(|name| format!(" {}", quoted(name)));
            text += &format!("[{section}{}]\n", subsection.unwrap_or_default());
        }
        let is_bare = |c: char| c.is_ascii_alphanumeric() || "+-_./:@*".contains(c);
        text += &match setting.value.chars().all(is_bare) {
            true => format!("\t{name} = {}\n", setting.value),
            false => format!("\t{name} = {}\n", quoted(&setting.value)),
        };
    }
    text
}

/// Splits the NUL-terminated output of `-z`.
fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    let fields = output.split_inclusive(|&byte| byte == 0);
    fields.filter_map(|field| field.strip_suffix(&[0]))
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(std::os::unix::ffi::OsStrExt::from_bytes(bytes) as &OsStr)
}

/// A pattern of gitignore or gitattributes that matches this path, from the top, and no other.
pub fn pattern(relative: &Path) -> String {
    let escape = |c: char| match c {
        '*' | '?' | '[' | '\\' => format!("\\{c}"),
        _ if c.is_whitespace() || c.is_control() || c == '\u{fffd}' => "?".into(),
        _ => c.into(),
    };
    let escaped: String = relative.to_string_lossy().chars().map(escape).collect();
    format!("/{escaped}")
}
