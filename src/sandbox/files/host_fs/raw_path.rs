//! Paths in JSON.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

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
