//! The properties that the targets in `fuzz/` check, each against a model or a second reading that
//! shares no code with the product. `docs/fuzzing.md` lists them.
//!
//! A property panics if it does not hold. It gives `None` if its input was refused or is of no use
//! to it, so that a test can tell that the kept inputs still get as far as they should.

#![allow(
    clippy::disallowed_methods,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::string_slice,
    clippy::unwrap_used,
    reason = "test code"
)]

mod audit;
mod dns;
mod gateway;
mod git;
mod graphql;
mod http1;
mod input;
mod json;
mod mask;
mod mcp;
mod model;
mod pack;
mod policy;
mod postgres;
mod sigv4;
mod socks;
mod target;
#[cfg(test)]
mod tests;
mod usage;

pub use audit::audit;
pub use dns::dns;
pub use gateway::gateway;
pub use git::git;
pub use graphql::graphql;
pub use http1::http1;
pub use mask::mask;
pub use mcp::mcp;
pub use pack::pack;
pub use policy::{matching, policy};
pub use postgres::postgres;
pub use sigv4::sigv4;
pub use socks::socks;
pub use target::target;
pub use usage::usage;
