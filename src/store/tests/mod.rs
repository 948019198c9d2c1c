//! Tests of the store, and the pair of stores that other modules test with.

mod conformance;
mod file;

pub use conformance::pair;
