//! Filters a mirror's URL, and the values beside it, so that no credential enters the sandbox.

use http::HeaderMap;
use percent_encoding::percent_decode_str;

use super::{MirrorSettings, joined};
use crate::common::{Host, Origin, Scheme, Target, parse_authority};
use crate::policy::{HostPattern, NamePattern};

const URL_LIMIT: usize = 2048;

/// Substrings of an upper-cased variable name that suggest a credential.
const CREDENTIAL_NAMES: &[&str] = &["TOKEN", "SECRET", "PASS", "KEY", "AUTH", "CREDENTIAL"];

/// Path segments that registries put before a token.
const TOKEN_MARKERS: &[&str] = &["t", "token", "tokens", "priv", "auth", "key", "secret"];

impl MirrorSettings<'_> {
    /// The URL without its login, if the policy lists its host and the rest holds no token.
    pub(super) fn safe_url(&mut self, value: &str) -> Option<String> {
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
        let labels = self.wildcard_labels(&origin)?;
        let url = format!("{protocol}{scheme}://{host}{path}");
        let password = login.split_once(':').map(|(_, password)| password);
        let free_text = format!("{labels}{path}");
        if may_hold_token(path)
            || !labels.split('.').all(is_name)
            || password.is_some_and(|password| contains_credential(&free_text, password))
            || self.contains_env_credential(&free_text)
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

    /// Applies `safe_url` to each URL of a list separated by white space.
    pub(super) fn safe_urls(&mut self, list: &str) -> Option<String> {
        let kept = list.split_whitespace().filter_map(|url| self.safe_url(url));
        joined(kept, " ")
    }

    /// A plain name or switch that accompanies a URL, unless it holds a secret.
    pub(super) fn safe_word(&self, value: &str) -> Option<String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@/*,!".contains(c);
        let passes = !value.is_empty() && value.chars().all(is_plain);
        (passes && !(self.holds_secret)(value)).then(|| value.to_owned())
    }

    /// A host that a client is told to use without TLS, if the policy lists it so.
    pub(super) fn plain_http_host(&self, value: &str) -> Option<String> {
        let (host, _) = parse_authority(value).ok()?;
        let is_listed =
            (self.matching_patterns(&host)).any(|pattern| pattern.scheme == Scheme::Http);
        (is_listed && !(self.holds_secret)(value)).then(|| value.to_owned())
    }

    /// The part of the host that a wildcard stands for. `None` if the policy does not list the origin.
    fn wildcard_labels<'o>(&self, origin: &'o Origin) -> Option<&'o str> {
        let name = origin.host.as_str();
        (self.matching_patterns(&origin.host))
            .filter(|pattern| (pattern.scheme, pattern.port) == (origin.scheme, origin.port))
            .map(|pattern| match pattern.names.literal() {
                Some(host) => name.strip_suffix(host.as_str()).unwrap_or(name),
                None if pattern.names == NamePattern::All => name,
                None => "",
            })
            .min_by_key(|labels| labels.len())
    }

    fn matching_patterns(&self, host: &Host) -> impl Iterator<Item = &HostPattern> {
        let patterns = self.listed.get(host).chain(self.listed.catch_all());
        patterns.map(|pattern| &**pattern)
    }

    /// Expands variables. An unset one becomes `${}`, which is dropped with a login and elsewhere
    /// makes the URL fail the filter.
    fn expand(&self, value: &str) -> Option<String> {
        let (mut done, mut rest) = (String::new(), value);
        while let Some((before, after)) = rest.split_once("${")
            && let Some((inner, after)) = after.split_once('}')
            && done.len() <= URL_LIMIT
        {
            done += before;
            done += self.value_of(inner).unwrap_or("${}");
            rest = after;
        }
        done += rest;
        (done.len() <= URL_LIMIT).then_some(done)
    }

    fn value_of<'a>(&'a self, inner: &'a str) -> Option<&'a str> {
        let get = |name: &str| self.variables.get(name).map(String::as_str);
        match (self.syntax?, inner.split_once(":-")) {
            (VariableSyntax::WithDefault, Some((name, default))) => get(name).or(Some(default)),
            (VariableSyntax::Maven, _) => get(inner.strip_prefix("env.")?),
            _ => get(inner),
        }
    }

    fn contains_env_credential(&self, text: &str) -> bool {
        self.variables.iter().any(|(name, value)| {
            let name = name.to_ascii_uppercase();
            CREDENTIAL_NAMES.iter().any(|part| name.contains(part))
                && contains_credential(text, value)
        })
    }
}

/// Ignores case, as host names do. Values under 6 bytes are switches, such as `true`, and would
/// match by chance.
fn contains_credential(text: &str, credential: &str) -> bool {
    credential.len() >= 6 && (text.to_ascii_lowercase()).contains(&credential.to_ascii_lowercase())
}

/// Tokens have no fixed form, so a path is safe only if it consists of words and small numbers. A
/// query is never safe.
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

/// How a tool's file names a variable.
#[derive(Clone, Copy)]
pub enum VariableSyntax {
    /// `${NAME}`
    Plain,
    /// Also `${NAME:-default}`
    WithDefault,
    /// `${env.NAME}`
    Maven,
}

impl VariableSyntax {
    /// The syntax for a file, by its path under home. `None` if its tool expands no variables.
    pub fn of(file: &str) -> Option<Self> {
        match file.rsplit('/').next()? {
            ".npmrc" | ".condarc" | "condarc" | ".mambarc" => Some(Self::Plain),
            ".yarnrc.yml" => Some(Self::WithDefault),
            _ if file.starts_with(".config/pnpm/") => Some(Self::WithDefault),
            "settings.xml" => Some(Self::Maven),
            _ => None,
        }
    }
}
