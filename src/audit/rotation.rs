//! Moves a full log file aside, and deletes the oldest if the operator asked for that.

use std::fs;
use std::io;
use std::path::Path;

use time::UtcDateTime;

#[derive(Clone, Copy, Default)]
pub struct Rotation {
    pub max_size: Option<u64>,
    /// How many rotated files stay. All do if there is no number.
    pub keep: Option<usize>,
}

impl Rotation {
    pub fn rotate(&self, path: &Path) -> io::Result<()> {
        let now = UtcDateTime::now();
        let ((year, month, day), (hour, minute, second, micro)) =
            (now.to_calendar_date(), now.as_hms_micro());
        let month = u8::from(month);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let rotated = format!(
            "{name}.{year:04}{month:02}{day:02}T{hour:02}{minute:02}{second:02}.{micro:06}Z"
        );
        fs::rename(path, path.with_file_name(rotated))?;
        let Some(keep) = self.keep else {
            return Ok(());
        };
        let mut old = Vec::new();
        for entry in fs::read_dir(std::path::absolute(path)?.with_file_name(""))? {
            let entry = entry?;
            let found = entry.file_name().to_string_lossy().into_owned();
            if found.strip_prefix(&*name).is_some_and(is_stamp) {
                old.push(entry.path());
            }
        }
        old.sort();
        for path in old.iter().rev().skip(keep) {
            fs::remove_file(path)?;
            tracing::info!("deleted {}, as --audit-keep asks", path.display());
        }
        Ok(())
    }
}

fn is_stamp(suffix: &str) -> bool {
    let shape = suffix.replace(|c: char| c.is_ascii_digit(), "0");
    shape == ".00000000T000000.000000Z"
}
