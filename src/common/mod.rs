//! Types and async helpers that every layer uses.

pub mod body;
pub mod headers;
pub mod keys;
pub mod limit;
pub mod refusal;
pub mod runtime;
pub mod sandbox;
pub mod secret;
pub mod spanned;
pub mod target;
pub mod text;
pub mod text_file;

pub use body::{BODY_LIMIT, Body, BoxError};
pub use refusal::{Refusal, Why};
pub use runtime::boxed_cold;
pub use sandbox::{ANONYMOUS, Labels, Params, Sandbox};
pub use secret::Secret;
pub use target::{Host, Origin, Scheme, Target, parse_authority};
