//! Searches streams for secrets: masking in responses, and the leak guard on requests.

pub mod leak;
pub mod mask;
