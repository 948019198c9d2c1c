//! Sockets and wire protocols. Nothing here knows the policy.

pub mod connector;
pub mod descriptors;
pub mod dns;
pub mod http1;
pub mod netlink;
pub mod stream;
pub mod tls;
pub mod upstream;
