//! The origin and the client of the comparison, in either HTTP version.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::cases::Case;
use super::{Message, Transcript, http1, http2};
use crate::support::{Gateway, Http, client_config};

pub type Stream = TlsStream<TcpStream>;

/// What the origin is to answer next, and the request that it then read.
#[derive(Clone, Default)]
pub struct Script(Arc<Mutex<(Option<Case>, Message)>>);

impl Script {
    pub fn answer(&self, request: Message) -> Case {
        let (case, seen) = &mut *self.0.lock();
        *seen = request;
        case.take().expect("a request came twice")
    }
}

pub struct ScriptedOrigin {
    pub address: SocketAddr,
    pub certificate: String,
    script: Script,
}

impl ScriptedOrigin {
    #[expect(clippy::disallowed_methods, reason = "the test's own server")]
    pub async fn start(version: Http) -> Self {
        let own = rcgen::generate_simple_self_signed(["a.test".into()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![own.cert.der().clone()], key)
            .unwrap();
        config.alpn_protocols = Vec::from_iter((version == Http::H2).then(|| b"h2".to_vec()));
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = Self {
            address: listener.local_addr().unwrap(),
            certificate: own.cert.pem(),
            script: Script::default(),
        };
        let script = origin.script.clone();
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                tcp.set_nodelay(true).unwrap();
                let (accepting, script) = (acceptor.accept(tcp), script.clone());
                tokio::spawn(async move {
                    let stream = accepting.await.ok()?.into();
                    match version {
                        Http::H1 => http1::serve(BufReader::new(stream), &script).await,
                        Http::H2 => http2::serve(stream, script).await,
                    }
                });
            }
        });
        origin
    }

    pub async fn exchange(&self, client: &mut TestClient, case: &Case) -> Transcript {
        *self.script.0.lock() = (Some(case.clone()), Message::default());
        let responses = client.send(case).await;
        let (unanswered, request) = self.script.0.lock().clone();
        assert!(
            unanswered.is_none(),
            "{:?}: {responses:?}",
            super::latin1(&case.target)
        );
        Transcript { request, responses }
    }
}

/// Keeps its connection for as long as the server does.
pub struct TestClient {
    address: SocketAddr,
    is_proxied: bool,
    version: Http,
    trust: Arc<ClientConfig>,
    http1: Option<http1::Connection>,
    http2: Option<http2::Connection>,
}

impl TestClient {
    pub fn direct(origin: &ScriptedOrigin, version: Http) -> Self {
        Self::new(origin.address, &origin.certificate, version)
    }

    pub fn through(gateway: &Gateway, version: Http) -> Self {
        Self {
            is_proxied: true,
            ..Self::new(gateway.proxy, &gateway.setup.read("state/ca.pem"), version)
        }
    }

    fn new(address: SocketAddr, roots: &str, version: Http) -> Self {
        Self {
            address,
            is_proxied: false,
            version,
            trust: client_config(roots, version),
            http1: None,
            http2: None,
        }
    }

    async fn send(&mut self, case: &Case) -> Vec<Message> {
        if self.version == Http::H2 {
            if self.http2.is_none() {
                self.http2 = Some(http2::Connection::new(self.connect().await).await);
            }
            return self.http2.as_mut().unwrap().send(case).await;
        }
        let mut connection = match self.http1.take() {
            Some(connection) => connection,
            None => BufReader::new(self.connect().await),
        };
        let (responses, stays_open) = http1::send(&mut connection, case).await;
        self.http1 = stays_open.then_some(connection);
        responses
    }

    #[expect(clippy::disallowed_methods, reason = "tests dial their own servers")]
    async fn connect(&self) -> Stream {
        let mut tcp = TcpStream::connect(self.address).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        if self.is_proxied {
            let connect = b"CONNECT a.test:443 HTTP/1.1\r\n\r\n";
            tcp.write_all(connect).await.unwrap();
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(tcp.read_u8().await.unwrap());
            }
        }
        let connector = TlsConnector::from(self.trust.clone());
        let secured = connector.connect("a.test".try_into().unwrap(), tcp);
        secured.await.unwrap().into()
    }
}
