//! Tests of masking compressed responses.

use std::io::Write;

use flate2::write::{DeflateEncoder, ZlibEncoder};
use flate2::{Compression, GzBuilder};
use proptest::prelude::*;

use super::*;
use crate::protocols::testing::{drain, frames};
use crate::scan::inflate::encoders::{CODINGS, brotli, grpc_message, zstd};
use crate::scan::inflate::{ContentCoding, DecoderMemory, Inflater};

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
fn encodings(text: &str) -> [(&'static str, Vec<u8>); 7] {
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
        (
            "br",
            brotli(&[first.as_bytes(), second.as_bytes()]).concat(),
        ),
        ("zstd", zstd(&[text.as_bytes()]).concat()),
        (
            "zstd",
            [first, second]
                .map(|half| zstd(&[half.as_bytes()]).concat())
                .concat(),
        ),
    ]
}

/// What a client can read from the start of a stream.
fn inflated(coding: &str, wire: &[u8]) -> Vec<u8> {
    let (coding, mut text) = (ContentCoding::named(coding.as_bytes()).unwrap(), Vec::new());
    let take = |piece: &[u8]| {
        text.extend(piece);
        Ok::<_, ScanError>(())
    };
    Inflater::new(coding, DecoderMemory::default())
        .inflate_all(wire, take)
        .unwrap();
    text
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
            if coding != "zstd" {
                body.extend(b"trailing");
            }
            let mut flow = TestStream::with_key(&[("content-encoding", coding)]);
            let mut got = flow.send_all(split_by_sizes(&body, &sizes));
            got.extend(flow.end());
            prop_assert_eq!(got, body);
        }
    }

    #[test]
    fn streams_abort_before_any_of_a_secret(text in "[a-z \n]{0,200}", sizes in prop::collection::vec(1..30usize, 1..4)) {
        for (coding, compress) in CODINGS {
            let (mut flow, mut got) = (TestStream::with_key(&[("content-encoding", coding)]), Vec::new());
            let body = compress(&Vec::from_iter(format!("{text}{KEY}\n").as_bytes().chunks(70))).concat();
            let result = split_by_sizes(&body, &sizes).iter().try_for_each(|chunk| flow.send(chunk).map(|more| got.extend(more)));
            prop_assert!(matches!(result, Err(ScanError::Echo)));
            prop_assert!(text.as_bytes().starts_with(&inflated(coding, &got)));
            prop_assert_eq!(flow.hits(), 1);
        }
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
    let long = "data: abc\n".repeat(30) + "\n";
    for (coding, compress) in CODINGS {
        let headers = [
            ("content-encoding", coding),
            ("content-type", "text/event-stream"),
        ];
        let mut flow = TestStream::with_key(&headers);
        let wire = compress(&[b"a\n\n", long.as_bytes(), b"c\n\n", b"sk-live"]);
        let mut got = flow.send(wire[..2].concat()).unwrap();
        assert_eq!(inflated(coding, &got), format!("a\n\n{long}").as_bytes());
        got.extend(flow.send(wire[2..4].concat()).unwrap());
        assert_eq!(
            inflated(coding, &got),
            format!("a\n\n{long}c\n\n").as_bytes()
        );
    }
}

#[test]
fn header_fields_metadata_and_trailing_bytes_are_searched() {
    let key = KEY.as_bytes();
    for (coding, body) in [
        ("gzip", gzip_with(GzBuilder::new().filename(KEY), "x")),
        ("gzip", [&gzip("x\n")[..], key].concat()),
        ("br", [&brotli(&[b"x\n"]).concat()[..], key].concat()),
        ("br", [&b"\xac\x07"[..], key, b"\x03"].concat()),
        ("zstd", [&b"\x50\x2a\x4d\x18\x10\0\0\0"[..], key].concat()),
    ] {
        let mut flow = TestStream::with_key(&[("content-encoding", coding)]);
        let mut got = Vec::new();
        let send = |byte| flow.send([byte]).map(|more| got.extend(more));
        let result = body.into_iter().try_for_each(send);
        assert!(
            matches!(result, Err(ScanError::Echo)),
            "{coding} {result:?}"
        );
        assert!(!String::from_utf8_lossy(&got).contains("sk"));
    }
}

/// Its literals could be read from it, though no decoder gives any output yet.
#[test]
fn an_unfinished_zstd_block_is_never_sent() {
    let wire = zstd(&[b"one\n", "two\n".repeat(99).as_bytes()]);
    let mut flow = TestStream::with_key(&[("content-encoding", "zstd")]);
    let cut = [&wire[0][..], &wire[1][..wire[1].len() - 1]].concat();
    let got = flow.send_all(cut.chunks(1));
    assert!(got.starts_with(&wire[0]) && got.len() <= wire[0].len() + 3);
    flow.origin = None;
    assert!(matches!(flow.read(), Err(ScanError::Unreadable(_))));
}

#[test]
fn compressed_grpc_messages_are_decoded_however_they_are_cut() {
    let long = "x".repeat(40_000);
    let texts = [(1, "a"), (0, ""), (1, ""), (0, "b"), (0x81, &long)];
    let plain = texts.map(|(flags, text)| grpc_message(flags & 0x80, text.as_bytes()));
    for (name, compress) in CODINGS {
        let wire = texts.map(|(flags, text)| match flags {
            0 => grpc_message(flags, text.as_bytes()),
            _ => grpc_message(flags, &compress(&[text.as_bytes()]).concat()),
        });
        let (wire, coding) = (
            wire.concat(),
            ContentCoding::named(name.as_bytes()).unwrap(),
        );
        let decode = |wire: &[u8], size| {
            drain(DecodedMessages::new(
                frames(wire.chunks(size)),
                coding,
                DecoderMemory::default(),
            ))
        };
        for size in [3, 1 << 20] {
            let (got, error) = decode(&wire, size);
            assert!(got == plain.concat() && error.is_none(), "{name} {error:?}");
        }
        let (got, error) = decode(&wire[..wire.len() - 1], 99);
        assert!(got == plain[..4].concat() && error.is_some(), "{name}");
    }
}

#[tokio::test]
async fn a_bomb_yields_and_is_searched_to_its_end() {
    let lines = "\n".repeat(1 << 20);
    // In two blocks, or zstd would store it as it is, where it is found at once.
    let (start, end) = KEY.as_bytes().split_at(KEY.len() / 2);
    for (coding, bomb) in [
        ("gzip", [gzip(&lines).repeat(4), gzip(KEY)].concat()),
        (
            "zstd",
            zstd(&[lines.repeat(4).as_bytes(), start, end]).concat(),
        ),
    ] {
        let mut response = Box::pin(fetch(response(&[("content-encoding", coding)], full(bomb))));
        assert!(response.as_mut().now_or_never().is_none());
        assert!(matches!(response.await, Err(ScanError::Echo)));
    }
}

#[tokio::test]
async fn a_label_for_no_compression_is_searched_as_it_is() {
    for label in [
        "none",
        "UTF-8",
        "charset=\"iso-8859-1\"",
        "binary, aws-chunked",
        "text/plain",
    ] {
        let masked = fetch(response(&[("content-encoding", label)], full(KEY))).await;
        assert_eq!(masked.unwrap().body(), STARS, "{label}");
    }
    let stored = response(&[("content-encoding", "gzip,aws-chunked")], full(gzip(KEY)));
    assert_eq!(fetch(stored).await.unwrap().body(), STARS);
}

#[tokio::test]
async fn unreadable_bodies_are_refused_unless_empty() {
    for header in [
        ("content-encoding", "xz"),
        ("content-encoding", "gzip, gzip"),
        ("transfer-encoding", "gzip, chunked"),
        GZIP,
    ] {
        let fetched = fetch(response(&[header], full("data"))).await;
        assert!(matches!(
            fetched,
            Err(ScanError::Unreadable(_) | ScanError::UnknownCoding(_))
        ));
        assert!(fetch(response(&[header], full(""))).await.is_ok());
        let (_, ends_later) = pipe();
        assert!(fetch(response(&[header], ends_later)).await.is_ok());
    }
}

#[tokio::test]
async fn a_range_passes_unsearched_only_if_it_was_asked_for() {
    let text = "some text\n".repeat(99);
    for (coding, compress) in CODINGS {
        let wire = compress(&[text.as_bytes()]).concat();
        let whole = format!("bytes 0-{}/{}", wire.len() - 1, wire.len());
        for (range, part, is_unsearched) in [
            (whole.as_str(), &wire[..], false),
            ("bytes 0-19/9999", &wire[..20], coding == "zstd"),
            ("bytes 9-19/9999", &wire[9..20], true),
            // Several ranges have their headers in the body.
            ("", &b"--boundary"[..], true),
        ] {
            for asked_for_range in [true, false] {
                let headers = [("content-encoding", coding), ("content-range", range)];
                let mut response = response(&headers, full(part.to_vec()));
                *response.status_mut() = http::StatusCode::PARTIAL_CONTENT;
                let decoding = ResponseDecoding {
                    asked_for_range,
                    ..ResponseDecoding::default()
                };
                let masked = masker(&[KEY])
                    .response(response, Arc::default(), decoding)
                    .await;
                assert_eq!(masked.is_ok(), asked_for_range || !is_unsearched);
                let Ok(masked) = masked else { continue };
                assert_eq!(
                    masked.extensions().get::<UnsearchedRange>().is_some(),
                    is_unsearched
                );
                assert_eq!(masked.collect().await.unwrap().to_bytes(), part);
            }
        }
    }
}
