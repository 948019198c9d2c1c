//! Trusted roots: those that the gateway verifies origins with, and the store formats of clients.

pub mod jks;
pub mod nss;
pub mod roots;
pub mod subject_hash;
mod verifier;
