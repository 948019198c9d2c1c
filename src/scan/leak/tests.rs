//! Tests of the leak guard on headers, bodies and WebSockets.

use std::io::Write;
use std::path::Path;

use arc_swap::ArcSwap;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use flate2::write::ZlibEncoder;
use futures_util::FutureExt;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use proptest::prelude::*;

use super::*;
use crate::common::Secret;
use crate::protocols::testing::{drain, frames, headers, seeded, target};
use crate::scan::inflate::encoders::{CODINGS, grpc_message, zstd};
use crate::scan::inflate::{ContentCoding, DecoderMemory, Inflater};
use crate::scan::mask::SecretPatterns;

type ReportedKinds = Arc<Mutex<Vec<&'static str>>>;

const GZIP: (&str, &str) = ("content-encoding", "gzip");
const PUSH: (&str, &str) = ("content-type", "application/x-git-receive-pack-request");

fn secret() -> String {
    "Gateway/7".repeat(3)
}

fn canary() -> String {
    "Canary-9".repeat(3)
}

fn placeholder() -> String {
    format!("ghp_{}", "keystile".repeat(5))
}

fn keys() -> Vec<(&'static str, String)> {
    let own = vec![("secret", secret()), ("canary", canary())];
    [key_formats::samples(), own].concat()
}

fn leak_check(mode: Mode) -> (LeakCheck, ReportedKinds) {
    let patterns = |value| SecretPatterns::new(&[Secret::new(value)]);
    let masker = |value| Masker::from_iter([Arc::new(ArcSwap::from_pointee(patterns(value)))]);
    let guard = LeakGuard {
        secrets: masker(secret()),
        canaries: masker(canary()),
        placeholders: vec![placeholder()],
    };
    let reported = ReportedKinds::default();
    let sink = reported.clone();
    let report = move |finding: LeakFinding| sink.lock().push(finding.kind());
    (LeakCheck::new(Arc::new(guard), mode, report), reported)
}

fn refusing() -> LeakCheck {
    leak_check(Mode::Refuse).0
}

fn check_body<B>(check: LeakCheck, headers: &HeaderMap, body: B) -> LeakCheckedBody<B>
where
    B: http_body::Body<Data = Bytes, Error: Into<crate::common::BoxError>> + Unpin,
{
    LeakCheckedBody::new(check, headers, body, DecoderMemory::default())
}

/// Returns the bytes that were sent, and the kinds that were reported.
fn upload(
    mode: Mode,
    pairs: &[(&str, &str)],
    bytes: &[u8],
    size: usize,
) -> (Vec<u8>, Vec<&'static str>) {
    let (leak_check, reported) = leak_check(mode);
    let body = frames(bytes.chunks(size));
    let (sent, error) = drain(check_body(leak_check, &headers(pairs), body));
    let reported = reported.lock().clone();
    let is_refused = mode == Mode::Refuse && !reported.is_empty();
    assert_eq!(error.is_some(), is_refused);
    assert!(bytes.starts_with(&sent) && (error.is_some() || sent == bytes));
    (sent, reported)
}

fn kinds(bytes: impl AsRef<[u8]>) -> Vec<&'static str> {
    upload(Mode::Record, &[], bytes.as_ref(), 65536).1
}

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let key = [1, 0x22, 0x83, 4];
    let mut frame = match payload.len() {
        length @ ..126 => vec![first, 0x80 | length as u8],
        length => [[first, 0xfe], (length as u16).to_be_bytes()].concat(),
    };
    frame.extend(key);
    frame.extend(payload.iter().zip(key.iter().cycle()).map(|(a, b)| a ^ b));
    frame
}

/// A push of a blob and of both kinds of delta, the last of which holds `text`.
fn push(text: &str) -> Vec<u8> {
    let mut bytes = b"0009a b c0000PACK\0\0\0\x02\0\0\0\x03".to_vec();
    let by_id = [&[0x71][..], &[0x80; 20]].concat();
    let (blob, by_offset) = (&[0xb0, 1][..], &[0x61, 0x81, 2][..]);
    for (header, content) in [(blob, ""), (by_offset, "b"), (&by_id, text)] {
        bytes.extend(header);
        let mut encoder = ZlibEncoder::new(&mut bytes, Default::default());
        encoder.write_all(content.as_bytes()).unwrap();
        encoder.finish().unwrap();
    }
    [bytes, vec![b'c'; 20]].concat()
}

#[test]
fn every_kind_is_found_plain_and_in_base64_at_every_offset() {
    for (kind, key) in keys() {
        for before in ["", " ", "a=", "a\\n", "a%20", "ab c:"] {
            let text = format!("{before}{key}");
            let in_url = format!("={}", URL_SAFE_NO_PAD.encode(&text));
            for text in [STANDARD.encode(&text), in_url, text] {
                assert_eq!(kinds(&text), [kind], "{text}");
            }
        }
        assert_eq!(kinds(key.split_at(key.len() - 1).0), [""; 0], "{key}");
    }
}

#[test]
fn placeholders_fillers_and_chance_do_not_count() {
    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(6).fill(&mut noise);
    for text in [
        placeholder(),
        STANDARD.encode(format!("user:{}", placeholder())),
        format!("ghp_{}", "x".repeat(36)),
        format!("EURASIA{}", "N".repeat(16)),
        URL_SAFE_NO_PAD.encode(&noise),
    ] {
        assert_eq!(kinds(text), [""; 0]);
    }
}

#[test]
fn the_source_is_clean() {
    fn check(folder: &Path) -> usize {
        let each = std::fs::read_dir(folder).unwrap().map(|entry| {
            let path = entry.unwrap().path();
            if path.is_dir() {
                return check(&path);
            }
            if !path.to_string_lossy().contains("tests") {
                assert_eq!(kinds(std::fs::read(&path).unwrap()), [""; 0], "{path:?}");
            }
            1
        });
        each.sum()
    }
    assert!(check(Path::new("src")) + check(Path::new("docs")) > 100);
}

#[test]
fn the_head_and_the_trailers_are_searched() {
    let check = |request: &str, fields: &HeaderMap| refusing().check_head(&target(request), fields);
    assert_eq!(check("GET /", &headers(&[("a", &placeholder())])), Ok(()));
    let escaped = format!("GET /a?b=%47{}", secret().split_at(1).1);
    let checked = check(&escaped, &headers(&[]));
    assert_eq!(checked, Err(LeakFinding::Leak("secret")));
    let fields = headers(&[(&canary(), "a")]);
    assert_eq!(check("GET /", &fields), Err(LeakFinding::Leak("canary")));

    let frames = [Frame::data(Bytes::from("held")), Frame::trailers(fields)];
    let body = StreamBody::new(futures_util::stream::iter(frames.map(Ok::<_, LeakFinding>)));
    let (sent, error) = drain(check_body(refusing(), &headers(&[]), body));
    let error = error.unwrap();
    assert_eq!(error.downcast_ref(), Some(&LeakFinding::Leak("canary")));
    assert!(sent.is_empty());
}

#[test]
fn what_cannot_be_read_is_refused_or_recorded() {
    let grpc = ("content-type", "application/grpc");
    for pair in [
        ("content-encoding", "xz"),
        ("content-encoding", "zstd"),
        GZIP,
        PUSH,
        grpc,
    ] {
        let send = |mode, size| upload(mode, &[pair], b"\x01abcd", size);
        assert_eq!(send(Mode::Refuse, 9), (vec![], vec!["unreadable"]));
        assert_eq!(send(Mode::Record, 2).1, ["unreadable"]);
    }
}

#[test]
fn a_label_for_no_compression_is_searched_as_it_is() {
    let send = |text: &str| {
        upload(
            Mode::Refuse,
            &[("content-encoding", "UTF-8")],
            text.as_bytes(),
            9,
        )
        .1
    };
    assert!(send("clean").is_empty());
    assert_eq!(send(&secret()), ["secret"]);
}

#[test]
fn a_compressed_object_is_searched_inside_aws_chunks() {
    let chunk = |data: &[u8]| {
        [
            format!("{:x};chunk-signature=00\r\n", data.len()).as_bytes(),
            data,
            b"\r\n",
        ]
        .concat()
    };
    for (name, compress) in CODINGS {
        let label = format!("{name},aws-chunked");
        let send = |text: String, size| {
            let object = compress(&[text.repeat(9).as_bytes()]).concat();
            let mut wire = Vec::from_iter(object.chunks(17).flat_map(chunk));
            wire.extend(b"0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n");
            upload(Mode::Refuse, &[("content-encoding", &label)], &wire, size).1
        };
        let unframed = compress(&[secret().repeat(9).as_bytes()]).concat();
        let found = upload(Mode::Refuse, &[("content-encoding", &label)], &unframed, 7).1;
        assert!(!found.is_empty(), "{name}");
        for size in [1, 7, 999] {
            assert!(send("some text\n".into(), size).is_empty(), "{name}");
            assert_eq!(send(secret() + "\n", size), ["secret"], "{name}");
        }
    }
}

#[test]
fn half_a_zstd_block_is_not_sent() {
    let whole = zstd(&["a b c d\n".repeat(99).as_bytes()]).remove(0);
    let (sent, kinds) = upload(
        Mode::Refuse,
        &[("content-encoding", "zstd")],
        &whole[..whole.len() - 1],
        3,
    );
    assert_eq!((sent, kinds), (vec![], vec!["unreadable"]));
}

#[test]
fn a_bomb_yields_and_is_searched_to_its_end() {
    let bomb = zstd(&[&vec![b'\n'; 4 << 20], secret().as_bytes()]).concat();
    let mut body = check_body(
        refusing(),
        &headers(&[("content-encoding", "zstd")]),
        frames([&bomb[..]]),
    );
    assert!(body.frame().now_or_never().is_none());
    assert_eq!(
        drain(body).1.unwrap().downcast_ref(),
        Some(&LeakFinding::Leak("secret"))
    );
}

#[test]
fn compressed_grpc_messages_are_searched_and_never_wait() {
    for (name, compress) in CODINGS {
        let pairs = [
            ("content-type", "application/grpc"),
            ("grpc-encoding", name),
        ];
        let message = |text: &str| grpc_message(1, &compress(&[text.as_bytes()]).concat());
        let clean = [
            message("ab"),
            grpc_message(0, b""),
            grpc_message(0, b"cd"),
            message("ef"),
        ]
        .concat();
        let mut body = check_body(refusing(), &headers(&pairs), frames([&clean[..], b"\0"]));
        let first = body.frame().now_or_never().unwrap().unwrap().unwrap();
        assert_eq!(first.into_data().unwrap(), clean, "{name}");
        for leak in [message(&secret()), grpc_message(0, secret().as_bytes())] {
            let (sent, kinds) = upload(Mode::Refuse, &pairs, &[&clean[..], &leak].concat(), 1);
            assert!(sent.starts_with(&clean) && kinds == ["secret"], "{name}");
        }
    }
}

#[test]
fn a_finished_message_never_waits() {
    let body = frames([&b"\0\0\0\0\x02ab"[..], b"\0\0\0\0\x02cd"]);
    let grpc = headers(&[("content-type", "application/grpc+proto")]);
    let mut body = check_body(refusing(), &grpc, body);
    let first = body.frame().now_or_never().unwrap().unwrap().unwrap();
    assert_eq!(first.into_data().unwrap(), "\0\0\0\0\x02ab");

    let mut socket = LeakCheckedStream::websocket(refusing());
    let (text, ping) = (frame(0x81, b"ab"), frame(0x89, b"ping"));
    let finished = [text, ping, frame(1, b"c"), frame(0x80, b"")].concat();
    let bytes = [&finished[..], &frame(1, b"next")].concat();
    let sent = socket.push(bytes.into()).unwrap();
    assert!(sent.starts_with(&finished) && sent.len() <= finished.len() + 6);
    let pushed = socket.push(frame(0x89, secret().as_bytes()).into());
    assert_eq!(pushed, Err(LeakFinding::Leak("secret")));
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn a_key_never_leaves_however_the_upload_is_cut(
        (kind, key) in prop::sample::select(keys()),
        lines in 0..200_usize,
        size in prop_oneof![1..20_usize, 20..700_usize],
    ) {
        let clean = "a b\n".repeat(lines);
        let text = format!("{clean}{key} {clean}");
        let (sent, reported) = upload(Mode::Refuse, &[], text.as_bytes(), size);
        prop_assert_eq!(reported, [kind]);
        let header = if kind == "private_key" { key.rfind("KEY").unwrap() + 4 } else { 0 };
        prop_assert!(sent.len() <= clean.len() + header);

        for (name, compress) in CODINGS {
            let wire = compress(&Vec::from_iter(text.as_bytes().chunks(50))).concat();
            let (sent, reported) = upload(Mode::Refuse, &[("content-encoding", name)], &wire, size);
            prop_assert_eq!(reported, [kind]);
            let (coding, mut inflated) = (ContentCoding::named(name.as_bytes()).unwrap(), 0);
            Inflater::new(coding, DecoderMemory::default()).inflate_all(&sent, |bytes| {
                inflated += bytes.len();
                Ok::<_, LeakFinding>(())
            }).unwrap();
            prop_assert!(inflated <= clean.len() + header, "{}", name);
        }

        prop_assert_eq!(upload(Mode::Refuse, &[PUSH], &push(&text), size).1, [kind]);
        prop_assert_eq!(upload(Mode::Record, &[], text.repeat(2).as_bytes(), size).1, [kind]);
    }

    #[test]
    fn clean_uploads_pass_however_they_are_cut(size in 1..700_usize) {
        let text = format!("{0} EURASIA{1} {0}", placeholder(), "N".repeat(16)).repeat(9);
        let compressed = CODINGS.map(|(name, compress)| (("content-encoding", name), compress(&[text.as_bytes()]).concat()));
        for (pair, bytes) in compressed.into_iter().chain([(PUSH, push(&text)), (("a", "b"), text.into())]) {
            prop_assert!(upload(Mode::Refuse, &[pair], &bytes, size).1.is_empty());
        }
    }

    #[test]
    fn a_key_is_found_across_websocket_fragments(cut in 1..27_usize, size in 1..200_usize) {
        let (first, key) = (frame(0x82, &[b'a'; 130]), secret().into_bytes());
        let parts = [first.clone(), frame(1, &key[..cut]), frame(0x89, b""), frame(0x80, &key[cut..])];
        let (mut socket, mut sent) = (LeakCheckedStream::websocket(refusing()), 0);
        let pushed = parts.concat().chunks(size).try_for_each(|chunk| {
            socket.push(Bytes::copy_from_slice(chunk)).map(|out| sent += out.len())
        });
        prop_assert_eq!(pushed, Err(LeakFinding::Leak("secret")));
        prop_assert!(sent <= first.len() + 6);
    }
}
