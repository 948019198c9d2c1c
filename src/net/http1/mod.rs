//! HTTP/1.1 connections (RFC 9112) to clients and origins. httparse parses the headers.
//!
//! hyper would cost a task, two channels and four buffers per exchange. Here one task carries a
//! request and its response, and an idle connection holds no buffer.
//!
//! Nothing is forwarded verbatim: headers are written from their parsed form, and bodies are framed
//! anew. So an origin cannot parse a request differently than we did.

mod body;
mod buffered_stream;
mod client;
mod framing;
mod header_case;
mod header_writer;
mod lenient;
mod message_writer;
mod parse;
mod server;
#[cfg(test)]
mod tests;

pub use body::IncomingBody;
pub use client::{Http1Client, InterimSink, LATE_UPLOAD_TIMEOUT, ProxyRoute};
pub use header_case::HeaderCase;
pub use parse::UriFragment;
pub use server::Http1Server;

use crate::common::BoxError;

/// No message includes bytes from the peer.
#[derive(Debug, thiserror::Error)]
pub enum Http1Error {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("the connection closed before the message was complete")]
    Closed,
    #[error("the headers are too large")]
    TooLarge,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the peer speaks HTTP/2")]
    Http2,
    #[error("the body to be sent failed: {0}")]
    Body(#[source] BoxError),
}

impl Http1Error {
    /// Whether the connection failed, as opposed to the message being invalid.
    pub fn is_disconnect(&self) -> bool {
        matches!(self, Self::Io(_) | Self::Closed)
    }
}
