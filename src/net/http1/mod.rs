//! HTTP/1.1 connections (RFC 9112), to clients and to origins. httparse reads the heads.
//!
//! hyper would do this too, but at a task, two channels and four buffers per exchange, which cost
//! more than judging it. Here one task carries a request both ways, and an idle connection holds
//! no buffer.
//!
//! No byte is passed on as it came: a head is written from its parsed fields, and a body is framed
//! anew by its own length. So an origin cannot read a request differently than we did.

mod body;
mod buffered_stream;
mod client;
mod framing;
mod header_case;
mod header_writer;
mod message_writer;
mod parse;
mod server;
#[cfg(test)]
mod tests;

pub use body::Body;
pub use client::{Client, LATE_UPLOAD};
pub use header_case::Spelling;
pub use parse::Fragment;
pub use server::Server;

use crate::common::body::BoxError;

/// None of these quotes the peer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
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

impl Error {
    /// The connection failed, and not the message.
    pub fn is_disconnect(&self) -> bool {
        matches!(self, Self::Io(_) | Self::Closed)
    }
}
