//! Indexes that are built once per policy, so that a request need not try every rule or role.

pub mod hosts;
mod paths;
mod reach;
pub mod roles;
pub mod secrets;
