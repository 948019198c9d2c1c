//! Removes hop-by-hop headers (RFC 9110 §7.6.1), and refuses oversized or ambiguous requests.

use http::header::{CONNECTION, TE, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Version};

use crate::common::Refusal;
use crate::common::headers::{has_token, list_items};
use crate::net::http1::UriFragment;

pub const MAX_HEAD: usize = 64 * 1024;

/// A request extension: the session found the request malformed.
#[derive(Clone)]
pub struct MalformedRequest(pub Refusal);

fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authorization"
            | "proxy-authenticate"
            | "te"
            | "transfer-encoding"
            | "upgrade"
            | "http2-settings"
    )
}

/// Some servers route by these instead of the host and path that we judged.
fn overrides_target(name: &str) -> bool {
    let name = if name.contains('_') {
        &name.replace('_', "-")
    } else {
        name
    };
    matches!(
        name,
        "forwarded"
            | "x-forwarded-host"
            | "x-forwarded-server"
            | "x-forwarded-prefix"
            | "x-forwarded-uri"
            | "x-host"
            | "x-http-host-override"
            | "x-original-host"
            | "x-original-url"
            | "x-original-uri"
            | "x-rewrite-url"
    )
}

pub fn head_size(head: &Parts) -> usize {
    let target = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
    let size = |(name, value): (&HeaderName, &HeaderValue)| name.as_str().len() + value.len();
    target + head.headers.iter().map(size).sum::<usize>()
}

pub fn check_head(head: &Parts) -> Result<(), Refusal> {
    if let Some(MalformedRequest(refusal)) = head.extensions.get() {
        return Err(refusal.clone());
    }
    if head_size(head) > MAX_HEAD {
        return Err(Refusal::HeadTooLarge);
    }
    if head.extensions.get::<UriFragment>().is_some() {
        let why = "its target has a fragment; leave out the `#` and what follows";
        return Err(Refusal::AmbiguousPath(why.into()));
    }
    check_upgrade(head)
}

/// A client that offers HTTP/2 or TLS goes on without it. One that asks for anything else needs it.
fn check_upgrade(head: &Parts) -> Result<(), Refusal> {
    let is_handled = |protocol: &[u8]| {
        let name = protocol
            .split(|&byte| byte == b'/')
            .next()
            .unwrap_or_default();
        let handled = ["websocket", "h2c", "h2", "http", "tls"];
        (handled.iter()).any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
    };
    let protocols = || list_items(&head.headers, &UPGRADE).filter(|it| !it.is_empty());
    match protocols().next() {
        Some(first)
            if head.version == Version::HTTP_11
                && has_token(&head.headers, &CONNECTION, "upgrade")
                && !protocols().any(is_handled) =>
        {
            let name = first.get(..32).unwrap_or(first).escape_ascii();
            Err(Refusal::UnsupportedUpgrade(format!("`{name}`").into()))
        }
        _ => Ok(()),
    }
}

pub fn strip_request(fields: &mut HeaderMap, websocket: bool) {
    let takes_trailers = has_token(fields, &TE, "trailers");
    // We answer `Expect` ourselves, as soon as the origin is ready for the body.
    strip(fields, |name| name == "expect" || overrides_target(name));
    if takes_trailers {
        fields.insert(TE, HeaderValue::from_static("trailers"));
    }
    if websocket {
        offer_websocket(fields);
    }
}

pub fn strip_response(fields: &mut HeaderMap) {
    // An origin may neither pose as the gateway nor send the client around it.
    strip(fields, |name| {
        matches!(name, "keystile-refusal" | "proxy-status" | "alt-svc")
    });
}

fn strip(fields: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    // `keep-alive` is removed anyway, as a hop-by-hop name.
    let named = (list_items(fields, &CONNECTION).filter(|item| item != b"keep-alive"))
        .filter_map(|item| HeaderName::from_bytes(item).ok());
    let is_fixed = |name: &str| is_hop_by_hop(name) || also(name);
    let fixed = fields.keys().filter(|name| is_fixed(name.as_str()));
    for name in named.chain(fixed.cloned()).collect::<Vec<_>>() {
        fields.remove(name);
    }
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    let protocol = headers.get(UPGRADE);
    protocol.is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub fn offer_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}
