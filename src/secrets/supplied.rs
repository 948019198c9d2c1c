//! Checks a value that is supplied for a sandbox.
//!
//! Each value is masked in every sandbox's responses, so one that occurs in ordinary text would
//! garble them. A value must therefore look like a generated token.

use std::collections::HashSet;

use crate::common::Secret;
use crate::scan::mask;

const MIN_LENGTH: usize = 16;
const MAX_LENGTH: usize = 8 << 10;
const MIN_DISTINCT: usize = 8;
/// No common word has this many letters.
const LONG_RUN: usize = 20;

/// Returns the value without surrounding white space. An error never quotes it.
#[expect(clippy::disallowed_methods, reason = "checked before it is stored")]
pub fn check_value(value: &Secret) -> Result<Secret, &'static str> {
    let text = (value.expose()).trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let value = Secret::new(text);
    let why = if text.is_empty() {
        "it is empty"
    } else if text.len() > MAX_LENGTH {
        "it is longer than 8 KiB"
    } else if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        "a token is one word of ASCII, without a scheme such as `Bearer`"
    } else if text.len() < MIN_LENGTH {
        "it is shorter than 16 characters, so masking it would garble other sandboxes' responses"
    } else if !looks_generated(text) {
        "it reads as ordinary text, so masking it would garble other sandboxes' responses"
    } else {
        return mask::why_unmaskable(&value).map_or(Ok(value), Err);
    };
    Err(why)
}

/// Words, paths and media types seldom switch between letters and digits, or to upper case.
fn looks_generated(text: &str) -> bool {
    let is_switch = |pair: &&[u8]| match **pair {
        [a, b] if a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric() => {
            a.is_ascii_digit() != b.is_ascii_digit()
                || (a.is_ascii_lowercase() && b.is_ascii_uppercase())
        }
        _ => false,
    };
    let mut runs = text.split(|c: char| !c.is_ascii_alphanumeric());
    let distinct: HashSet<_> = text.bytes().filter(u8::is_ascii_alphanumeric).collect();
    distinct.len() >= MIN_DISTINCT
        && !text.contains("://")
        && (text.as_bytes().windows(2).filter(is_switch).count() >= 2
            || runs.any(|run| run.len() >= LONG_RUN))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str) -> Result<Secret, &'static str> {
        check_value(&Secret::new(text))
    }

    #[test]
    fn tokens_of_the_usual_forms_pass_as_they_are_saved() {
        for token in [
            "user_Zx81kQp0Lm3VbT7yHc2RdW5nJf9GsAe4",
            "5f2b9c0e7a41d3866c1fe09b4a7d2e53",
            "3f2504e0-4f89-41d3-9a0c-0305e82c3301",
            "1//0gK-x_Qm7Lw2vTzR8pYc",
            "qmzvhtkrwpxldnbcgjfysaoe",
            "eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJhIn0.c2ln",
        ] {
            let saved = format!("\u{feff}{token}\r\n");
            assert_eq!(check(&saved), Ok(Secret::new(token)));
        }
    }

    #[test]
    fn what_would_garble_ordinary_responses_is_refused() {
        let huge = "a1B2c3D4".repeat(1025);
        for (text, why) in [
            (" \n", "empty"),
            ("true", "shorter"),
            ("Bearer 5f2b9c0e7a41d3866c1f", "scheme"),
            ("5f2b9c0e7a41d386\n6c1fe09b4a7d2e53", "one word"),
            ("application/json", "ordinary"),
            ("application/vnd.github.v3+json", "ordinary"),
            ("Access-Control-Allow-Origin", "ordinary"),
            ("https://s3.us-east-1.example.com/v2api", "ordinary"),
            ("2026-01-01T00:00:00Z", "ordinary"),
            ("00000000-0000-0000-0000-000000000000", "ordinary"),
            ("AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA", "ordinary"),
            (&huge, "longer"),
        ] {
            let error = check(text).unwrap_err();
            assert!(error.contains(why), "{text}: {error}");
        }
    }
}
