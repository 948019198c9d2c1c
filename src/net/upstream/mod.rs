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

pub use api_client::Api;
pub use connection::Incoming;
pub use dialer::Dialer;
pub use error::Failure;
pub use parent_proxy::{Parent, ParentUrl};
pub use pool::Pool;
pub use pooled_connection::Loan;
pub use requester::{Sender, Tenant};
pub use settings::{ClientIdentity, Settings, Timeouts};
