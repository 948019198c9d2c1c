//! A connection from the host to a port that `run` published.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::copy_bidirectional;
use tokio_util::io::{InspectReader, InspectWriter};

use crate::common::runtime::capacity::CapacityCounter;
use crate::common::{Refusal, Sandbox};
use crate::net::stream::{BufferSize, StreamControls, TcpConnection};
use crate::proxy::client::ClientConnection;
use crate::proxy::namespace;
use crate::telemetry::audit::RequestId;

/// The cap for each published port.
const MAX_CONNECTIONS: usize = 256;
/// How often an open connection checks whether its sandbox has ended.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const LOOPBACK: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

pub struct PublishedPort {
    host_port: u16,
    port: u16,
    connections: CapacityCounter,
}

#[derive(Serialize)]
struct InboundRecord<'a> {
    action: &'static str,
    id: RequestId,
    sandbox: &'a str,
    sandbox_id: &'a str,
    role: &'a str,
    client: &'a str,
    host_port: u16,
    port: u16,
    code: Option<&'static str>,
    #[serde(flatten)]
    totals: Option<InboundTotals>,
}

/// `bytes_up` is what left the sandbox, as in a `response` record.
#[derive(Serialize)]
struct InboundTotals {
    bytes_up: u64,
    bytes_down: u64,
    duration_ms: u64,
}

struct InboundConnection<'a> {
    id: RequestId,
    client: &'a ClientConnection,
    sandbox: &'a Arc<Sandbox>,
    published: &'a PublishedPort,
}

/// A connection whose `opened` record is written. Dropping it writes the `closed` record.
struct OpenInbound<'a> {
    connection: InboundConnection<'a>,
    opened: Instant,
    bytes_up: AtomicU64,
    bytes_down: AtomicU64,
    code: Mutex<Option<&'static str>>,
}

impl PublishedPort {
    pub fn new(host_port: u16, port: u16) -> Self {
        Self {
            host_port,
            port,
            connections: CapacityCounter::default(),
        }
    }

    pub(super) async fn serve(&self, client: &ClientConnection, stream: TcpConnection) {
        let gateway = &client.gateway;
        let Some(sandbox) = &gateway.settings.sandbox else {
            return;
        };
        // A connection that is refused or aborted gets a reset.
        client.controls.reset_on_abort.store(true, Relaxed);
        let _busy = client.busy();
        let connection = InboundConnection {
            id: RequestId::new(),
            client,
            sandbox,
            published: self,
        };
        if let Err(refusal) = connection.admit().await {
            if gateway.audit.should_record_refusal(&sandbox.id) {
                let record = connection.record("refused", Some(refusal.code()));
                gateway.audit.record("inbound", &record);
            }
            return;
        }
        let written = (gateway.audit).commit("inbound", &connection.record("opened", None));
        if written.await.is_err() {
            return;
        }
        let recorded = OpenInbound {
            connection,
            opened: Instant::now(),
            bytes_up: AtomicU64::new(0),
            bytes_down: AtomicU64::new(0),
            code: Mutex::new(Some("shutdown")),
        };
        let code = tokio::select! {
            refusal = recorded.connection.wait_for_revocation() => Some(refusal.code()),
            relayed = recorded.relay(stream) => relayed.err(),
        };
        *recorded.code.lock() = code;
    }
}

impl InboundConnection<'_> {
    async fn admit(&self) -> Result<(), Refusal> {
        self.confirm().await?;
        let full = || Refusal::Overloaded("the published port has too many connections".into());
        let guard = self.published.connections.try_acquire(1, MAX_CONNECTIONS);
        let guard = guard.ok_or_else(full)?;
        (self.client).take_slot(|| Ok(self.client.gateway.quotas.published_port_slot(guard)))
    }

    async fn confirm(&self) -> Result<(), Refusal> {
        if !self.sandbox.is_live() {
            return Err(Refusal::Unauthenticated("this sandbox has ended".into()));
        }
        let gateway = &self.client.gateway;
        let policy = &gateway.snapshot.load_full().policy;
        gateway.limits.check_suspended(self.sandbox, policy).await
    }

    async fn wait_for_revocation(&self) -> Refusal {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if let Err(refusal) = self.confirm().await {
                return refusal;
            }
        }
    }

    fn record(&self, action: &'static str, code: Option<&'static str>) -> InboundRecord<'_> {
        InboundRecord {
            action,
            id: self.id,
            sandbox: &self.sandbox.name,
            sandbox_id: &self.sandbox.id,
            role: &self.sandbox.role,
            client: self.client.peer.as_str(),
            host_port: self.published.host_port,
            port: self.published.port,
            code,
            totals: None,
        }
    }
}

impl OpenInbound<'_> {
    /// The error is the closing record's code.
    async fn relay(&self, mut outside: TcpConnection) -> Result<(), &'static str> {
        let (client, port) = (self.connection.client, self.connection.published.port);
        let connected = match &client.gateway.settings.namespace {
            Some(namespace) => namespace::connect(namespace, &LOOPBACK, port).await,
            None => Err(io::ErrorKind::NotConnected.into()),
        };
        let inside = connected.map_err(|_| "upstream_failed")?;
        let controls = StreamControls::new(BufferSize::Large);
        controls.reset_on_abort.store(true, Relaxed);
        let inside = TcpConnection::new(inside, controls);
        let add = |sum: &AtomicU64, bytes: &[u8]| _ = sum.fetch_add(bytes.len() as u64, Relaxed);
        let inside = InspectReader::new(inside, |bytes| add(&self.bytes_up, bytes));
        let mut inside = InspectWriter::new(inside, |bytes| add(&self.bytes_down, bytes));
        let copied = copy_bidirectional(&mut outside, &mut inside).await;
        copied.map(drop).map_err(|_| "reset")
    }
}

impl Drop for OpenInbound<'_> {
    fn drop(&mut self) {
        let record = InboundRecord {
            totals: Some(InboundTotals {
                bytes_up: self.bytes_up.load(Relaxed),
                bytes_down: self.bytes_down.load(Relaxed),
                duration_ms: self.opened.elapsed().as_millis() as u64,
            }),
            ..self.connection.record("closed", *self.code.lock())
        };
        (self.connection.client.gateway.audit).record("inbound", &record);
    }
}
