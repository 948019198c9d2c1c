//! An honest HTTP client on one connection.

use http::HeaderMap;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::task::JoinHandle;

use super::body::{self, Outgoing, Reader, Writer};
use super::{Http, Io, RUNTIME, block_on, header_map, text, values};

pub struct Request {
    method: String,
    target: String,
    headers: HeaderMap,
    body: Vec<u8>,
}

pub fn get(target: &str) -> Request {
    request("GET", target)
}

pub fn post(target: &str, body: &str) -> Request {
    Request {
        body: body.into(),
        ..request("POST", target)
    }
}

/// `target` is a path or, over HTTP/2, a URL that names another authority.
pub fn request(method: &str, target: &str) -> Request {
    Request {
        method: method.into(),
        target: target.into(),
        headers: HeaderMap::new(),
        body: Vec::new(),
    }
}

impl Request {
    pub fn header(mut self, name: &str, value: &str) -> Self {
        for (name, value) in &header_map(&[(name, value)]) {
            self.headers.append(name, value.clone());
        }
        self
    }
}

pub struct Client {
    host: String,
    sender: Sender,
    connection: JoinHandle<hyper::Result<()>>,
}

enum Sender {
    H1(http1::SendRequest<Outgoing>),
    H2(http2::SendRequest<Outgoing>),
}

impl Client {
    /// `window` is the HTTP/2 stream window.
    pub(super) fn over(io: Box<dyn Io>, host: &str, http: Http, window: Option<u32>) -> Self {
        let io = TokioIo::new(io);
        let (sender, connection) = match http {
            Http::H1 => {
                let (sender, connection) = block_on("HTTP/1.1", http1::handshake(io)).unwrap();
                (Sender::H1(sender), RUNTIME.spawn(connection))
            }
            Http::H2 => {
                let mut builder = http2::Builder::new(TokioExecutor::new());
                builder.initial_stream_window_size(window);
                builder.max_header_list_size(1 << 20);
                let (sender, connection) = block_on("HTTP/2", builder.handshake(io)).unwrap();
                (Sender::H2(sender), RUNTIME.spawn(connection))
            }
        };
        Self {
            host: host.into(),
            sender,
            connection,
        }
    }

    /// Sends a request and reads the whole response.
    #[track_caller]
    pub fn send(&mut self, request: Request) -> Reply {
        self.start(request).reply()
    }

    /// Sends a request without waiting for the response.
    #[track_caller]
    pub fn start(&mut self, mut request: Request) -> Exchange {
        let body = std::mem::take(&mut request.body);
        let (writer, exchange) = self.upload(request, Some(body.len() as u64));
        if !body.is_empty() {
            writer.send(body);
        }
        exchange
    }

    /// Sends a request's head and leaves its body to the caller.
    #[track_caller]
    pub fn upload(&mut self, request: Request, length: Option<u64>) -> (Writer, Exchange) {
        let (writer, body) = body::channel(length);
        let mut message = http::Request::new(body);
        *message.method_mut() = request.method.parse().unwrap();
        *message.uri_mut() = request.target.parse().unwrap();
        *message.headers_mut() = request.headers;
        let reply = match &mut self.sender {
            Sender::H1(sender) => {
                let host = self.host.parse().unwrap();
                message.headers_mut().entry("host").or_insert(host);
                block_on("the connection", sender.ready()).expect("the connection was closed");
                RUNTIME.spawn(sender.send_request(message))
            }
            Sender::H2(sender) => {
                if request.target.starts_with('/') {
                    let url = format!("https://{}{}", self.host, request.target);
                    *message.uri_mut() = url.parse().unwrap();
                }
                RUNTIME.spawn(sender.send_request(message))
            }
        };
        (writer, Exchange(reply))
    }

    /// Leaves without finishing what is under way.
    pub fn hang_up(self, exchange: Option<Exchange>) {
        if let Some(exchange) = exchange {
            exchange.0.abort();
        }
        self.connection.abort();
    }
}

/// A request whose response has not been read.
pub struct Exchange(JoinHandle<hyper::Result<http::Response<Incoming>>>);

impl Exchange {
    /// The whole response, which must end cleanly.
    #[track_caller]
    pub fn reply(self) -> Reply {
        let reply = self.outcome().expect("no reply");
        assert!(!reply.broken, "the reply broke off: {reply:?}");
        reply
    }

    /// As much of the response as arrives.
    #[track_caller]
    pub fn outcome(self) -> hyper::Result<Reply> {
        let (head, body) = block_on("a reply", self.0).unwrap()?.into_parts();
        let mut reader = Reader::new(body);
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: reader.rest(),
            trailers: reader.trailers,
            broken: reader.broken,
        })
    }

    /// The body of a response that must have status 200.
    #[track_caller]
    pub fn stream(self) -> Reader {
        let response = block_on("a reply", self.0).unwrap().expect("no reply");
        assert_eq!(response.status(), 200, "{:?}", response.headers());
        Reader::new(response.into_body())
    }
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub trailers: HeaderMap,
    pub broken: bool,
}

impl Reply {
    pub fn header(&self, name: &str) -> Vec<&str> {
        values(&self.headers, name)
    }

    pub fn text(&self) -> String {
        text(&self.body)
    }

    /// The `error` object of a refusal.
    #[track_caller]
    pub fn error(&self) -> Value {
        let json: Result<Value, _> = serde_json::from_slice(&self.body);
        assert!(json.is_ok(), "not JSON: {self:?}");
        json.unwrap()["error"].take()
    }

    #[track_caller]
    pub fn assert_ok(&self) -> &Self {
        let verdict = (self.status, self.header("keystile-refusal"));
        assert_eq!(verdict, (200, vec![]), "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, code: &str) -> &Self {
        let verdict = (self.status, self.header("keystile-refusal"));
        assert_eq!(verdict, (status, vec![code]), "{self:?}");
        self
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (status, headers, trailers) = (self.status, &self.headers, &self.trailers);
        write!(f, "{status} {headers:?} {:.4000} {trailers:?}", self.text())
    }
}
