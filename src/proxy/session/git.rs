//! Keeps git on HTTP/1.1.
//!
//! Over HTTP/2, libcurl may ask git for more of a large request body after its end, and git then
//! waits for good. Nothing that a server sends can wake it.

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, USER_AGENT};
use http::{HeaderMap, HeaderName, Method, Request};

/// Whether a CONNECT comes from git, which is then not offered HTTP/2.
pub fn is_git(headers: &HeaderMap) -> bool {
    starts_with(headers, USER_AGENT, "git/")
}

/// For git that came without a CONNECT. libcurl answers HTTP_1_1_REQUIRED (RFC 9113 §7) by sending
/// the request again, unless its body is a stream. Other libraries that call themselves git may
/// not, and differ from libcurl in the encodings that they list.
pub fn can_retry_over_http1<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    is_git(headers)
        && starts_with(headers, ACCEPT_ENCODING, "deflate, gzip")
        && (request.method() == Method::GET || headers.contains_key(CONTENT_LENGTH))
}

fn starts_with(headers: &HeaderMap, name: HeaderName, start: &str) -> bool {
    (headers.get(name)).is_some_and(|value| value.as_bytes().starts_with(start.as_bytes()))
}
