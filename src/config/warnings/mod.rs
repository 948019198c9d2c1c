//! Warnings about a policy that is valid, but more open than it looks or probably a mistake.

pub mod catch_all;
pub mod gaps;
pub mod risks;
