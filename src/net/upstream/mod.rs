//! Reaching origins: resolve, vet the address, dial, verify TLS, and reuse connections.

mod address_guard;
mod api_client;
mod connection;
mod dialer;
mod error;
mod http2;
mod origin_connections;
mod parent_proxy;
mod pool;
mod pooled_connection;
mod replay_body;
mod requester;
mod resolver;
mod settings;
mod tls_failure;

pub use address_guard::is_public;
pub use api_client::{ApiClient, ApiError};
pub use connection::OriginBody;
pub use dialer::Dialer;
pub use error::UpstreamError;
pub use http2::poll_received;
pub use parent_proxy::{ParentProxy, ParentProxyUrl};
pub use pool::Pool;
pub use pooled_connection::PooledConnection;
pub use requester::{Requester, SendContext};
pub use settings::{ClientIdentity, UpstreamSettings, UpstreamTimeouts};
