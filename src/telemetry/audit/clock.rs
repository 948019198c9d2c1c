//! The time as records give it. A busy gateway writes many in one millisecond.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

#[derive(Default)]
pub struct Clock {
    milliseconds: Option<u128>,
    text: String,
}

impl Clock {
    pub fn now(&mut self) -> &str {
        let now = SystemTime::now();
        let milliseconds = Some(
            now.duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_millis(),
        );
        if milliseconds != self.milliseconds {
            self.milliseconds = milliseconds;
            self.text.clear();
            let _ = write!(self.text, "{}", humantime::format_rfc3339_millis(now));
        }
        &self.text
    }
}
