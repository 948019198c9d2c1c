//! Drives the real `keystile` binary as a black box, one file per topic.
//!
//! `a.test` is the allowed host with a secret and `b.test` is not allowed. Every server is one
//! that the test started on loopback, the resolver included.
#![cfg(test)]
#![cfg(unix)]

mod support;

mod actions;
mod approvals;
mod audit;
mod certificates;
mod commands;
mod console;
mod diff;
mod differential;
mod framing;
mod honest;
mod identity;
mod injection;
mod injection_targets;
mod leaks;
mod leases;
mod lifecycle;
mod limits;
mod listeners;
mod masking;
mod protocols;
mod refusals;
mod reload;
mod reports;
mod rules;
mod run;
mod secrets;
mod streaming;
mod tunnels;
mod upstream;
mod vendors;
mod websocket;
