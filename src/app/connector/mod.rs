//! Both ends of a connector: `listener` in the gateway, and `client` in the private network.

mod allow_list;
mod client;
mod listener;

pub use allow_list::AllowedOrigin;
pub use client::Connector;
pub use listener::ConnectorListener;
