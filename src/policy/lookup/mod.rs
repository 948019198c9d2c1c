//! Indexes that are built once per policy, so that a request need not try every rule or role.

pub mod logins;
mod paths;
pub mod reach;
pub mod secrets;
