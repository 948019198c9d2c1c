//! Makes keys and tokens, and the files that hold them.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// `N` bytes from a cryptographic generator.
pub fn random_hex<const N: usize>() -> String {
    let mut bytes = [0; N];
    if aws_lc_rs::rand::fill(&mut bytes).is_err() {
        // AWS-LC itself aborts rather than fail here. A guessable token must never be made.
        std::process::abort();
    }
    hex::encode(bytes)
}

/// Writes `text` and a newline atomically. If several processes race, the first one's file is kept.
pub fn create(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    writeln!(file, "{text}")?;
    (file.as_file()).set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
        _ => Ok(()),
    }
}
