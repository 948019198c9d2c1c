//! Types and async helpers that every layer uses.

pub mod body;
pub mod limit;
pub mod message;
pub mod refusal;
pub mod runtime;
pub mod sandbox;
pub mod secret;
pub mod spanned;
pub mod target;
pub mod text;
