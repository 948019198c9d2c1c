//! Async helpers: supervised tasks, timeouts, capacity counters and rate limiting.

pub mod capacity;
pub mod cold;
pub mod idle;
pub mod tasks;
pub mod timeout;
pub mod token_bucket;
