//! Recognizes git's endpoints in a path, and replaces ids in a path with wildcards.

use crate::common::target::path::readings;

pub const REFS: &str = "info/refs";
pub const FETCH: &str = "git-upload-pack";
pub const PUSH: &str = "git-receive-pack";
pub const LFS: &str = "info/lfs/objects/batch";

/// The repository and the endpoint, if the path is one of git's.
pub fn git(path: &str) -> Option<(&str, &'static str)> {
    [REFS, FETCH, PUSH, LFS]
        .into_iter()
        .find_map(|endpoint| Some((path.strip_suffix(endpoint)?.strip_suffix('/')?, endpoint)))
}

pub fn without_ids(path: &str) -> String {
    if must_stay_literal(path) {
        return path.to_owned();
    }
    let segments = path.split('/').enumerate().map(|(depth, segment)| {
        // At the start, `2`, `1.1` and `2010-04-01` are versions of the API itself.
        let is_api_version =
            segment.len() < 4 || (segment.len() <= 10 && segment.contains(['.', '-']));
        match depth == 1 && is_api_version {
            true => segment.to_owned(),
            false => without_id(segment),
        }
    });
    segments.collect::<Vec<_>>().join("/")
}

/// Whether the path must get no wildcard: a repository is always named in full, and a wildcard
/// would not match every reading of an ambiguous path.
pub fn must_stay_literal(path: &str) -> bool {
    git(path).is_some() || !readings(path).is_ok_and(|all| all.len() == 1)
}

/// Keeps a name before the id and a file's ending after it: `app-*.tar.gz`.
fn without_id(segment: &str) -> String {
    let mut stem = segment;
    while let Some((rest, ending)) = stem.rsplit_once('.')
        && !ending.is_empty()
        && ending.bytes().all(|b| b.is_ascii_alphabetic())
    {
        stem = rest;
    }
    let ending = segment.get(stem.len()..).unwrap_or_default();
    if is_number(stem) || is_long_id(stem) {
        return format!("*{ending}");
    }
    let named = (stem.match_indices(['-', '_', ':', '@']))
        .filter_map(|(at, _)| stem.split_at_checked(at + 1))
        .find(|(_, id)| is_long_id(id) || (is_number(id) && id.len() >= 4));
    match named {
        Some((name, _)) => format!("{name}*{ending}"),
        None => segment.to_owned(),
    }
}

/// Also matches dates.
fn is_number(text: &str) -> bool {
    (text.split('-')).all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit()))
}

fn is_long_id(text: &str) -> bool {
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    let is_hex = |part: &str| part.bytes().all(|b| b.is_ascii_hexdigit());
    let is_hash = text.len() >= 7 && (digits > 0 || text.len() >= 32) && is_hex(text);
    let is_uuid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.split('-').all(is_hex);
    let is_token =
        text.len() >= 14 && digits >= 3 && text.bytes().all(|b| b.is_ascii_alphanumeric());
    is_hash || is_uuid || is_token || is_version(text)
}

/// `1.2`, `v1.2.3-rc1`, but not `v1`.
fn is_version(text: &str) -> bool {
    let text = text.strip_prefix('v').unwrap_or(text);
    text.split_once('.').is_some_and(|(major, rest)| {
        is_number(major)
            && !major.contains('-')
            && rest.starts_with(|c: char| c.is_ascii_digit())
            && (rest.bytes()).all(|b| b.is_ascii_alphanumeric() || b".-_+".contains(&b))
    })
}
