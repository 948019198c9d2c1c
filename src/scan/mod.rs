//! Searches streams for secrets: masking in responses, and the leak guard on requests.

mod error;
mod framing;
pub mod inflate;
pub mod leak;
pub mod mask;
mod queue;
mod websocket;

pub use error::Error;
