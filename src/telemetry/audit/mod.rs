//! The audit log: hash-chained JSON Lines, written before a request leaves.
//!
//! `writer` appends to the log `reader` reads and verifies it, `history` searches it and `summary`
//! adds it up. They share the format in `record`, `chain` and `keys`.

mod chain;
mod console;
pub mod history;
mod keys;
pub mod reader;
mod record;
pub mod summary;
mod writer;

pub use console::{ConsoleLine, print};
pub use keys::{PublicKey, SigningKey};
pub use record::{
    AuditVerdict, MAX_PATH, RequestId, RequestRecord, ResponseRecord, StatementRecord, timestamp,
};
pub use writer::{AuditLog, Commit, LogDestination, Rotation};
