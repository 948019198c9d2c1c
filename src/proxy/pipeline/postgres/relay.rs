//! Relays an open session: statements go up once they are recorded, and results come down masked.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio_util::task::AbortOnDropHandle;

use super::cancel::KeyRegistration;
use super::server::{DatabaseServer, ServerConnection};
use super::statements::{RedactedTexts, StatementLimits, StatementLog};
use crate::common::{Refusal, boxed_cold};
use crate::net::stream::BoxedStream;
use crate::protocols::postgres::{BackendMasker, FrontendReader, message};
use crate::proxy::client::ClientConnection;
use crate::proxy::exchange::{AbortReason, Exchange};
use crate::proxy::quota::{MemoryCharge, MemoryKind};

const MIN_READ: usize = 2 * 1024;
/// An unfinished message under this size is covered by the cap on connections.
const SMALL_MESSAGE: usize = 8 * 1024;

pub struct SessionRelay {
    pub(super) server: ServerConnection,
    pub(super) greeting: Vec<u8>,
    pub(super) masker: BackendMasker,
    pub(super) limits: StatementLimits,
    pub(super) log: StatementLog,
    pub(super) _registration: Option<KeyRegistration>,
}

/// Why the relay stopped.
enum RelayEnd {
    ClientClosed,
    ServerClosed,
    Refused(Refusal),
}

impl From<Refusal> for RelayEnd {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl SessionRelay {
    /// Returns what the client is still to be sent: the error that says why its session has ended.
    pub async fn run(mut self, client: &ClientConnection, stream: &mut BoxedStream) -> Vec<u8> {
        let server = self.server.server.clone();
        let exchange = &*server.exchange;
        let _lease = AbortOnDropHandle::new(tokio::spawn(end_with_lease(server.clone())));
        let (from_client, to_client) = split(stream);
        let (from_server, to_server) = split(&mut self.server.stream);
        // After Terminate, what the client has sent runs to its end, as it would without the gateway.
        let is_terminated = AtomicBool::new(false);
        let up = ToServer {
            is_terminated: &is_terminated,
            exchange,
            limits: &mut self.limits,
            log: &self.log,
            unfinished: client.charge(MemoryKind::UnfinishedHeaders),
        };
        let mut down = ToClient {
            is_terminated: &is_terminated,
            exchange,
            masker: &mut self.masker,
            is_writing: false,
        };
        let end = tokio::select! {
            biased;
            refusal = poll_fn(|cx| exchange.poll_aborted(cx)) => RelayEnd::Refused(refusal),
            Err(end) = down.run(std::mem::take(&mut self.greeting), from_server, to_client) => end,
            Err(end) = up.run(from_client, to_server) => end,
        };
        let mut can_tell = !down.is_writing && self.masker.is_between_messages();
        let refusal = match end {
            RelayEnd::ServerClosed if is_terminated.load(Relaxed) => {
                exchange.complete();
                return Vec::new();
            }
            RelayEnd::ClientClosed => return Vec::new(),
            RelayEnd::ServerClosed => {
                can_tell &= !self.masker.ended_with_error();
                Refusal::UpstreamFailed("the database closed the session".into())
            }
            RelayEnd::Refused(refusal) => refusal,
        };
        let error = can_tell.then(|| message::fatal(&refusal, exchange.id()));
        exchange.abort(AbortReason::Refused(refusal));
        error.unwrap_or_default()
    }
}

async fn end_with_lease(server: Arc<DatabaseServer>) {
    let refusal = server.login.wait_for_end().await;
    // The sandbox's own end, or a new policy, is the better reason.
    if server.exchange.check().is_ok() {
        server.exchange.abort(AbortReason::Refused(refusal));
    }
}

struct ToServer<'a> {
    is_terminated: &'a AtomicBool,
    exchange: &'a Exchange,
    limits: &'a mut StatementLimits,
    log: &'a StatementLog,
    unfinished: MemoryCharge,
}

impl ToServer<'_> {
    async fn run(
        mut self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> Result<Infallible, RelayEnd> {
        let (exchange, gateway) = (self.exchange, &*self.log.gateway);
        let mut buffer = ReadBuffer::new(Vec::new(), exchange);
        let (mut reader, mut texts) = (FrontendReader::default(), RedactedTexts::default());
        loop {
            (buffer.fill(&mut from).await).map_err(|_| RelayEnd::ClientClosed)?;
            let mut rest = buffer.bytes.as_slice();
            while !rest.is_empty() {
                let is_limited = self.limits.apply(gateway)?;
                let (batch, after) = rest.split_at(reader.read(rest, is_limited)?);
                if batch.is_empty() {
                    break;
                }
                let statements = reader.statements();
                if is_limited && statements.iter().any(|it| it.kind.executes()) {
                    boxed_cold(self.limits.count_one(gateway)).await?;
                }
                poll_fn(|cx| exchange.poll_send(cx, batch.len())).await?;
                if !statements.is_empty() {
                    self.log.statements(statements, batch, &mut texts).await?;
                }
                self.is_terminated.store(reader.is_terminated(), Relaxed);
                if send(&mut to, batch).await.is_err() || reader.is_terminated() {
                    // The other direction delivers the server's last words, and then ends.
                    return std::future::pending().await;
                }
                rest = after;
            }
            let left = rest.len();
            buffer.consume(buffer.bytes.len() - left);
            let large = if left > SMALL_MESSAGE { 2 * left } else { 0 };
            self.unfinished.set(large)?;
        }
    }
}

struct ToClient<'a> {
    is_terminated: &'a AtomicBool,
    exchange: &'a Exchange,
    masker: &'a mut BackendMasker,
    /// The client may have only part of a message.
    is_writing: bool,
}

impl ToClient<'_> {
    async fn run(
        &mut self,
        greeting: Vec<u8>,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> Result<Infallible, RelayEnd> {
        let mut buffer = ReadBuffer::new(greeting, self.exchange);
        loop {
            let length = self.masker.mask(&mut buffer.bytes);
            let length = length.map_err(|error| self.exchange.response_refusal(error.into()))?;
            let (masked, _) = buffer.bytes.split_at(length);
            self.exchange.count_received(masked);
            self.is_writing = true;
            if send(&mut to, masked).await.is_err() && !self.is_terminated.load(Relaxed) {
                return Err(RelayEnd::ClientClosed);
            }
            self.is_writing = false;
            buffer.consume(length);
            (buffer.fill(&mut from).await).map_err(|_| RelayEnd::ServerClosed)?;
        }
    }
}

/// Grows while a stream is busy, and shrinks when it is quiet.
struct ReadBuffer {
    bytes: Vec<u8>,
    next_read: usize,
    max_read: usize,
}

impl ReadBuffer {
    fn new(bytes: Vec<u8>, exchange: &Exchange) -> Self {
        Self {
            bytes,
            next_read: MIN_READ,
            max_read: exchange.buffers().batch(),
        }
    }

    /// Fails at the end of the stream.
    async fn fill(&mut self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let wanted = self.bytes.len() + self.next_read;
        if self.bytes.capacity() > 4 * wanted {
            self.bytes.shrink_to(wanted);
        }
        self.bytes.reserve(self.next_read);
        let read = from.read_buf(&mut self.bytes).await?;
        self.next_read = (2 * read).clamp(MIN_READ, self.max_read);
        match read {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    fn consume(&mut self, length: usize) {
        self.bytes.drain(..length);
    }
}

async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
