//! Finds the key inside a secret that was stored with its scheme, as in `Bot KEY`. An origin that
//! echoes a key usually leaves the scheme out, so the key is masked by itself too.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use secrecy::zeroize::Zeroizing;

use crate::common::Secret;

/// Whatever follows one of these is a key. After any other word, it has to look like one.
const SCHEMES: [&str; 7] = ["apikey", "basic", "bearer", "bot", "key", "oauth", "token"];

/// What APIs take as the Basic password when the key is the user name.
const FILLERS: [&str; 8] = [
    "api_token",
    "blank",
    "ignored",
    "none",
    "nopass",
    "null",
    "unused",
    "x-oauth-basic",
];

/// The parts of `value` that are secret by themselves.
#[expect(clippy::disallowed_methods, reason = "to be masked")]
pub fn bare_forms(value: &Secret) -> Vec<Secret> {
    let whole = value.expose();
    let bare = without_scheme(whole);
    let key = bare.unwrap_or(whole);
    let parts = bare.into_iter().chain(parameter_value(key));
    parts.map(Secret::new).chain(basic_parts(key)).collect()
}

fn without_scheme(text: &str) -> Option<&str> {
    let (scheme, rest) = text.split_once(' ')?;
    let rest = rest.trim_start();
    let is_known = SCHEMES.iter().any(|it| it.eq_ignore_ascii_case(scheme));
    (is_known || is_name(scheme) && looks_like_key(rest)).then_some(rest)
}

/// The key in `token=KEY` or `token="KEY"`.
fn parameter_value(text: &str) -> Option<&str> {
    let (name, value) = text.split_once('=')?;
    Some(value.trim_matches('"')).filter(|value| is_name(name) && looks_like_key(value))
}

/// For `USER:PASSWORD` in base64: the pair, and whichever part is the key.
fn basic_parts(text: &str) -> Vec<Secret> {
    let decoded = BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('='));
    let decoded = Zeroizing::new(decoded.unwrap_or_default());
    // `echo` without `-n` leaves a line break in the encoded text.
    let pair = str::from_utf8(&decoded).unwrap_or_default().trim_end();
    let parts = pair.split_once(':');
    let Some((user, password)) = parts.filter(|_| !pair.contains(char::is_control)) else {
        return Vec::new();
    };
    let is_filler =
        password.len() < 4 || FILLERS.iter().any(|it| it.eq_ignore_ascii_case(password));
    let user_is_key = is_filler
        || (user.len() >= 16 && looks_like_key(user) && !looks_like_key(password))
            && !user.contains('@');
    let parts = [
        Some(pair),
        (!is_filler).then_some(password),
        user_is_key.then_some(user),
    ];
    parts.into_iter().flatten().map(Secret::new).collect()
}

fn is_name(text: &str) -> bool {
    let valid = |b: u8| b.is_ascii_alphanumeric() || b"-_".contains(&b);
    (1..=32).contains(&text.len()) && text.bytes().all(valid)
}

/// Whether ordinary text is unlikely to hold this: it is neither a word nor words joined by dashes.
fn looks_like_key(text: &str) -> bool {
    let is_word = |word: &str| word.len() < 16 && word.chars().skip(1).all(char::is_lowercase);
    let is_plain =
        !text.contains(|c: char| c.is_ascii_digit()) && text.split(['-', '_']).all(is_word);
    text.len() >= 8 && !text.contains(char::is_whitespace) && (!is_plain || text.len() >= 24)
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    const KEY: &str = "k3y-0123456789abcdef";

    #[track_caller]
    fn assert_parts(stored: &str, parts: &[&str]) {
        let expected = Vec::from_iter(parts.iter().copied().map(Secret::new));
        assert!(bare_forms(&Secret::new(stored)) == expected, "{stored}");
    }

    #[test]
    fn the_key_is_found_after_any_scheme() {
        for scheme in [
            "Bot ",
            "bearer  ",
            "token ",
            "SSWS ",
            "Zoho-oauthtoken ",
            "key=",
        ] {
            assert_parts(&format!("{scheme}{KEY}"), &[KEY]);
        }
        let parameter = format!("token=\"{KEY}\"");
        assert_parts(&format!("Token {parameter}"), &[&parameter, KEY]);
        assert_parts("Bot swordfish", &["swordfish"]);
    }

    #[test]
    fn ordinary_keys_and_the_words_of_a_passphrase_give_nothing() {
        for stored in [
            KEY,
            "open sesame",
            "strong Password",
            "a b c1234567 d",
            "QUJDREVGR0g=",
        ] {
            assert_parts(stored, &[]);
        }
    }

    #[test]
    fn a_basic_value_gives_its_key_but_no_user_name_or_filler() {
        for (pair, key) in [
            (format!("admin:{KEY}"), KEY),
            (format!("ann1987@corp.example/token:{KEY}"), KEY),
            (format!("AC0123456789abcdef:{KEY}"), KEY),
            ("ann1987@corp.example:swordfish".into(), "swordfish"),
            (format!("{KEY}:"), KEY),
            (format!("{KEY}:X"), KEY),
            (format!("{KEY}:x-oauth-basic"), KEY),
        ] {
            let encoded = BASE64_STANDARD.encode(&pair);
            assert_parts(&encoded, &[&pair, key]);
            assert_parts(&format!("Basic {encoded}"), &[&encoded, &pair, key]);
            assert_parts(&BASE64_STANDARD.encode(format!("{pair}\n")), &[&pair, key]);
        }
    }
}
