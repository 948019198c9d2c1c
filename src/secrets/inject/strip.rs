//! Removes the credentials that a sandbox sent, so that it cannot act under a stranger's key.

use http::header::{COOKIE, SEC_WEBSOCKET_PROTOCOL, SET_COOKIE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::common::headers::list_items;
use crate::policy::{Inject, Service};
use crate::protocols::field_reads_as;

/// Headers in which common APIs take a key. Some servers read `_` in a name as `-`.
const KEY_HEADERS: [&str; 22] = [
    "authorization",
    "x-authorization",
    "x-api-key",
    "api-key",
    "apikey",
    "x-apikey",
    "x-api-token",
    "api-token",
    "x-auth-token",
    "x-auth-key",
    "x-access-token",
    "x-goog-api-key",
    "x-goog-iam-authorization-token",
    "x-amz-security-token",
    "x-vault-token",
    "private-token",
    "job-token",
    "deploy-token",
    "ocp-apim-subscription-key",
    "x-functions-key",
    "dd-api-key",
    "x-jfrog-art-api",
];

/// Browsers can set no header on a WebSocket, so OpenAI and Kubernetes take these as subprotocols.
const KEY_PROTOCOLS: [&str; 4] = [
    "openai-insecure-api-key.",
    "openai-organization.",
    "openai-project.",
    "base64url.bearer.authorization.k8s.io.",
];

pub fn strip_request(head: &mut Parts, service: &Service) -> Result<(), http::Error> {
    strip_headers(&mut head.headers, service);
    let Some(query) = head.uri.query() else {
        return Ok(());
    };
    let injected = service
        .injections()
        .iter()
        .filter_map(|it| match &it.inject {
            Inject::Query { name } => Some(&**name),
            _ => None,
        });
    let names = (service.strip.query.iter().map(String::as_str)).chain(injected);
    if names.clone().next().is_some() {
        let is_key = |key: &str| names.clone().any(|name| field_reads_as(key, name));
        let kept = without_params(query, is_key);
        let mark = if kept.is_empty() { "" } else { "?" };
        head.uri = format!("{}{mark}{kept}", head.uri.path()).try_into()?;
    }
    Ok(())
}

/// Strips a request's headers or trailers.
pub fn strip_headers(fields: &mut HeaderMap, service: &Service) {
    let injected = service
        .injections()
        .iter()
        .filter_map(|it| match &it.inject {
            Inject::Header { name, .. } => Some(name),
            _ => None,
        });
    let is_credential = |name: &&HeaderName| {
        let listed = service.strip.headers.iter().chain(injected.clone());
        let mut keys = listed.map(HeaderName::as_str).chain(KEY_HEADERS);
        (**name == COOKIE && !service.cookies) || keys.any(|key| reads_as(name.as_str(), key))
    };
    let found: Vec<_> = fields.keys().filter(is_credential).cloned().collect();
    for name in found {
        fields.remove(name);
    }
    let is_key = |item: &&[u8]| {
        let item = item.to_ascii_lowercase();
        (KEY_PROTOCOLS.iter()).any(|start| item.starts_with(start.as_bytes()))
    };
    if list_items(fields, &SEC_WEBSOCKET_PROTOCOL).any(|item| is_key(&item)) {
        let kept =
            Vec::from_iter(list_items(fields, &SEC_WEBSOCKET_PROTOCOL).filter(|it| !is_key(it)));
        match HeaderValue::from_bytes(&kept.join(b", ".as_slice())) {
            Ok(kept) if !kept.is_empty() => fields.insert(SEC_WEBSOCKET_PROTOCOL, kept),
            _ => fields.remove(SEC_WEBSOCKET_PROTOCOL),
        };
    }
}

/// A session cookie would be a credential that the sandbox holds.
pub fn strip_response(fields: &mut HeaderMap, service: &Service) {
    if !service.cookies {
        fields.remove(SET_COOKIE);
    }
}

fn reads_as(name: &str, key: &str) -> bool {
    let fold = |byte| if byte == b'_' { b'-' } else { byte };
    name.len() == key.len() && name.bytes().map(fold).eq(key.bytes().map(fold))
}

/// The query without the parameters whose decoded name `is_key`. The rest are unchanged.
fn without_params(query: &str, is_key: impl Fn(&str) -> bool) -> String {
    // Some servers also split at `;`.
    let holds_key = |pair: &str| {
        let mut keys = (pair.split(';')).flat_map(|part| form_urlencoded::parse(part.as_bytes()));
        keys.any(|(key, _)| is_key(&key))
    };
    Vec::from_iter(query.split('&').filter(|pair| !holds_key(pair))).join("&")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_key_goes_in_any_spelling_and_the_rest_keeps_its_bytes() {
        let query = "a=%7e+&key=1&%6bey=2&key&b=1;key=3&key[]=4&keys=5";
        let is_key = |name: &str| super::field_reads_as(name, "key");
        assert_eq!(super::without_params(query, is_key), "a=%7e+&keys=5");
    }
}
