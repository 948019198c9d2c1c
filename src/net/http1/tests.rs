//! Tests the client and the server against scripted peers, and compares them with hyper.

#![expect(clippy::disallowed_methods, reason = "tests the server itself")]

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::coop::unconstrained;

use super::*;
use crate::common::Body as BoxedBody;
use crate::net::stream::BoxedStream;

const MAX_HEAD: usize = 1024;

/// A request's method and target, and its body.
type SeenRequest = (String, Bytes);

/// A peer that sends `bytes`, at most `piece` at a time, and half-closes. Its task returns its
/// input.
fn peer(bytes: &[u8], piece: usize) -> (BoxedStream, tokio::task::JoinHandle<String>) {
    let ((reader, mut to), (mut from, writer)) = (duplex(piece), duplex(1 << 16));
    let ours = Box::new(tokio::io::join(reader, writer));
    let bytes = bytes.to_vec();
    tokio::spawn(async move {
        to.write_all(&bytes).await?;
        to.shutdown().await
    });
    let got = tokio::spawn(async move {
        let mut got = String::new();
        from.read_to_string(&mut got).await.unwrap();
        got
    });
    (ours, got)
}

/// A connection whose peer has sent `bytes` and stays open. `room` is the size of its buffers.
async fn open_peer(bytes: &str, room: usize) -> (BoxedStream, DuplexStream) {
    let (ours, mut theirs) = duplex(room);
    theirs.write_all(bytes.as_bytes()).await.unwrap();
    (Box::new(ours), theirs)
}

/// Sends `GET /` with this body, and drops the response once its status is known.
async fn send(stream: BoxedStream, body: BoxedBody) -> (Http1Client, u16) {
    let mut client = Http1Client::new(stream, MAX_HEAD);
    let head = Request::new(()).into_parts().0;
    let response = client
        .send(&head, &HeaderValue::from_static("a"), body, &drop)
        .await;
    (client, response.unwrap().status().as_u16())
}

async fn next(server: &mut Http1Server) -> Result<Request<IncomingBody>, Http1Error> {
    poll_fn(|cx| server.poll_request(cx)).await
}

fn whole(text: &'static str) -> BoxedBody {
    BoxedBody::new(Full::from(text).map_err(Into::into))
}

fn streamed(frames: Vec<Result<Frame<Bytes>, BoxError>>) -> BoxedBody {
    BoxedBody::new(StreamBody::new(stream::iter(frames)))
}

fn data(text: &'static str) -> Result<Frame<Bytes>, BoxError> {
    Ok(Frame::data(text.into()))
}

/// The complete requests that our server parses from `bytes`, and why it stopped.
async fn we_read(bytes: &[u8], piece: usize) -> (Vec<SeenRequest>, String) {
    let mut server = Http1Server::new(peer(bytes, piece).0, MAX_HEAD);
    let mut all = Vec::new();
    loop {
        let (head, body) = match next(&mut server).await {
            Ok(request) => request.into_parts(),
            Err(error) => return (all, error.to_string()),
        };
        match body.collect().await {
            Ok(body) => all.push((format!("{} {}", head.method, head.uri), body.to_bytes())),
            Err(error) => return (all, error.to_string()),
        }
        if unconstrained(server.send_response(Response::new(whole("")), false)).await != Some(true)
        {
            return (all, "it was the last".into());
        }
    }
}

async fn hyper_reads(bytes: &[u8]) -> Vec<SeenRequest> {
    let all = Arc::new(Mutex::new(Vec::new()));
    let answer = service_fn(|request: Request<hyper::body::Incoming>| {
        let (all, (head, body)) = (all.clone(), request.into_parts());
        async move {
            if let Ok(body) = body.collect().await {
                let line = format!("{} {}", head.method, head.uri);
                all.lock().push((line, body.to_bytes()));
            }
            Ok::<_, Infallible>(Response::new(String::new()))
        }
    });
    let _ = hyper::server::conn::http1::Builder::new()
        .half_close(true)
        .serve_connection(TokioIo::new(peer(bytes, 1 << 16).0), answer)
        .await;
    all.lock().clone()
}

/// The bytes that a client receives for `response`, and the result of `send_response`.
async fn answered(request: &str, response: Response<BoxedBody>) -> (String, Option<bool>) {
    let (ours, mut theirs) = open_peer(request, 1 << 16).await;
    let mut server = Http1Server::new(ours, MAX_HEAD);
    drop(next(&mut server).await.unwrap());
    let persists = server.send_response(response, false).await;
    drop(server);
    let mut got = String::new();
    theirs.read_to_string(&mut got).await.unwrap();
    let lines = got
        .split_inclusive('\n')
        .filter(|line| !line.starts_with("Date: "));
    (lines.collect(), persists)
}

/// The body that we read from an origin that sends `response` and then closes.
async fn fetched(method: &str, response: &str, piece: usize) -> Result<Bytes, BoxError> {
    let mut client = Http1Client::new(peer(response.as_bytes(), piece).0, MAX_HEAD);
    let mut head = Request::new(()).into_parts().0;
    head.method = method.parse().unwrap();
    let host = HeaderValue::from_static("a");
    let response = client.send(&head, &host, whole(""), &drop).await?;
    let body = response.collect().await?;
    Ok(body.to_bytes())
}

fn message() -> impl Strategy<Value = String> {
    const LINES: &[&str] = &[
        "GET /a HTTP/1.1\r\n",
        "POST /b?c HTTP/1.1\r\n",
        "\r\nPUT /d HTTP/1.1\n",
        "POST /e HTTP/1.0\r\n",
    ];
    const FIELDS: &[&str] = &[
        "Host: a\r\n",
        "Content-Length: 3\r\n",
        "Content-Length: 3\r\n",
        "content-length: 0\r\n",
        "Content-Length: +3\r\n",
        "Content-Length : 3\r\n",
        "Transfer-Encoding: chunked\r\n",
        "Transfer-Encoding: chunked\r\n",
        "Transfer-Encoding:\tChunked\r\n",
        "Transfer-Encoding: chunked, x\r\n",
        " folded\r\n",
        "Connection: close\r\n",
        "Connection: keep-alive\r\n",
        "X: a\rb\r\n",
    ];
    const BODIES: &[&str] = &[
        "",
        "",
        "abc",
        "0\r\n\r\n",
        "3\r\nabc\r\n0\r\n\r\n",
        "1;x=y\r\na\r\n02 \r\nbc\r\n0\r\nT: v\r\n\r\n",
        "3\nabc\r\n0\r\n\r\n",
        "3\r\nabc\n0\r\n\r\n",
        "2\r\nabc\r\n0\r\n\r\n",
        "\r\n\r\n",
        "0x3\r\nabc\r\n0\r\n\r\n",
        "3;\nx\r\nabc\r\n0\r\n\r\n",
    ];
    const CHUNKED: &str = "Transfer-Encoding: chunked\r\n";
    // Headers and a body that are drawn apart seldom agree, so some are drawn as pairs.
    const FRAMED: &[(&str, &str)] = &[
        ("Content-Length: 3\r\n", "abc"),
        (CHUNKED, "3\r\nabc\r\n0\r\n\r\n"),
        (CHUNKED, "1;x=y\r\na\r\n02 \r\nbc\r\n0\r\nT: v\r\n\r\n"),
    ];
    let apart = select(BODIES).prop_map(|body| ("", body));
    let content = prop_oneof![3 => apart, 1 => select(FRAMED)];
    (select(LINES), vec(select(FIELDS), 0..3), content).prop_map(
        |(line, fields, (framing, body))| format!("{line}{}{framing}\r\n{body}", fields.concat()),
    )
}

#[test]
fn what_we_read_hyper_reads_alike_however_it_is_split() {
    let config = Config {
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::with_cases(2000)
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let with_bodies = std::cell::Cell::new(0);
    proptest!(config, |(messages in vec(message(), 1..4), piece in 1..40_usize)| {
        let bytes = messages.concat().into_bytes();
        let (ours, _) = runtime.block_on(we_read(&bytes, 1 << 16));
        prop_assert_eq!(&runtime.block_on(we_read(&bytes, piece)).0, &ours);
        let theirs = runtime.block_on(hyper_reads(&bytes));
        prop_assert!(theirs.starts_with(&ours), "{theirs:?} against our {ours:?}");
        with_bodies.set(with_bodies.get() + ours.iter().filter(|read| !read.1.is_empty()).count());
    });
    assert!(with_bodies.get() > 200, "only {with_bodies:?} had a body");
}

#[tokio::test]
async fn doubtful_framing_is_refused_with_its_cause() {
    let chunked = |body: &str| format!("Transfer-Encoding: chunked\r\n\r\n{body}");
    for (rest, cause) in [
        (
            "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab".into(),
            "one whole number",
        ),
        ("Content-Length: +1\r\n\r\na".into(), "one whole number"),
        ("Content-Length:\r\n\r\n".into(), "one whole number"),
        (
            "Content-Length: 18446744073709551616\r\n\r\n".into(),
            "one whole number",
        ),
        ("Content-Length: 2\r\n\r\na".into(), "closed before"),
        (
            "Transfer-Encoding: gzip, chunked\r\n\r\n".into(),
            "other than chunked",
        ),
        (
            format!("Transfer-Encoding: chunked\r\n{}", chunked("")),
            "other than chunked",
        ),
        (format!("X: {}\r\n\r\n", "x".repeat(MAX_HEAD)), "too large"),
        ("X:\r\n".repeat(MAX_HEAD) + "\r\n", "too large"),
        (chunked("\r\n\r\n"), "size is malformed"),
        (chunked("1\na\r\n0\r\n\r\n"), "size is malformed"),
        (chunked("1;\rx\r\na\r\n0\r\n\r\n"), "size is malformed"),
        (chunked("10000000000000000\r\n"), "size is malformed"),
        (chunked("1\r\nab\r\n0\r\n\r\n"), "longer than it said"),
        (chunked("1\r\na\r\n"), "closed before"),
        (chunked(&format!("1;{}", "x".repeat(5000))), "too large"),
        (
            chunked(&format!("0\r\nT: {}", "x".repeat(20_000))),
            "too large",
        ),
    ] {
        for piece in [1, 1 << 16] {
            let request = format!("POST / HTTP/1.1\r\n{rest}");
            let (read, why) = we_read(request.as_bytes(), piece).await;
            assert!(read.is_empty() && why.contains(cause), "{rest:?}: {why}");
        }
    }
}

#[tokio::test]
async fn nothing_is_read_behind_a_request_with_two_framings() {
    let requests = "POST /a HTTP/1.1\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n\
                    1\r\nx\r\n0\r\n\r\nGET /b HTTP/1.1\r\n\r\n";
    let (read, _) = we_read(requests.as_bytes(), 1 << 16).await;
    assert_eq!(read, [("POST /a".into(), "x".into())]);
}

#[tokio::test]
async fn an_unwanted_body_is_never_taken_for_a_request() {
    let inner = "GET /inner HTTP/1.1\r\n\r\n";
    let head = format!("POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n", inner.len());
    let (ours, mut theirs) = open_peer(&head, 1 << 16).await;
    let mut server = Http1Server::new(ours, MAX_HEAD);
    drop(next(&mut server).await.unwrap());
    let persists = server
        .send_response(Response::new(whole("no")), false)
        .await;
    assert_eq!(persists, Some(true));
    let rest = format!("{inner}GET /next#x HTTP/1.1\r\n\r\n");
    theirs.write_all(rest.as_bytes()).await.unwrap();
    let request = next(&mut server).await.unwrap();
    assert_eq!(request.uri(), "/next");
    assert!(request.extensions().get::<UriFragment>().is_some());

    for framing in [
        "Transfer-Encoding: chunked",
        "Content-Length: 65537",
        "Content-Length: 1\r\nExpect: 100-continue",
    ] {
        let request = format!("POST / HTTP/1.1\r\n{framing}\r\n\r\n");
        let got = answered(&request, Response::new(whole(""))).await;
        let closing = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
        assert_eq!(got, (closing.into(), Some(false)), "{framing}");
    }
}

#[tokio::test]
async fn a_response_is_framed_for_the_request_that_it_answers() {
    let trailers = [("x-sum", "1"), ("x-unannounced", "2"), ("set-cookie", "3")];
    let trailers: HeaderMap = (trailers.iter())
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect();
    let head = "200 OK\r\nTrailer: x-sum, set-cookie\r\n";
    for (request, expected, persists) in [
        (
            "GET / HTTP/1.1\r\n",
            "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n",
            true,
        ),
        (
            "GET / HTTP/1.1\r\nTE: trailers\r\n",
            "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nX-Sum: 1\r\n\r\n",
            true,
        ),
        (
            "GET / HTTP/1.0\r\nConnection: keep-alive\r\n",
            "Connection: close\r\n\r\nab",
            false,
        ),
        ("HEAD / HTTP/1.1\r\n", "\r\n", true),
        ("CONNECT a:1 HTTP/1.1\r\n", "\r\n", true),
    ] {
        let body = streamed(vec![
            data(""),
            data("ab"),
            Ok(Frame::trailers(trailers.clone())),
        ]);
        let response = Response::builder().header("trailer", "x-sum, set-cookie");
        let got = answered(&format!("{request}\r\n"), response.body(body).unwrap()).await;
        let minor = u8::from(!request.contains("1.0"));
        assert_eq!(
            got,
            (format!("HTTP/1.{minor} {head}{expected}"), Some(persists))
        );
    }
}

#[tokio::test]
async fn a_body_that_fails_or_misstates_its_length_is_left_unfinished() {
    for (length, frames, end) in [
        (None, vec![data("ab"), Err("broke".into())], "2\r\nab\r\n"),
        (Some(3), vec![data("ab")], "3\r\n\r\nab"),
        (Some(3), vec![data("ab"), data("cd")], "3\r\n\r\nab"),
    ] {
        let mut response = Response::new(streamed(frames));
        let length = length.map(|length| (http::header::CONTENT_LENGTH, HeaderValue::from(length)));
        response.headers_mut().extend(length);
        let (got, persists) = answered("GET / HTTP/1.1\r\n\r\n", response).await;
        assert!(got.ends_with(end) && persists.is_none(), "{got:?}");
    }
}

#[tokio::test]
async fn a_request_is_forwarded_in_its_own_header_case_with_our_host_and_framing() {
    let sent = "PUT /a?b HTTP/1.1\r\nx-key: old\r\nhost: theirs\r\nETag: 1\r\nX-Plain: 2\r\n\
                Content-Length: 2, 2\r\n\r\nab";
    let mut server = Http1Server::new(peer(sent.as_bytes(), 1 << 16).0, MAX_HEAD);
    let (mut head, _) = next(&mut server).await.unwrap().into_parts();
    HeaderCase::force(&mut head.extensions, "X-KEY");
    let (origin, got) = peer(b"HTTP/1.1 204 No Content\r\n\r\n", 1 << 16);
    let mut client = Http1Client::new(origin, MAX_HEAD);
    let host = HeaderValue::from_static("ours");
    let body = streamed(vec![data("abc")]);
    client.send(&head, &host, body, &drop).await.unwrap();
    drop(client);
    assert_eq!(
        got.await.unwrap(),
        "PUT /a?b HTTP/1.1\r\nhost: ours\r\nX-KEY: old\r\nETag: 1\r\nX-Plain: 2\r\n\
         Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n"
    );
}

#[tokio::test]
async fn a_response_ends_where_its_head_says() {
    for (method, response, body) in [
        ("GET", "200 OK\r\n\r\nall", Some("all")),
        (
            "GET",
            "103 Early\r\n\r\nHTTP/1.1 200\r\nContent-Length: 1\r\n\r\nab",
            Some("a"),
        ),
        ("GET", "304 Same\r\nContent-Length: 2\r\n\r\nab", Some("")),
        (
            "HEAD",
            "200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
            Some(""),
        ),
        ("GET", "200 OK\r\nContent-Length: 3\r\n\r\nab", None),
        (
            "GET",
            "200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n",
            None,
        ),
        ("GET", "200 OK\r\nTransfer-Encoding: gzip\r\n\r\nab", None),
    ] {
        for piece in [1, 1 << 16] {
            let got = fetched(method, &format!("HTTP/1.1 {response}"), piece).await;
            assert_eq!(got.ok(), body.map(Bytes::from), "{response:?}");
        }
    }
}

#[tokio::test]
async fn only_a_finished_and_silent_connection_is_used_again() {
    for (response, later, usable) in [
        ("1.1 200 OK\r\nContent-Length: 1\r\n\r\na", "", true),
        (
            "1.1 200 OK\r\nContent-Length: 1\r\n\r\na",
            "HTTP/1.1 408 Late\r\n\r\n",
            false,
        ),
        ("1.1 200 OK\r\nContent-Length: 1\r\n\r\nab", "", false),
        ("1.1 200 OK\r\nContent-Length: 2\r\n\r\na", "", false),
        (
            "1.1 200 OK\r\nContent-Length: 0\r\nConnection: x, close\r\n\r\n",
            "",
            false,
        ),
        ("1.0 200 OK\r\nContent-Length: 0\r\n\r\n", "", false),
    ] {
        let (ours, mut origin) = open_peer(&format!("HTTP/{response}"), 1 << 16).await;
        let (client, _) = send(ours, whole("")).await;
        origin.write_all(later.as_bytes()).await.unwrap();
        assert_eq!(client.is_usable(), usable, "{response:?} then {later:?}");
    }
}

#[tokio::test]
async fn an_upload_goes_on_after_an_early_response() {
    let accepted = "HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n";
    let (ours, mut origin) = open_peer(accepted, 64).await;
    let body = BoxedBody::new(Full::from(vec![b'x'; 20_000]).map_err(Into::into));
    let (client, status) = send(ours, body).await;
    assert_eq!(status, 202);
    assert!(!client.is_idle());
    drop(client);
    let mut got = String::new();
    origin.read_to_string(&mut got).await.unwrap();
    assert_eq!(got.matches('x').count(), 20_000);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_the_origin_stops_reading_after_its_response_is_ended() {
    for status in [200, 413] {
        let response = format!("HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n");
        let (ours, _origin) = open_peer(&response, 64).await;
        let (held, dropped) = tokio::sync::oneshot::channel::<()>();
        let body = Full::from(vec![b'x'; 20_000]).map_err(move |never| {
            let _ = &held;
            BoxError::from(never)
        });
        let endless =
            stream::StreamExt::chain(http_body_util::BodyStream::new(body), stream::pending());
        drop(send(ours, BoxedBody::new(StreamBody::new(endless))).await);
        let ended = tokio::time::timeout(std::time::Duration::from_secs(60), dropped);
        assert!(ended.await.is_ok(), "{status}");
    }
}

#[tokio::test]
async fn a_url_with_a_query_and_no_path_is_sent_with_a_slash() {
    let (origin, got) = peer(b"HTTP/1.1 204 No Content\r\n\r\n", 1 << 16);
    let (head, ()) = Request::get("http://a?b").body(()).unwrap().into_parts();
    let host = HeaderValue::from_static("a");
    Http1Client::new(origin, MAX_HEAD)
        .send(&head, &host, whole(""), &drop)
        .await
        .unwrap();
    assert_eq!(got.await.unwrap(), "GET /?b HTTP/1.1\r\nHost: a\r\n\r\n");
}

#[tokio::test]
async fn a_hang_up_is_seen_behind_a_small_body_that_nobody_has_read() {
    let head = "POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n";
    let (ours, mut theirs) = open_peer(head, 1 << 16).await;
    let mut server = Http1Server::new(ours, MAX_HEAD);
    let _request = next(&mut server).await.unwrap();
    theirs.write_all(b"ab").await.unwrap();
    drop(theirs);
    let gone = server
        .unless_disconnected(std::pin::pin!(std::future::pending::<()>()))
        .now_or_never();
    assert_eq!(gone, Some(None));
}
