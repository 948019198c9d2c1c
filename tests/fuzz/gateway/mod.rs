//! A whole gateway, in process and driven from outside. Input: a line that names the protocol, then
//! the client's bytes. `http/1.1` and `h2` first open TLS to `a.test`; any other line does not.

mod oracle;
mod origin;

use std::fs;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::ClientConfig;
use socket2::SockRef;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::input::{holds, line};
use crate::app::{App, AppOptions, Listen};
use crate::config;
use crate::net::stream::BoxedStream;
use crate::net::tls;
use oracle::Oracle;

/// The secret, in the two pieces in which the origin echoes it.
const KEY: [&str; 2] = ["Kq7vXw2LmZ9t", "R4nBc8YpHs3d"];

/// Follows every input, so that most conversations end without a wait.
const CLOSING_REQUEST: &[u8] =
    b"GET http://b.test/ HTTP/1.1\r\nHost: b.test\r\nConnection: close\r\n\r\n";
const GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// The wait for a silent gateway. Timing out early costs coverage, but fails no property.
const PATIENCE: Duration = Duration::from_millis(if cfg!(test) { 20_000 } else { 2 });

struct Harness {
    app: App,
    tls: ClientConfig,
    oracle: Arc<Mutex<Oracle>>,
    /// The gateway's name server, which must never be asked.
    resolver: UdpSocket,
    _folder: TempDir,
}

pub fn gateway(mut input: &[u8]) -> Option<()> {
    static RUNNING: Mutex<Option<(Harness, Runtime)>> = Mutex::new(None);

    let protocol = line(&mut input)?;
    if KEY.iter().any(|part| holds(input, part)) {
        return None;
    }
    let (harness, runtime) = RUNNING.lock().take().unwrap_or_else(|| {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        (runtime.block_on(Harness::start()), runtime)
    });
    let response = runtime.block_on(harness.exchange(protocol, input));
    let echo = KEY.iter().any(|part| holds(&response, part));
    assert!(!echo, "the secret came back: {}", response.escape_ascii());
    let asked = harness
        .resolver
        .recv(&mut [0])
        .map_err(|error| error.kind());
    assert_eq!(asked, Err(ErrorKind::WouldBlock), "a name was looked up");
    let requests = harness.oracle.lock().close_round();
    if cfg!(test) {
        runtime.block_on(harness.app.stop(async {}));
    } else {
        *RUNNING.lock() = Some((harness, runtime));
    }
    (requests > 0).then_some(())
}

impl Harness {
    async fn start() -> Self {
        // Rust's `main` ignores this signal, but libFuzzer's would die of it. The handler stays.
        drop(signal(SignalKind::pipe()).unwrap());
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let oracle = Arc::new(Mutex::new(Oracle::new(path("state/audit.jsonl"))));
        let origin = origin::start(&path("origin"), oracle.clone()).await;
        let policy = include_str!("policy.yaml").replace("ORIGIN", &origin.to_string());
        fs::write(path("policy.yaml"), policy).unwrap();
        fs::write(path("key"), KEY.concat()).unwrap();
        let resolver = UdpSocket::bind("127.0.0.1:0").unwrap();
        resolver.set_nonblocking(true).unwrap();

        let source = config::PolicySource::of_file(path("policy.yaml"));
        let listen = Listen::Address(([127, 0, 0, 1], 0).into());
        let mut options = AppOptions::new(source, path("state"), listen);
        options.dns = Some(resolver.local_addr().unwrap());
        let app = App::start(options).await.unwrap();

        let ca = tls::read_certificates(&path("state").join(tls::CA_FILE)).unwrap();
        Self {
            app,
            tls: tls::TrustRoots::system().client_config(&ca).unwrap(),
            oracle,
            resolver,
            _folder: folder,
        }
    }

    /// Sends `input`, and returns every byte that the gateway sends back.
    async fn exchange(&self, protocol: &[u8], input: &[u8]) -> Vec<u8> {
        let mut stream = self.connect(protocol).await;
        let end = if holds(input, "PRI * HTTP/2.0") {
            GOAWAY
        } else {
            CLOSING_REQUEST
        };
        // The gateway may hang up at any point.
        let _ = stream.write_all(&[input, end].concat()).await;
        let _ = stream.flush().await;
        let mut response = Vec::with_capacity(16 * 1024);
        while let Ok(Ok(1..)) = timeout(PATIENCE, stream.read_buf(&mut response)).await {}
        response
    }

    async fn connect(&self, protocol: &[u8]) -> BoxedStream {
        let mut tcp = TcpStream::connect(self.app.proxy_address).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        // Closed connections would use up the ports.
        (SockRef::from(&tcp).set_linger(Some(Duration::ZERO))).unwrap();
        if !matches!(protocol, b"http/1.1" | b"h2") {
            return Box::new(tcp);
        }
        let connect = b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\n\r\n";
        tcp.write_all(connect).await.unwrap();
        let mut head = Vec::with_capacity(1024);
        while !head.ends_with(b"\r\n\r\n") {
            assert_ne!(tcp.read_buf(&mut head).await.unwrap(), 0);
        }
        let mut config = self.tls.clone();
        config.alpn_protocols = vec![protocol.into()];
        let name = "a.test".try_into().unwrap();
        let connected = TlsConnector::from(Arc::new(config)).connect(name, tcp);
        Box::new(connected.await.unwrap())
    }
}
