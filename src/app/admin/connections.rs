//! Accepts the admin listener's connections. A sidecar's agent can reach the port, so their number
//! is capped. At the cap the oldest is evicted, so that idle connections cannot lock operators out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::net::stream::BoxedStream;

/// The time allowed for a TLS handshake, and for each request head.
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEAD: usize = 64 * 1024;
/// How long a connection is safe from eviction, before and after it has shown an operator's token.
const ANONYMOUS_GRACE: Duration = Duration::from_millis(100);
const OPERATOR_GRACE: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// A request extension, set once the request's connection has shown an operator's token.
#[derive(Clone, Default)]
pub struct AuthenticatedFlag(Arc<AtomicBool>);

struct AdminConnection {
    task: JoinHandle<Option<()>>,
    opened: Instant,
    authenticated: AuthenticatedFlag,
}

pub async fn accept(listener: TcpListener, tls: Option<Arc<ServerConfig>>, routes: Router) {
    let max_connections = crate::net::descriptors::for_admin();
    let mut open = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY_DELAY).await;
            continue;
        };
        while !make_room(&mut open, max_connections).await {
            sleep(RETRY_DELAY).await;
        }
        let authenticated = AuthenticatedFlag::default();
        let serving = serve(stream, tls.clone(), routes.clone(), authenticated.clone());
        open.push_back(AdminConnection {
            task: tokio::spawn(serving),
            opened: Instant::now(),
            authenticated,
        });
    }
}

async fn make_room(open: &mut VecDeque<AdminConnection>, max_connections: usize) -> bool {
    open.retain(|connection| !connection.task.is_finished());
    if open.len() < max_connections {
        return true;
    }
    let anonymous = (open.iter()).position(|connection| !connection.authenticated.0.load(Relaxed));
    let (index, grace) = anonymous.map_or((0, OPERATOR_GRACE), |index| (index, ANONYMOUS_GRACE));
    let Some(oldest) = (open.get_mut(index)).filter(|oldest| oldest.opened.elapsed() > grace)
    else {
        return false;
    };
    oldest.task.abort();
    let _ = (&mut oldest.task).await;
    true
}

async fn serve(
    stream: TcpStream,
    tls: Option<Arc<ServerConfig>>,
    routes: Router,
    authenticated: AuthenticatedFlag,
) -> Option<()> {
    let _ = stream.set_nodelay(true);
    let stream: BoxedStream = match tls {
        Some(config) => {
            let handshake = TlsAcceptor::from(config).accept(stream);
            Box::new(timeout(HEAD_TIMEOUT, handshake).await.ok()?.ok()?)
        }
        None => Box::new(stream),
    };
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(authenticated.clone());
        routes.call(request)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), service);
    connection.await.ok()
}

impl AuthenticatedFlag {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }
}
