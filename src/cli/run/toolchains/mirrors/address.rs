//! What of a setting's value may enter the sandbox.

use http::HeaderMap;
use percent_encoding::percent_decode_str;

use super::{Mirrors, joined};
use crate::target::{Host, Origin, Scheme, Target, parse_authority};

/// In the name of a variable that holds a credential, in upper case.
const CREDENTIAL_NAMES: &[&str] = &["TOKEN", "SECRET", "PASS", "KEY", "AUTH", "CREDENTIAL"];

/// What registries put before a token in a path.
const TOKEN_MARKERS: &[&str] = &["t", "token", "tokens", "priv", "auth", "key", "secret"];

const URL_LIMIT: usize = 2048;

impl Mirrors<'_> {
    /// The URL without its login, if the policy lists its host and the rest holds no token.
    pub(super) fn address(&mut self, value: &str) -> Option<String> {
        let value = self.expand(value.trim())?;
        let (scheme, rest) = value.split_once("://")?;
        let (protocol, scheme) = match scheme.strip_prefix("sparse+") {
            Some(scheme) => ("sparse+", scheme),
            None => ("", scheme),
        };
        let path = rest.trim_start_matches(|c| !matches!(c, '/' | '?' | '#'));
        let authority = rest.strip_suffix(path)?;
        let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let root = Target::from_url("GET", &format!("{scheme}://{host}/"), &HeaderMap::new());
        let origin = root.ok()?.origin().clone();
        if !self.lists(&origin) {
            return None;
        }
        let url = format!("{protocol}{scheme}://{host}{path}");
        let password = login.split_once(':').map(|(_, password)| password);
        if may_hold_token(path)
            || password.is_some_and(|password| repeats(path, password))
            || self.repeats_credential(path)
            || (self.holds_secret)(&url)
        {
            self.warn(
                "a mirror's URL may hold a token, so the sandbox does not get it; if it holds \
                 none, set it with --env or in the project's settings",
            );
            return None;
        }
        Some(url)
    }

    /// Those that pass, of a list with white space between its URLs.
    pub(super) fn addresses(&mut self, list: &str) -> Option<String> {
        let kept = list.split_whitespace().filter_map(|url| self.address(url));
        joined(kept, " ")
    }

    /// A name or a switch that goes with an address.
    pub(super) fn word(&self, value: &str) -> Option<String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@/*,!".contains(c);
        let passes = !value.is_empty() && value.chars().all(is_plain);
        (passes && !(self.holds_secret)(value)).then(|| value.to_owned())
    }

    /// A host that a client is told to use without TLS, if the policy lists it so.
    pub(super) fn plain_http_host(&self, value: &str) -> Option<String> {
        let (host, _) = parse_authority(value).ok()?;
        let is_listed = self
            .listings(&host)
            .any(|(scheme, _)| scheme == Scheme::Http);
        (is_listed && !(self.holds_secret)(value)).then(|| value.to_owned())
    }

    fn lists(&self, origin: &Origin) -> bool {
        (self.listings(&origin.host)).any(|listing| listing == (origin.scheme, origin.port))
    }

    fn listings(&self, host: &Host) -> impl Iterator<Item = (Scheme, u16)> {
        let patterns = self.listed.get(host).chain(self.listed.catch_all());
        patterns.map(|pattern| (pattern.scheme, pattern.port))
    }

    fn repeats_credential(&self, path: &str) -> bool {
        self.variables.iter().any(|(name, value)| {
            let name = name.to_ascii_uppercase();
            CREDENTIAL_NAMES.iter().any(|part| name.contains(part)) && repeats(path, value)
        })
    }

    /// Fills in `${NAME}`, Yarn's `${NAME:-default}` and Maven's `${env.NAME}`. An unset variable
    /// stays as it is: in a login that is harmless, and elsewhere the URL is then refused.
    fn expand(&self, value: &str) -> Option<String> {
        let (mut done, mut rest) = (String::new(), value);
        while let Some((before, after)) = rest.split_once("${")
            && let Some((inner, after)) = after.split_once('}')
            && done.len() <= URL_LIMIT
        {
            let (name, default) = inner.split_once(":-").unwrap_or((inner, "${}"));
            let name = name.strip_prefix("env.").unwrap_or(name);
            done += before;
            done += self.variables.get(name).map_or(default, String::as_str);
            rest = after;
        }
        done += rest;
        (done.len() <= URL_LIMIT).then_some(done)
    }
}

/// Shorter values are switches, such as `true`, and would match by chance.
fn repeats(path: &str, credential: &str) -> bool {
    credential.len() >= 6 && path.contains(credential)
}

/// Tokens have no one form, so a path passes only if it reads as words and small numbers. A query
/// never does.
pub fn may_hold_token(path: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-_.~@+%".contains(c);
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let mut segments = decoded.trim_end_matches('/').split('/');
    !path.chars().all(is_plain)
        || !segments.clone().all(is_name)
        || (segments.any(|segment| TOKEN_MARKERS.contains(&segment)) && segments.next().is_some())
}

fn is_name(segment: &str) -> bool {
    let words = segment.split(['-', '_', '.', '~', '@', '+', ' ']);
    let has_digit = |word: &&str| word.contains(|c: char| c.is_ascii_digit());
    words.clone().all(is_word) && (segment.len() < 16 || words.filter(has_digit).count() <= 2)
}

/// Such as `simple`, `PyPI`, `MyFeed`, `cu121` or a project's number.
fn is_word(word: &str) -> bool {
    let letters = word.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = word.len() - letters.len();
    let capitals = letters.matches(|c: char| c.is_ascii_uppercase()).count();
    let vowels = letters.matches(|c| "aeiouyAEIOUY".contains(c)).count();
    match (letters.len(), digits) {
        (0, digits) => digits <= 10,
        (length, digits) if length + digits <= 5 => letters.chars().all(char::is_alphanumeric),
        (length @ ..=15, ..=4) => {
            letters.chars().all(|c| c.is_ascii_alphabetic())
                && (length <= 7 || (capitals * 3 <= length && vowels * 5 >= length))
        }
        _ => false,
    }
}
