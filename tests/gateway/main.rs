//! Drives the real `keystile` binary as a black box, one file per topic.
//!
//! `a.test` is the allowed host with a secret and `b.test` is not allowed. Every server is one
//! that the test started on loopback, the resolver included.
#![cfg(test)]
#![cfg(unix)]

mod support;

mod audit;
mod certificates;
mod commands;
mod framing;
mod injection;
mod lifecycle;
mod masking;
mod protocols;
mod refusals;
mod reload;
mod rules;
mod secrets;
mod streaming;
mod tunnels;
mod upstream;
mod websocket;
