//! The environment variables that point a sandbox's tools at the gateway.

mod format;
mod proxy_url;
#[cfg(test)]
mod tests;
mod variables;

pub use format::EnvFormat;
pub use proxy_url::ProxyUrl;
pub use variables::variables;
