//! Checks a sandbox's labels, which go into each of its audit records.

use crate::common::Labels;
use crate::common::text::printable;

const MAX_LABELS: usize = 16;
const MAX_KEY: usize = 63;
const MAX_VALUE: usize = 128;

pub fn check_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > MAX_LABELS {
        return Err(format!("a sandbox has at most {MAX_LABELS} labels"));
    }
    for (key, value) in labels {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
        if !(1..=MAX_KEY).contains(&key.len()) || !key.chars().all(is_plain) {
            return Err(format!(
                "a label's key is 1 to {MAX_KEY} letters, digits and `._-/`"
            ));
        }
        if !(1..=MAX_VALUE).contains(&value.len()) || printable(value) != *value {
            return Err(format!(
                "the label `{key}` needs 1 to {MAX_VALUE} bytes of printable text"
            ));
        }
    }
    Ok(())
}
