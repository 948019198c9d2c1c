//! The compiled `run` block: defaults for `keystile run`, to which its flags add.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::values;

/// The home name that means a separate persistent home for each working folder.
pub const PROJECT_HOME: &str = "project";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunSettings {
    /// Has passed [`check_home_name`].
    pub home: Option<String>,
    /// Absolute, like `write`.
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// `NAME` or `NAME=VALUE`.
    pub env: Vec<String>,
    pub publish: Vec<PortMapping>,
    pub nested: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortMapping {
    pub host_port: u16,
    pub port: u16,
}

impl FromStr for PortMapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| {
            (text.parse().ok())
                .filter(|&port| port != 0 && !text.starts_with('+'))
                .ok_or("expected PORT or HOST_PORT:PORT, each from 1 to 65535")
        };
        let (host_port, port) = text.split_once(':').unwrap_or((text, text));
        Ok(Self {
            host_port: number(host_port)?,
            port: number(port)?,
        })
    }
}

impl fmt::Display for PortMapping {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.host_port == self.port {
            true => write!(f, "{}", self.port),
            false => write!(f, "{}:{}", self.host_port, self.port),
        }
    }
}

/// A persistent home's name becomes its folder's name, so it must be a plain file name.
pub fn check_home_name(name: &str) -> Result<&str, &'static str> {
    (values::name(name).ok())
        .filter(|name| name.starts_with(|c: char| c.is_ascii_alphanumeric()))
        .ok_or(
            "a home's name has up to 100 letters, digits, `-`, `_` and `.`, \
             and starts with a letter or digit",
        )
}

impl RunSettings {
    /// Lists each way in which a command gets more access than under `old`, and whether that is
    /// certain. `folder` is the policy's folder, and so the likely working folder.
    pub fn widenings(&self, old: &Self, folder: &Path) -> Vec<(bool, String)> {
        let Self {
            home,
            read,
            write,
            env,
            publish,
            nested,
        } = self;
        let mut found = Vec::new();
        let mut sure = |reason: String| found.push((true, reason));
        if let Some(name) = home.as_ref().filter(|_| *home != old.home) {
            sure(format!("`run.home` newly keeps the home `{name}`"));
        }
        // A path inside an old one counts too: naming a protected file opens it.
        for path in read.iter().filter(|path| !old.read.contains(path)) {
            if !old.write.contains(path) {
                sure(format!("`run.read` newly shows {}", path.display()));
            }
        }
        for path in write.iter().filter(|path| !old.write.contains(path)) {
            sure(format!("`run.write` newly opens {}", path.display()));
        }
        for entry in env.iter().filter(|entry| !old.env.contains(entry)) {
            sure(match entry.split_once('=') {
                Some((name, _)) => format!("`run.env` gives {name} a new value"),
                None => format!("`run.env` newly passes on {entry}"),
            });
        }
        for port in publish.iter().filter(|port| !old.publish.contains(port)) {
            sure(format!("`run.publish` newly opens {port}"));
        }
        if *nested && !old.nested {
            sure("`run.nested` lets the command make a sandbox of its own".to_owned());
        }
        for path in old.read.iter().filter(|path| !read.contains(path)) {
            if path.starts_with(folder) || write.iter().any(|open| path.starts_with(open)) {
                let reason = format!("`run.read` no longer keeps {} read-only", path.display());
                found.push((false, reason));
            }
        }
        found
    }
}
