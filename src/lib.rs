//! Keystile is an egress gateway for AI agents: a TLS-intercepting forward proxy that judges each
//! request by host, method and path, and attaches secrets that the agent never holds.
//!
//! The product is the `keystile` command, so the library offers only its entry point.
//! `docs/architecture.md` maps the modules.

mod access;
mod app;
mod cli;
mod common;
mod config;
mod net;
mod policy;
mod protocols;
mod proxy;
mod sandbox;
mod scan;
mod secrets;
mod store;
mod telemetry;

#[cfg(any(test, fuzzing))]
#[path = "../tests/fuzz/mod.rs"]
pub mod fuzz;

pub use cli::main;
