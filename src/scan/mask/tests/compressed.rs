//! Tests of masking compressed responses.

use std::io::Write;

use flate2::write::{DeflateEncoder, GzDecoder, GzEncoder, ZlibEncoder};
use flate2::{Compression, GzBuilder};
use proptest::prelude::*;

use super::*;

const GZIP: (&str, &str) = ("content-encoding", "gzip");

fn gzip(text: &str) -> Vec<u8> {
    gzip_with(GzBuilder::new(), text)
}

fn gzip_with(header: GzBuilder, text: &str) -> Vec<u8> {
    let mut encoder = header.write(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// `text` in each coding that can be read.
fn encodings(text: &str) -> [(&'static str, Vec<u8>); 4] {
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::fast());
    let mut bare = DeflateEncoder::new(Vec::new(), Compression::fast());
    zlib.write_all(text.as_bytes()).unwrap();
    bare.write_all(text.as_bytes()).unwrap();
    let (first, second) = text.split_at(text.len() / 2);
    let named = GzBuilder::new().filename("name");
    let fields = named.comment("note").extra([1, 0, 2]);
    [
        ("gzip", gzip(text)),
        ("gzip", [gzip_with(fields, first), gzip(second)].concat()),
        ("deflate", zlib.finish().unwrap()),
        ("deflate", bare.finish().unwrap()),
    ]
}

async fn fetch<B>(response: Response<B>) -> Result<Response<Bytes>, ScanError>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send,
{
    let (head, body) = mask_key(response).await?.into_parts();
    Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
}

proptest! {
    #![proptest_config(Config { cases: 32, ..seeded() })]

    #[test]
    fn clean_streams_keep_their_bytes(text in "[a-z \n]{0,200}", sizes in prop::collection::vec(1..30usize, 1..4)) {
        for (coding, mut body) in encodings(&text) {
            body.extend(b"trailing");
            let mut flow = TestStream::with_key(&[("content-encoding", coding)]);
            let mut got = flow.send_all(split_by_sizes(&body, &sizes));
            got.extend(flow.end());
            prop_assert_eq!(got, body);
        }
    }

    #[test]
    fn streams_abort_before_any_of_a_secret(text in "[a-z \n]{0,200}", sizes in prop::collection::vec(1..30usize, 1..4)) {
        let mut flow = TestStream::with_key(&[GZIP]);
        let mut client = GzDecoder::new(Vec::new());
        let body = gzip(&format!("{text}{KEY}\n"));
        let result = split_by_sizes(&body, &sizes).iter().try_for_each(|chunk| flow.send(chunk).map(|got| client.write_all(&got).unwrap()));
        client.flush().unwrap();
        prop_assert!(matches!(result, Err(ScanError::Echo)));
        prop_assert!(text.as_bytes().starts_with(client.get_ref()));
        prop_assert_eq!(flow.hits(), 1);
    }
}

#[tokio::test]
async fn a_small_response_is_rewritten_only_on_a_hit() {
    for (coding, body) in encodings(&format!("({KEY})")) {
        let encoding = ("content-encoding", coding);
        let headers = [encoding, ("content-md5", "x"), ("etag", "x")];
        let masked = fetch(response(&headers, full(body))).await.unwrap();
        let expected = response(&[("content-length", "18")], ());
        assert_eq!(masked.headers(), expected.headers());
        assert_eq!(masked.body(), &format!("({STARS})"));
    }
    let clean = response(&[GZIP, ("etag", "x")], full(gzip("clean")));
    let (head, body) = fetch(clean).await.unwrap().into_parts();
    assert_eq!((head.headers.len(), body.to_vec()), (2, gzip("clean")));
}

#[tokio::test(start_paused = true)]
async fn chunked_json_is_rewritten_but_may_also_stream() {
    let headers = [GZIP, ("content-type", "application/json; charset=utf-8")];
    let (origin, body) = pipe();
    for chunk in gzip(KEY).chunks(5) {
        let frame = Frame::data(Bytes::copy_from_slice(chunk));
        origin.send(Ok(frame)).unwrap();
    }
    drop(origin);
    assert_eq!(fetch(response(&headers, body)).await.unwrap().body(), STARS);

    let (origin, body) = pipe();
    origin.send(Ok(Frame::data(gzip("{}").into()))).unwrap();
    let mut response = mask_key(response(&headers, body)).await.unwrap();
    let frame = response.frame().await.unwrap().unwrap();
    assert_eq!(frame.into_data().unwrap(), gzip("{}"));
}

#[test]
fn events_flow_one_by_one() {
    let mut flow = TestStream::with_key(&[GZIP, ("content-type", "text/event-stream")]);
    let mut origin = GzEncoder::new(Vec::new(), Compression::fast());
    let mut client = GzDecoder::new(Vec::new());
    for (writes, arrives) in [
        (["a\n\n", "b\n\n"], "a\n\nb\n\n"),
        (["c\n\n", "sk-live"], "c\n\n"),
    ] {
        for text in writes {
            origin.write_all(text.as_bytes()).unwrap();
            origin.flush().unwrap();
        }
        let got = flow.send(std::mem::take(origin.get_mut())).unwrap();
        client.write_all(&got).unwrap();
        client.flush().unwrap();
        assert_eq!(std::mem::take(client.get_mut()), arrives.as_bytes());
    }
}

#[test]
fn gzip_header_fields_and_trailing_bytes_are_searched() {
    let named = gzip_with(GzBuilder::new().filename(KEY), "x");
    for body in [named, [gzip("x\n"), KEY.into()].concat()] {
        let mut flow = TestStream::with_key(&[GZIP]);
        let mut got = Vec::new();
        let send = |byte| flow.send([byte]).map(|more| got.extend(more));
        let result = body.into_iter().try_for_each(send);
        assert!(matches!(result, Err(ScanError::Echo)));
        assert!(!String::from_utf8_lossy(&got).contains("sk"));
    }
}

#[tokio::test]
async fn a_bomb_yields_and_is_searched_to_its_end() {
    let bomb = [gzip(&"\n".repeat(1 << 20)).repeat(4), gzip(KEY)].concat();
    let mut response = Box::pin(fetch(response(&[GZIP], full(bomb))));
    assert!(response.as_mut().now_or_never().is_none());
    assert!(matches!(response.await, Err(ScanError::Echo)));
}

#[tokio::test]
async fn unreadable_bodies_are_refused_unless_empty() {
    for header in [
        ("content-encoding", "br"),
        ("content-encoding", "gzip, gzip"),
        ("transfer-encoding", "gzip, chunked"),
        GZIP,
    ] {
        let fetched = fetch(response(&[header], full("data"))).await;
        assert!(matches!(fetched, Err(ScanError::Unreadable(_))));
        assert!(fetch(response(&[header], full(""))).await.is_ok());
        let (_, ends_later) = pipe();
        assert!(fetch(response(&[header], ends_later)).await.is_ok());
    }
    for (range, readable) in [("bytes 0-20/99", true), ("bytes 9-29/99", false)] {
        let mut response = response(&[GZIP, ("content-range", range)], full(gzip("x")));
        *response.status_mut() = http::StatusCode::PARTIAL_CONTENT;
        assert_eq!(fetch(response).await.is_ok(), readable);
    }
}
