//! The server side of TLS: for intercepted connections, and on the gateway's own listeners.

pub mod interceptor;
pub mod listener_cert;
