//! Types and async helpers that every layer uses.

pub mod body;
pub mod headers;
pub mod limit;
pub mod refusal;
pub mod runtime;
pub mod sandbox;
pub mod secret;
pub mod spanned;
pub mod target;
pub mod text;
