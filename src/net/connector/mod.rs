//! The link between a gateway and a connector.
//!
//! The connector dials the gateway over TLS and logs in with an HTTP/1.1 upgrade. The roles then
//! reverse: the gateway is an HTTP/2 client, and opens a CONNECT stream (RFC 9113 §8.5) for each
//! connection to an origin.

mod registry;
mod stream;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};

pub use registry::{ConnectorError, Connectors};
pub use stream::TunnelStream;

/// Followed by the connector's name.
pub const LOGIN_PATH: &str = "/v1/connectors/";
pub const UPGRADE_TOKEN: &str = "reverse";

pub const MAX_STREAMS: u32 = 4096;
pub const STREAM_WINDOW: u32 = 256 * 1024;
/// Enough for every stream, so that a stalled one holds up no other.
pub const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;

const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(4);

/// Set whenever a stream of a link moves data.
#[derive(Clone, Default)]
pub struct LinkActivity(Arc<AtomicBool>);

impl LinkActivity {
    fn note(&self) {
        self.0.store(true, Relaxed);
    }

    /// Returns once the other side is silent. On a busy link, a ping may queue behind data.
    pub async fn until_silent(&self, pings: Option<h2::PingPong>) {
        let Some(mut pings) = pings else {
            return;
        };
        loop {
            sleep(PING_INTERVAL).await;
            let mut pong = std::pin::pin!(pings.ping(h2::Ping::opaque()));
            loop {
                self.0.store(false, Relaxed);
                match timeout(PING_TIMEOUT, &mut pong).await {
                    Ok(Ok(_)) => break,
                    Err(_) if self.0.load(Relaxed) => {}
                    _ => return,
                }
            }
        }
    }
}
