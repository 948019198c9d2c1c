//! Keystile is an egress gateway for AI agents: a TLS-intercepting forward proxy that judges each
//! request by host, method and path, and attaches secrets that the agent never holds.
//!
//! The product is the `keystile` command, so the library offers only its entry point.
//! `docs/architecture.md` maps the modules.

mod admin;
mod app;
mod approval;
mod audit;
mod buffer;
mod cli;
mod config;
mod count;
mod credential;
mod descriptors;
mod dns;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod http1;
mod identity;
mod inspect;
mod jail;
mod learn;
mod limit;
mod marks;
mod mask;
mod message;
mod metrics;
mod netlink;
mod otlp;
mod patience;
mod policy;
mod proxy;
mod quota;
mod rare;
mod rate;
mod refusal;
mod sandbox;
mod secret;
mod sigv4;
mod store;
mod stream;
mod target;
mod tasks;
mod text;
mod tls;
mod upstream;

pub use cli::main;
