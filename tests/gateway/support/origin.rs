//! Servers behind the gateway.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};

use http::HeaderMap;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use super::body::{self, Outgoing, Reader, Writer};
use super::pki::ORIGIN_CA;
use super::{
    Authority, Http, Io, RUNTIME, RawConnection, TEST_TIMEOUT, header_map, values, wait_until,
};

/// An HTTP server that logs what it sees. Dropping it closes its port and its connections.
pub struct Origin {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    calls: Option<mpsc::Receiver<OriginRequest>>,
    task: JoinHandle<()>,
}

type Handler = Box<dyn Fn(OriginRequest) + Send + Sync>;

struct Shared {
    handler: Handler,
    seen: Mutex<Vec<RequestHead>>,
    connections: Mutex<usize>,
}

impl Origin {
    /// Answers `ok` to everything, over TLS and HTTP/1.1.
    pub fn ok() -> Self {
        Self::start(Http::H1, OriginRequest::ok)
    }

    /// Runs `handler` on a thread of its own for each request.
    pub fn start(http: Http, handler: impl Fn(OriginRequest) + Send + Sync + 'static) -> Self {
        Self::listen(Some(&ORIGIN_CA), http, Box::new(handler))
    }

    /// Leaves each request for the test to take with [`Self::next_request`].
    pub fn scripted(http: Http) -> Self {
        let (sender, calls) = mpsc::channel();
        let mut origin = Self::start(http, move |call| drop(sender.send(call)));
        origin.calls = Some(calls);
        origin
    }

    pub fn plain(handler: impl Fn(OriginRequest) + Send + Sync + 'static) -> Self {
        Self::listen(None, Http::H1, Box::new(handler))
    }

    pub fn signed_by(authority: &Authority) -> Self {
        Self::listen(Some(authority), Http::H1, Box::new(OriginRequest::ok))
    }

    fn listen(authority: Option<&Authority>, http: Http, handler: Handler) -> Self {
        let tls = authority.map(|authority| TlsAcceptor::from(authority.server_config(http)));
        let listener = bind();
        let address = listener.local_addr().unwrap();
        let shared = Arc::new(Shared {
            handler,
            seen: Mutex::default(),
            connections: Mutex::default(),
        });
        let task = RUNTIME.spawn(accept(listener, tls, http, shared.clone()));
        Self {
            address,
            shared,
            calls: None,
            task,
        }
    }

    #[track_caller]
    pub fn next_request(&self) -> OriginRequest {
        let call = self.calls.as_ref().unwrap().recv_timeout(TEST_TIMEOUT);
        call.expect("no request reached the origin")
    }

    pub fn seen(&self) -> Vec<RequestHead> {
        self.shared.seen.lock().clone()
    }

    #[track_caller]
    pub fn last(&self) -> RequestHead {
        self.seen().pop().expect("no request reached the origin")
    }

    /// The path and query of each request so far.
    pub fn targets(&self) -> Vec<String> {
        self.seen().into_iter().map(|seen| seen.target).collect()
    }

    pub fn connections(&self) -> usize {
        *self.shared.connections.lock()
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[expect(clippy::disallowed_methods, reason = "the test's own server")]
fn bind() -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, http: Http, shared: Arc<Shared>) {
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    let mut connections = JoinSet::new();
    while let Ok((tcp, _)) = listener.accept().await {
        *shared.connections.lock() += 1;
        connections.spawn(serve(tcp, tls.clone(), http, shared.clone()));
    }
}

async fn serve(
    tcp: tokio::net::TcpStream,
    tls: Option<TlsAcceptor>,
    http: Http,
    shared: Arc<Shared>,
) -> Option<()> {
    tcp.set_nodelay(true).ok()?;
    let io: Box<dyn Io> = match tls {
        Some(tls) => Box::new(tls.accept(tcp).await.ok()?),
        None => Box::new(tcp),
    };
    let io = TokioIo::new(io);
    let service = hyper::service::service_fn(move |request| dispatch(request, shared.clone()));
    let served = match http {
        Http::H1 => http1::Builder::new().serve_connection(io, service).await,
        Http::H2 => {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.max_header_list_size(1 << 20);
            builder.serve_connection(io, service).await
        }
    };
    served.ok()
}

fn dispatch(
    request: http::Request<Incoming>,
    shared: Arc<Shared>,
) -> oneshot::Receiver<http::Response<Outgoing>> {
    let (head, body) = request.into_parts();
    let host = (head.uri.authority().map(|authority| authority.as_str()))
        .or_else(|| values(&head.headers, "host").pop());
    let seen = RequestHead {
        method: head.method.to_string(),
        host: host.unwrap_or_default().into(),
        target: head.uri.path_and_query().unwrap().to_string(),
        headers: head.headers,
    };
    shared.seen.lock().push(seen.clone());
    let (reply, response) = oneshot::channel();
    let call = OriginRequest {
        seen,
        body: Reader::new(body),
        reply: Some(reply),
    };
    std::thread::spawn(move || (shared.handler)(call));
    response
}

/// A request's head as the origin read it.
#[derive(Clone, Debug)]
pub struct RequestHead {
    pub method: String,
    pub host: String,
    pub target: String,
    pub headers: HeaderMap,
}

impl RequestHead {
    pub fn header(&self, name: &str) -> Vec<&str> {
        values(&self.headers, name)
    }
}

/// A request that waits for the origin's answer.
pub struct OriginRequest {
    pub seen: RequestHead,
    pub body: Reader,
    reply: Option<oneshot::Sender<http::Response<Outgoing>>>,
}

impl OriginRequest {
    pub fn ok(self) {
        self.reply(200, &[], "ok");
    }

    /// Reads the rest of the request, then answers with a length.
    pub fn reply(mut self, status: u16, headers: &[(&str, &str)], body: impl AsRef<[u8]>) {
        self.body.rest();
        let body = body.as_ref();
        let writer = self.head(status, headers, Some(body.len() as u64));
        writer.send(body);
    }

    /// Answers 200 and leaves the body to the caller.
    pub fn stream(&mut self, headers: &[(&str, &str)]) -> Writer {
        self.head(200, headers, None)
    }

    #[track_caller]
    pub fn wait_for_hang_up(&self) {
        let reply = self.reply.as_ref().unwrap();
        wait_until("the gateway cancels its call", || reply.is_closed());
    }

    fn head(&mut self, status: u16, headers: &[(&str, &str)], length: Option<u64>) -> Writer {
        let (writer, body) = body::channel(length);
        let mut response = http::Response::new(body);
        *response.status_mut() = status.try_into().unwrap();
        *response.headers_mut() = header_map(headers);
        drop(self.reply.take().unwrap().send(response));
        writer
    }
}

/// A port on which the test accepts connections and writes raw bytes.
pub struct RawOrigin {
    pub address: SocketAddr,
    listener: TcpListener,
}

impl RawOrigin {
    pub fn start() -> Self {
        let listener = bind();
        let address = listener.local_addr().unwrap();
        Self { address, listener }
    }

    #[track_caller]
    pub fn accept(&self) -> RawConnection {
        let mut accepted = None;
        wait_until("the gateway connects", || {
            accepted = self.listener.accept().ok();
            accepted.is_some()
        });
        RawConnection::new(accepted.unwrap().0)
    }

    /// Accepts TLS with HTTP/1.1, and reads a request's head.
    #[track_caller]
    pub fn accept_request(&self) -> (RawConnection, String) {
        let tls = rustls::ServerConnection::new(ORIGIN_CA.server_config(Http::H1)).unwrap();
        let mut raw = self.accept().handshake(tls.into()).unwrap();
        let head = raw.head();
        (raw, head)
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert!(self.listener.accept().is_err(), "the gateway connected");
    }
}
