//! The streaming body type of requests and responses.

pub mod budget;
pub mod buffer;
pub mod spool;

use std::task::Poll;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;

use super::refusal::Refusal;

/// The default cap on a body that is buffered, both before and after decompression.
pub const BODY_LIMIT: usize = 32 << 20;

pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// The error that aborted a body.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The result of `poll_frame`.
pub type PollFrame = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub fn too_large(limit: usize) -> Refusal {
    let size = match limit {
        _ if limit.is_multiple_of(1 << 20) => format!("{} MiB", limit >> 20),
        _ if limit.is_multiple_of(1 << 10) => format!("{} KiB", limit >> 10),
        _ => format!("{limit} bytes"),
    };
    let why = format!("its body has to be inspected, and is larger than the limit of {size}");
    Refusal::BodyTooLarge(why.into())
}
