//! Compares our HTTP/1 with hyper's. Input: `request`, or the method that a response answers; a
//! line of piece sizes; then the peer's bytes.
//!
//! Either parser may refuse what the other accepts, but what both accept must parse alike. And
//! hyper must parse what we forward as exactly the message that we read, or as none if that was
//! broken.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;

use bytes::Bytes;
use futures_util::stream;
use http::header::{CONNECTION, CONTENT_LENGTH, DATE, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::coop::unconstrained;
use tokio_util::io::StreamReader;

use super::input::{block_on, body, drain, line, pieces};
use crate::net::http1::{Http1Client, Http1Server, IncomingBody};
use crate::net::stream::BoxedStream;

const MAX_HEAD: usize = 4096;
/// More than is ever written, so that no write waits.
const ROOM: usize = 1 << 24;

#[derive(Debug, PartialEq)]
struct Message {
    /// The method and target, or the status.
    start: String,
    headers: HeaderMap,
    body: Vec<u8>,
}

pub fn http1(mut input: &[u8]) -> Option<()> {
    let (kind, sizes) = (line(&mut input)?, line(&mut input)?);
    // The fields that we add must not take a head past hyper's limit.
    if input.iter().filter(|&&byte| byte == b'\n').count() > 90 {
        return None;
    }
    block_on(unconstrained(async {
        match kind {
            b"request" => requests(input, sizes).await,
            b"GET" => check_response(Method::GET, input, sizes).await,
            b"HEAD" => check_response(Method::HEAD, input, sizes).await,
            _ => None,
        }
    }))
}

async fn requests(bytes: &[u8], sizes: &[u8]) -> Option<()> {
    let mut ours = Vec::new();
    serve(bytes, b"", async |it| ours.extend(request(it).await)).await;

    // We end a line of trailers at a bare LF, as RFC 9112 §2.2 allows, and hyper does not.
    let has_bare_lf = bytes.windows(2).any(|it| it[0] != b'\r' && it[1] == b'\n');
    let theirs = hyper_serves(bytes).await;
    let compared = if has_bare_lf { 1 } else { usize::MAX };
    for (ours, theirs) in ours.iter().zip(&theirs).take(compared) {
        assert_eq!(ours, theirs);
    }

    let mut passed_on = Vec::new();
    serve(bytes, sizes, async |it| {
        if !is_forwardable(&it) {
            return drop(drain(it.into_body()).await);
        }
        let ((head, body), (stream, written)) = (it.into_parts(), peer(b"", b""));
        let host = HeaderValue::from_static("a.test");
        let _ = Http1Client::new(stream, MAX_HEAD)
            .send(&head, &host, body, &drop)
            .await;
        passed_on.extend(hyper_serves(&all(written).await).await);
    })
    .await;
    assert_eq!(passed_on, ours);
    ours.first().map(drop)
}

async fn check_response(method: Method, bytes: &[u8], sizes: &[u8]) -> Option<()> {
    let fetch = async |sizes| {
        let mut head = Request::new(()).into_parts().0;
        head.method = method.clone();
        let (stream, _written) = peer(bytes, sizes);
        let (mut client, host) = (Http1Client::new(stream, MAX_HEAD), HeaderValue::from(0));
        let response = client.send(&head, &host, body(Vec::new()), &drop).await;
        response.ok().filter(|it| !it.status().is_informational())
    };
    let (whole, cut) = (fetch(b"").await, fetch(sizes).await);
    assert_eq!(whole.is_some(), cut.is_some());
    let ours = response(whole?).await;
    // Like a browser, we ignore a transfer coding such as `identity`. hyper reads to the end.
    let text = String::from_utf8_lossy(bytes).to_ascii_lowercase();
    let mut codings = text
        .lines()
        .filter_map(|it| it.strip_prefix("transfer-encoding:"));
    let is_comparable = codings.all(|coding| coding.trim() == "chunked");
    let theirs = hyper_fetches(&method, bytes)
        .await
        .filter(|_| is_comparable);
    if let Some((ours, theirs)) = ours.as_ref().zip(theirs) {
        assert_eq!(*ours, theirs);
    }

    let (stream, written) = peer(format!("{method} / HTTP/1.1\r\n\r\n").as_bytes(), b"");
    let mut server = Http1Server::new(stream, MAX_HEAD);
    poll_fn(|cx| server.poll_request(cx)).await.unwrap();
    server.send_response(cut?, false).await;
    drop(server);
    assert_eq!(hyper_fetches(&method, &all(written).await).await, ours);
    ours.map(drop)
}

async fn serve(bytes: &[u8], sizes: &[u8], mut take: impl AsyncFnMut(Request<IncomingBody>)) {
    let (stream, _written) = peer(bytes, sizes);
    let mut server = Http1Server::new(stream, MAX_HEAD);
    while let Ok(request) = poll_fn(|cx| server.poll_request(cx)).await {
        take(request).await;
        let response = not_found(body(Vec::new()));
        if server.send_response(response, false).await != Some(true) {
            break;
        }
    }
}

async fn hyper_serves(bytes: &[u8]) -> Vec<Message> {
    let (read, (stream, _written)) = (Mutex::new(Vec::new()), peer(bytes, b""));
    let answer = service_fn(async |it| {
        let message = request(it).await;
        read.lock().extend(message);
        Ok::<_, Infallible>(not_found(String::new()))
    });
    let _ = hyper::server::conn::http1::Builder::new()
        .half_close(true)
        .serve_connection(TokioIo::new(stream), answer)
        .await;
    read.into_inner()
}

async fn hyper_fetches(method: &Method, bytes: &[u8]) -> Option<Message> {
    let (stream, mut origin) = duplex(ROOM);
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.unwrap();
    let request = Request::builder().method(method).body(String::new());
    let fetch = async move { response(sender.send_request(request.unwrap()).await.ok()?).await };
    let answer = async {
        origin.read_u8().await?;
        origin.write_all(bytes).await?;
        origin.shutdown().await
    };
    tokio::join!(fetch, connection, answer).0
}

/// The gateway forwards only origin-form requests.
fn is_forwardable<B>(request: &Request<B>) -> bool {
    let target = request.uri().path_and_query();
    request.method() != Method::CONNECT && target.is_some_and(|it| it.as_str().starts_with('/'))
}

async fn request(it: Request<impl http_body::Body<Data = Bytes> + Unpin>) -> Option<Message> {
    let (is_kept, (head, body)) = (is_forwardable(&it), it.into_parts());
    let start = format!("{} {:?}", head.method, head.uri.path_and_query());
    message(start, head.headers, body).await.filter(|_| is_kept)
}

async fn response(it: Response<impl http_body::Body<Data = Bytes> + Unpin>) -> Option<Message> {
    let (head, body) = it.into_parts();
    message(head.status.to_string(), head.headers, body).await
}

/// Without the fields that each hop writes for itself.
async fn message(
    start: String,
    mut headers: HeaderMap,
    body: impl http_body::Body<Data = Bytes> + Unpin,
) -> Option<Message> {
    for name in [CONNECTION, CONTENT_LENGTH, DATE, HOST, TRANSFER_ENCODING] {
        headers.remove(name);
    }
    let (body, ended) = drain(body).await;
    ended.then_some(Message {
        start,
        headers,
        body,
    })
}

/// Unlike a 200, it opens no tunnel.
fn not_found<B>(body: B) -> Response<B> {
    let response = Response::builder().status(StatusCode::NOT_FOUND);
    response.body(body).unwrap()
}

/// A stream that yields `bytes` and ends, and a reader for what is written to it.
fn peer(bytes: &[u8], sizes: &[u8]) -> (BoxedStream, DuplexStream) {
    let pieces = pieces(bytes, sizes).into_iter().map(io::Result::Ok);
    let (writer, written) = duplex(ROOM);
    let stream = tokio::io::join(StreamReader::new(stream::iter(pieces)), writer);
    (Box::new(stream), written)
}

async fn all(mut written: DuplexStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    written.read_to_end(&mut bytes).await.unwrap();
    bytes
}
