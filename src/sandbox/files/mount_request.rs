//! The messages between `run` and the mount helper, and the paths that both use.

use std::ffi::OsString;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::host_fs::RawPath;
use crate::sandbox::Placement;

/// Holds the next three folders for the mount helper. It is masked before the command starts.
pub const STAGING_DIR: &str = "/run/keystile/.stage";
/// The run's own folder in the state folder.
pub const RUN: &str = "run";
/// The state folder's data for this working folder.
pub const PROJECT: &str = "project";
pub const KEPT_HOME: &str = "home";

/// In the run's folder: a file and a folder that cannot be opened.
pub const MASK_FILE: &str = "hidden-file";
pub const MASK_FOLDER: &str = "hidden-folder";
/// In the run's folder: the mount helper's [`ExitRecord`].
pub const EXIT_RECORD: &str = "epilogue.json";

/// The mounts that the helper is to make. Every `source` is relative to [`STAGING_DIR`].
#[derive(Default, Serialize, Deserialize)]
pub struct MountRequest {
    /// Folders that the command must not rename, parents first.
    pub pins: Vec<RawPath>,
    pub kept_home: Option<KeptHomeMount>,
    pub generated: Vec<GeneratedMount>,
    /// Parents first.
    pub overmounts: Vec<(RawPath, Overmount)>,
    /// The host's sockets that the user gave the command.
    pub given_sockets: Vec<RawPath>,
}

#[derive(Serialize, Deserialize)]
pub struct KeptHomeMount {
    pub path: RawPath,
    /// The mounts that bubblewrap made in the empty home, to be repeated in the kept one.
    pub mounts: Vec<RawPath>,
    /// Default files that an earlier run wrote and this one does not.
    pub outdated: Vec<RawPath>,
}

/// A generated file or folder, and the path at which it appears. That path need not exist.
#[derive(Serialize, Deserialize)]
pub struct GeneratedMount {
    pub path: RawPath,
    pub source: RawPath,
    pub placement: Placement,
}

/// A mount on top of a file or folder of the host's. It is detached if the host replaces that.
#[derive(Clone, Serialize, Deserialize)]
pub enum Overmount {
    ReadOnly,
    /// For a path named with `--write` inside a protected folder.
    Writable,
    Hidden,
    /// This generated file or symlink is mounted in its place.
    Replaced(RawPath),
    /// This writable folder is mounted in its place, with the host's entries bound into it
    /// read-only.
    Layered {
        source: RawPath,
        /// Entries of the host's that the command has its own copy of.
        except: Vec<OsString>,
    },
    /// bubblewrap has made this mount. It is only watched, and the run ends if it is detached.
    Vital,
}

/// Written once no process of the sandbox is left, even if `run` was killed.
#[derive(Serialize, Deserialize)]
pub struct ExitRecord {
    pub ended: SystemTime,
    /// Overmounted files that were replaced the way an editor or git saves them from outside.
    pub replaced: Vec<RawPath>,
}
