//! Files in the state folder that hold the admin URL of each running gateway, so that commands can
//! find one. The admin listener of a `run` is on an ephemeral port.
//!
//! Each gateway locks its own file, so a token is never sent to the port of one that has died.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

const FOLDER: &str = "gateways";
const RUN_PREFIX: &str = "run-";

/// The file is removed when this is dropped.
pub struct AdminEndpointFile {
    _locked: NamedTempFile,
}

impl AdminEndpointFile {
    pub fn create(state_dir: &Path, url: &str, is_run: bool) -> io::Result<Self> {
        let folder = state_dir.join(FOLDER);
        fs::create_dir_all(&folder)?;
        let mut file = tempfile::Builder::new()
            .prefix(if is_run { RUN_PREFIX } else { "serve-" })
            .tempfile_in(folder)?;
        file.as_file().lock()?;
        file.write_all(url.as_bytes())?;
        Ok(Self { _locked: file })
    }

    pub fn find(state_dir: &Path) -> Option<String> {
        Self::find_all(state_dir).next()
    }

    /// A `serve` comes before a `run`, which has neither its operators nor its `--store`.
    pub fn find_all(state_dir: &Path) -> impl Iterator<Item = String> + use<> {
        let entries = fs::read_dir(state_dir.join(FOLDER)).into_iter().flatten();
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        let is_run = |name: &OsStr| name.as_encoded_bytes().starts_with(RUN_PREFIX.as_bytes());
        paths.sort_by_key(|path| path.file_name().is_some_and(is_run));
        paths.into_iter().filter_map(read)
    }
}

fn read(path: PathBuf) -> Option<String> {
    let file = File::open(&path).ok()?;
    // An empty file is still being written.
    let url = io::read_to_string(&file)
        .ok()
        .filter(|url| !url.is_empty())?;
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Some(url),
        _ => fs::remove_file(path).ok().and(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serve_is_found_before_any_run() {
        let state = tempfile::tempdir().unwrap();
        let create = |url, is_run| AdminEndpointFile::create(state.path(), url, is_run).unwrap();
        let _runs: Vec<_> = (0..20).map(|_| create("run", true)).collect();
        let serve = create("serve", false);
        assert_eq!(AdminEndpointFile::find(state.path()).unwrap(), "serve");
        drop(serve);
        assert_eq!(AdminEndpointFile::find(state.path()).unwrap(), "run");
    }
}
