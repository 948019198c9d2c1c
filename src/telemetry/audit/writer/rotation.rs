//! Moves a full log file aside, and deletes the oldest if the operator asked for that.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

#[derive(Clone, Copy, Default)]
pub struct Rotation {
    pub max_size: Option<u64>,
    /// How many rotated files to keep. `None` keeps all.
    pub keep: Option<usize>,
}

impl Rotation {
    pub fn rotate(&self, path: &Path) -> io::Result<()> {
        let old = list_rotated(path);
        // Names must stay in order if the clock goes back, or the newest would be deleted first.
        let after_last = old.iter().flatten().last();
        let after_last = after_last.map(|(time, _)| *time + Duration::from_micros(1));
        let time = after_last.unwrap_or(SystemTime::UNIX_EPOCH);
        let stamp = humantime::format_rfc3339_micros(time.max(SystemTime::now())).to_string();
        let mut name = path.as_os_str().to_owned();
        name.push(format!(".{}", stamp.replace(['-', ':'], "")));
        fs::rename(path, name)?;
        let Some(keep) = self.keep else {
            return Ok(());
        };
        for (_, path) in old?.iter().rev().skip(keep.saturating_sub(1)) {
            fs::remove_file(path)?;
            tracing::info!("deleted {}, as --audit-keep asks", path.display());
        }
        Ok(())
    }

    /// The largest total size of the log's files, with one to spare since each overshoots a little.
    pub fn max_total_size(&self) -> Option<u64> {
        Some(self.max_size?.saturating_mul(self.keep? as u64 + 2))
    }
}

pub fn size_of_rotated(path: &Path) -> u64 {
    let files = list_rotated(path).unwrap_or_default().into_iter();
    (files.filter_map(|(_, path)| Some(fs::metadata(path).ok()?.len()))).sum()
}

/// Lists the rotated files, oldest first.
fn list_rotated(path: &Path) -> io::Result<Vec<(SystemTime, PathBuf)>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut found = Vec::new();
    for entry in fs::read_dir(std::path::absolute(path)?.with_file_name(""))? {
        let entry = entry?;
        let other = entry.file_name().to_string_lossy().into_owned();
        let time = other.strip_prefix(&*name).and_then(time_in);
        found.extend(time.map(|time| (time, entry.path())));
    }
    found.sort();
    Ok(found)
}

fn time_in(suffix: &str) -> Option<SystemTime> {
    let shape = suffix.replace(|c: char| c.is_ascii_digit(), "0");
    let mut text = suffix.strip_prefix('.')?.to_owned();
    (shape == ".00000000T000000.000000Z").then_some(())?;
    for (at, separator) in [(13, ':'), (11, ':'), (6, '-'), (4, '-')] {
        text.insert(at, separator);
    }
    humantime::parse_rfc3339(&text).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_file_is_kept_though_the_clock_has_gone_back() {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("log");
        fs::write(folder.path().join("log.29990101T120000.000000Z"), "old").unwrap();
        fs::write(&log, "new").unwrap();
        let (max_size, keep) = (None, Some(1));
        Rotation { max_size, keep }.rotate(&log).unwrap();
        let kept = folder.path().join("log.29990101T120000.000001Z");
        assert_eq!(fs::read_to_string(kept).unwrap(), "new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
