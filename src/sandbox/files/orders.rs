//! What `run` and the mounter tell each other.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Where the mounter finds the folders below. It is covered before the command starts.
pub const STAGE: &str = "/run/keystile/.stage";
/// The run's own folder in the state folder.
pub const RUN: &str = "run";
/// What the state folder keeps for this working folder.
pub const PROJECT: &str = "project";
pub const KEPT_HOME: &str = "home";

/// In the run's folder: a file and a folder that cannot be opened.
pub const HIDDEN_FILE: &str = "hidden-file";
pub const HIDDEN_FOLDER: &str = "hidden-folder";
/// In the run's folder: the mounter's [`Epilogue`].
pub const EPILOGUE: &str = "epilogue.json";

/// Every `source` is relative to [`STAGE`].
#[derive(Default, Serialize, Deserialize)]
pub struct Orders {
    /// Folders that the command must not rename, each before those in it.
    pub pins: Vec<RawPath>,
    pub kept_home: Option<KeptHome>,
    pub places: Vec<Place>,
    /// Each before those inside it.
    pub covers: Vec<(RawPath, Cover)>,
    /// The host's sockets that the user gave the command.
    pub given_sockets: Vec<RawPath>,
}

#[derive(Serialize, Deserialize)]
pub struct KeptHome {
    pub path: RawPath,
    /// What bubblewrap has put into the empty home, and must show in the kept one too.
    pub mounts: Vec<RawPath>,
    /// Defaults of an earlier run that this one does not have.
    pub outdated: Vec<RawPath>,
}

/// Something of ours, at a path that need not exist.
#[derive(Serialize, Deserialize)]
pub struct Place {
    pub path: RawPath,
    pub source: RawPath,
    pub how: How,
}

#[derive(Serialize, Deserialize)]
pub enum How {
    ReadOnly,
    Writable,
    /// Copied, unless the command has saved a file of its own there.
    Default,
}

/// A mount on something of the host's. It falls off if the host replaces what it covers.
#[derive(Clone, Serialize, Deserialize)]
pub enum Cover {
    ReadOnly,
    /// For what the user named, inside a folder that is covered.
    Writable,
    Hidden,
    /// This file or link of ours shows instead.
    Replaced(RawPath),
    /// This writable folder of ours shows instead, with the host's entries in it, read-only.
    Layered {
        source: RawPath,
        /// Entries of the host's that the command has its own copy of.
        except: Vec<OsString>,
    },
    /// bubblewrap has covered it, and the run must end if that cover falls off.
    Vital,
}

/// Written once no process of the sandbox is left, even if `run` was killed.
#[derive(Serialize, Deserialize)]
pub struct Epilogue {
    pub ended: SystemTime,
    /// Covered files that were saved anew the way an editor or git does it from outside.
    pub replaced: Vec<RawPath>,
}

/// A path that can be serialized although it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "OsString", into = "OsString")]
pub struct RawPath(PathBuf);

impl<T: AsRef<Path> + ?Sized> From<&T> for RawPath {
    fn from(path: &T) -> Self {
        Self(path.as_ref().into())
    }
}

impl From<PathBuf> for RawPath {
    fn from(path: PathBuf) -> Self {
        Self(path)
    }
}

impl From<OsString> for RawPath {
    fn from(path: OsString) -> Self {
        Self(path.into())
    }
}

impl From<RawPath> for OsString {
    fn from(path: RawPath) -> Self {
        path.0.into()
    }
}

impl Deref for RawPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl std::borrow::Borrow<Path> for RawPath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}
