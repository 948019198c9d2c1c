//! Calls to model APIs: what a request asks of the vendor, and what it costs.

pub mod request;
pub mod usage;
