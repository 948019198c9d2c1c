//! What `kubectl logs` and `docker logs` mix into an audit log on standard output.

/// Removes `[pod/NAME/CONTAINER] ` and a timestamp, which `--prefix` and `--timestamps` add.
pub fn without_prefix(line: &[u8]) -> &[u8] {
    let line = match first_word(line) {
        Some((word, rest)) if word.starts_with(b"[pod/") && word.ends_with(b"]") => rest,
        _ => line,
    };
    match first_word(line) {
        Some((word, rest)) if is_time(word) && !starts_with_level(rest) => rest,
        _ => line,
    }
}

/// A record may have been written into the middle of a diagnostic, and its loss must be reported.
pub fn is_only_diagnostic(line: &[u8]) -> bool {
    is_diagnostic(line) && memchr::memmem::find(line, br#"{"v":"#).is_none()
}

/// Whether it is one of the gateway's own lines on standard error.
fn is_diagnostic(line: &[u8]) -> bool {
    line.starts_with(b"keystile: ")
        || first_word(line).is_some_and(|(time, rest)| is_time(time) && starts_with_level(rest))
}

/// Whether it is a diagnostic, or a later line of one, and no reader could take it for a record.
pub fn is_no_record(line: &[u8]) -> bool {
    let text = line.trim_ascii();
    let is_plain = !matches!(text.first(), Some(b'{' | b'['))
        && memchr::memmem::find(text, br#""v":"#).is_none()
        && !text.ends_with(br#""}"#);
    !text.contains(&b'\r') && (is_diagnostic(line) || is_plain)
}

fn first_word(line: &[u8]) -> Option<(&[u8], &[u8])> {
    if line.starts_with(b"{") {
        return None;
    }
    let (word, rest) = line.split_at_checked(memchr::memchr(b' ', line)?)?;
    Some((word, rest.get(1..)?))
}

fn is_time(word: &[u8]) -> bool {
    word.len() >= 20 && (word.iter()).all(|byte| byte.is_ascii_digit() || b"-:.+TZ".contains(byte))
}

fn starts_with_level(text: &[u8]) -> bool {
    let levels: [&[u8]; 4] = [b"ERROR ", b"WARN ", b"INFO ", b"DEBUG "];
    (levels.iter()).any(|level| text.trim_ascii_start().starts_with(level))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_inside_a_diagnostic_is_not_passed_over() {
        assert!(is_only_diagnostic(b"keystile: ready"));
        assert!(!is_only_diagnostic(
            br#"keystile: rea{"v":1,"event":"request"}"#
        ));
    }

    #[test]
    fn nothing_that_could_pass_for_a_record_is_skipped() {
        for line in ["keystile: ready\r\n", "  3 | servces: {}"] {
            assert!(is_no_record(line.as_bytes()), "{line}");
        }
        for line in [r#" {"v" :1}"#, "\t[1]", "keystile: \r{}", r#"x{"v":1}"#] {
            assert!(!is_no_record(line.as_bytes()), "{line}");
        }
    }
}
