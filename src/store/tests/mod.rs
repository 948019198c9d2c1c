mod conformance;
mod file;

pub use conformance::pair;
