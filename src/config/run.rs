//! The `run` block: defaults for `keystile run`, to which its flags add.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::error::Fault;
use super::file::Text;
use super::values;
use super::yaml::{At, List};

/// The name of a kept home that stands for one home for each working folder.
pub const PROJECT_HOME: &str = "project";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    /// A home that outlasts the run: `project` for one for each working folder, any other name, or
    /// false for none. Default: project with an agent's preset, else none.
    home: Option<At<Text>>,
    /// Folders and files that the command may read.
    read: List<String>,
    /// Folders and files that the command may change.
    write: List<String>,
    /// Variables to pass on, as NAME, or to set, as NAME=VALUE.
    env: List<String>,
    /// Ports inside that the host's loopback reaches, as PORT or HOST_PORT:PORT.
    publish: List<Text>,
    /// Let the command make a sandbox of its own.
    nested: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunSettings {
    /// Has passed [`check_home_name`].
    pub home: Option<String>,
    /// Absolute, like `write`.
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// `NAME` or `NAME=VALUE`.
    pub env: Vec<String>,
    pub publish: Vec<Publish>,
    pub nested: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Publish {
    pub host_port: u16,
    pub port: u16,
}

impl FromStr for Publish {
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

impl fmt::Display for Publish {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.host_port == self.port {
            true => write!(f, "{}", self.port),
            false => write!(f, "{}:{}", self.host_port, self.port),
        }
    }
}

/// A kept home's name is its folder's, so it must be a plain file name.
pub fn check_home_name(name: &str) -> Result<&str, &'static str> {
    (values::name(name).ok())
        .filter(|name| name.starts_with(|c: char| c.is_ascii_alphanumeric()))
        .ok_or(
            "a home's name has up to 100 letters, digits, `-`, `_` and `.`, \
             and starts with a letter or digit",
        )
}

impl Run {
    pub(super) fn compile(&self, folder: &Path, has_agent: bool) -> Result<RunSettings, Fault> {
        let paths = |list: &List<String>| {
            let each = list.items.iter();
            (each.map(|text| text.read(|text| path(text, folder)))).collect::<Result<_, _>>()
        };
        let mut publish = Vec::<Publish>::new();
        for text in &self.publish.items {
            let new: Publish = text.read(|text| text.0.parse())?;
            if publish.iter().any(|old| old.host_port == new.host_port) {
                return Err(text
                    .at
                    .fault("an earlier entry takes this port of the host"));
            }
            publish.push(new);
        }
        let env = self.env.items.iter();
        Ok(RunSettings {
            home: match &self.home {
                Some(name) => name.read(|name| home(&name.0))?,
                None => has_agent.then(|| PROJECT_HOME.to_owned()),
            },
            read: paths(&self.read)?,
            write: paths(&self.write)?,
            env: (env.map(|text| text.read(|text| variable(text)))).collect::<Result<_, _>>()?,
            publish,
            nested: self.nested,
        })
    }
}

fn home(name: &str) -> Result<Option<String>, &'static str> {
    match name.to_ascii_lowercase().as_str() {
        "false" => Ok(None),
        "true" => Err("write `project` for a home for each working folder, or give a name"),
        _ => Ok(Some(check_home_name(name)?.to_owned())),
    }
}

fn path(text: &str, folder: &Path) -> Result<PathBuf, &'static str> {
    let path = match Path::new(values::line(text)?).strip_prefix("~") {
        Ok(rest) => (dirs::home_dir().ok_or("there is no home folder for `~`")?).join(rest),
        Err(_) if text.starts_with(['~', '$']) => {
            return Err("only `~/` is expanded, and no variable; give the path in full");
        }
        Err(_) => folder.join(text),
    };
    Ok(path.components().collect())
}

fn variable(text: &str) -> Result<String, &'static str> {
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    values::variable(name)?;
    match value.contains('\0') {
        true => Err("a variable cannot hold a NUL"),
        false => Ok(text.to_owned()),
    }
}

impl RunSettings {
    /// Each way in which a command gets more than under `old`, and whether that is certain.
    /// `folder` is the policy's, and so the likely working folder.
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
                let path = path.display();
                found.push((
                    false,
                    format!("`run.read` no longer keeps {path} read-only"),
                ));
            }
        }
        found
    }
}
