//! The description of an exchange that a protocol hands to admission.

use http::HeaderMap;

use crate::common::Target;
use crate::common::headers::content_length;

/// The kind of exchange that asks to be admitted.
pub enum Usage<'a> {
    /// A byte stream, such as a tunnel. Its upload is charged as it is sent.
    Connection,
    Request(HttpRequest<'a>),
}

/// The parts of an HTTP request that the model meter reads.
pub struct HttpRequest<'a> {
    pub target: &'a Target,
    pub headers: &'a HeaderMap,
    /// The whole body if `needs_body` returned true, and otherwise empty.
    pub body: &'a [u8],
}

impl Usage<'_> {
    /// The number of bytes that the client has announced it will send.
    pub(super) fn announced_upload(&self) -> u64 {
        match self {
            Self::Connection => 0,
            Self::Request(it) => content_length(it.headers).unwrap_or(it.body.len() as u64),
        }
    }
}
