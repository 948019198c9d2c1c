//! The data that runs keep in the state folder.

pub mod homes;
pub mod run_folder;
pub mod write_history;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};

/// The name under which the state folder stores data about a working folder.
pub fn project_name(working: &Path) -> String {
    let name = working.file_name().unwrap_or_default().to_string_lossy();
    let plain = |c: &char| c.is_ascii_alphanumeric() || *c == '-' || *c == '_';
    let name: String = name.chars().filter(plain).take(32).collect();
    let name = name.trim_start_matches(['-', '_']);
    let sum = digest(&SHA256, working.as_os_str().as_encoded_bytes());
    let sum = hex::encode(sum.as_ref().get(..8).unwrap_or_default());
    match name {
        "" => sum,
        _ => format!("{name}-{sum}"),
    }
}

pub fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
