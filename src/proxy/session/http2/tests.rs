//! The header filter, against the examples of RFC 7541 and against h2's own encoder and parser.

use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{Request, request::Parts};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadBuf, duplex};

use super::frames::{END_HEADERS, HEADERS};
use super::header_filter::HeaderFilter;
use super::hpack::{HpackDecoder, encode_literal};
use super::request_fields::{MAX_HEADER_LIST, refusal};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// `:method: GET`, `:scheme: https`, `:authority: a`.
const START: &[u8] = b"\x82\x87\x01\x01a";

fn filter_in_pieces(bytes: &[u8], piece: usize) -> Vec<u8> {
    let (mut filter, mut pieces, mut out) = (HeaderFilter::new(), bytes.chunks(piece), Vec::new());
    let (mut room, cx) = (vec![0; piece], &mut Context::from_waker(Waker::noop()));
    loop {
        let mut buf = ReadBuf::new(&mut room);
        let polled = filter.poll_read(cx, &mut buf, |_, buf| {
            buf.put_slice(pieces.next().unwrap_or_default());
            Poll::Ready(Ok(()))
        });
        if polled.is_ready() && buf.filled().is_empty() {
            return out;
        }
        out.extend(buf.filled());
    }
}

/// A connection's bytes, with each block as a request that has no body.
fn connection(blocks: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = PREFACE.to_vec();
    for (stream, block) in (1_u32..).step_by(2).zip(blocks) {
        bytes.extend(&(block.len() as u32).to_be_bytes()[1..]);
        bytes.extend([HEADERS, END_HEADERS | 1]);
        bytes.extend(stream.to_be_bytes());
        bytes.extend(block);
    }
    bytes
}

async fn h2_reads(bytes: &[u8], count: usize) -> Vec<Parts> {
    let (mut client, server) = duplex(1 << 22);
    client.write_all(bytes).await.unwrap();
    let mut builder = h2::server::Builder::new();
    let builder = builder.max_header_list_size(MAX_HEADER_LIST as u32);
    let mut server = builder.handshake::<_, Bytes>(server).await.unwrap();
    let mut heads = Vec::new();
    while heads.len() < count {
        let accepted = tokio::time::timeout(std::time::Duration::from_secs(30), server.accept());
        let (request, _) = accepted.await.expect("h2 reset a stream").unwrap().unwrap();
        heads.push(request.into_parts().0);
    }
    heads
}

#[test]
fn the_huffman_examples_of_the_rfc_decode() {
    let mut decoder = HpackDecoder::default();
    let mut fields = Vec::new();
    for block in [
        "828684418cf1e3c2e5f23a6ba0ab90f4ff",
        "828684be5886a8eb10649cbf",
        "828785bf408825a849e95ba97d7f8925a849e95bb8e8b4bf",
    ] {
        fields.clear();
        let add = |name: &[u8], value: &[u8]| fields.extend([name, b"=", value, b" "].concat());
        decoder.decode(&hex::decode(block).unwrap(), add).unwrap();
    }
    let expected = ":method=GET :scheme=https :path=/index.html :authority=www.example.com \
                    custom-key=custom-value ";
    assert_eq!(String::from_utf8(fields).unwrap(), expected);
}

/// The values use every byte that a header may hold, and keep the dynamic table turning over.
#[tokio::test]
async fn what_h2_encodes_passes_unchanged_and_survives_a_rewrite() {
    let (stream, mut peer) = duplex(1 << 22);
    let (mut sender, driver) = h2::client::handshake(stream).await.unwrap();
    let (mut random, mut sent, mut open) = (fastrand::Rng::with_seed(1), Vec::new(), Vec::new());
    let values = Vec::from_iter((0..40).map(|n| {
        let bytes = (0..n * n / 2)
            .map(|_| random.u8(0x20..))
            .filter(|&b| b != 0x7f);
        http::HeaderValue::from_bytes(&Vec::from_iter(bytes)).unwrap()
    }));
    let driver = tokio::spawn(driver);
    for n in 0..60 {
        let mut request = Request::get(format!("https://a.test/{n}"));
        for _ in 0..if n == 7 { 90 } else { random.usize(..12) } {
            let name = ["cookie", "x-a", "via", "x-long-name"][random.usize(..4)];
            request = request.header(name, random.choice(&values).unwrap());
        }
        let request = request.body(()).unwrap();
        sent.push(request.headers().clone());
        sender = sender.ready().await.unwrap();
        open.push(sender.send_request(request, true).unwrap());
    }
    let (mut bytes, mut last) = (Vec::new(), 0);
    while last != 119 {
        peer.read_buf(&mut bytes).await.unwrap();
        let mut rest = bytes.get(24..).unwrap_or_default();
        while let [_, high, low, _, flags, _, _, _, stream, ..] = *rest
            && let Some(next) = rest.get(9 + usize::from(u16::from_be_bytes([high, low]))..)
        {
            (rest, last) = (next, if flags & END_HEADERS != 0 { stream } else { 0 });
        }
    }
    driver.abort();
    for piece in [1, 100, 1 << 16] {
        assert!(filter_in_pieces(&bytes, piece) == bytes);
    }

    // A first request whose `:path` is `/?"` makes the filter rewrite all that follow.
    let mut odd = connection(&[[START, b"\x04\x03/?\""].concat()]);
    let mut rest = bytes[24 + 9 + usize::from(bytes[26])..].to_vec();
    let mut frame = 0;
    while frame < rest.len() {
        rest[frame + 8] += 2;
        frame += 9 + usize::from(u16::from_be_bytes([rest[frame + 1], rest[frame + 2]]));
    }
    odd.extend(rest);
    for piece in [7, 1 << 16] {
        let read = h2_reads(&filter_in_pieces(&odd, piece), 61).await;
        assert!(read.iter().skip(1).map(|head| &head.headers).eq(&sent));
    }
}

/// Go's client adds the path to the dynamic table, and then refers to it.
#[tokio::test]
async fn a_bare_quote_is_escaped_also_when_the_path_is_indexed() {
    let blocks = [&b"\x44\x07/?f=\"\xe9\""[..], b"\xbe", b"\x84"];
    let bytes = connection(&blocks.map(|path| [START, path].concat()));
    let read = h2_reads(&filter_in_pieces(&bytes, 3), 3).await;
    let targets = read
        .iter()
        .map(|it| it.uri.path_and_query().unwrap().as_str());
    assert!(targets.eq(["/?f=%22%E9%22", "/?f=%22%E9%22", "/"]));
    assert!(read.iter().all(|head| refusal(&head.headers).is_none()));
}

#[tokio::test]
async fn every_malformed_request_reaches_the_gateway_with_its_reason() {
    let cases: [(&[(&str, &str)], &str); 12] = [
        (&[(":path", "/a b")], "no space"),
        (&[(":path", "")], "no space"),
        (&[], "missing"),
        (&[(":path", "/"), (":path", "/")], "repeated"),
        (&[("a", "b"), (":path", "/")], "out of order"),
        (&[(":path", "/"), (":protocol", "websocket")], "unknown"),
        (&[(":path", "/"), ("X-A", "b")], "lower case"),
        (&[(":path", "/"), ("a", "b\nc")], "control character"),
        (&[(":path", "/"), ("connection", "close")], "only HTTP/1.1"),
        (&[(":path", "/"), ("te", "gzip")], "only HTTP/1.1"),
        (&[(":path", "/"), ("content-length", "x")], "whole number"),
        (
            &[(":path", "/"), ("content-length", "1")],
            "body is missing",
        ),
    ];
    let mut blocks = Vec::from_iter(cases.iter().map(|(fields, _)| {
        let mut block = START.to_vec();
        for (name, value) in *fields {
            encode_literal(&mut block, name.as_bytes(), value.as_bytes());
        }
        block
    }));
    // One entry of 127 bytes, and 5,000 references to it.
    blocks.push([START, b"\x84\x40\x01x\x7e", &[b'v'; 126], &[0xbe; 5000]].concat());
    let read = h2_reads(
        &filter_in_pieces(&connection(&blocks), 1 << 16),
        blocks.len(),
    )
    .await;
    let reasons = cases.iter().map(|(_, why)| *why).chain(["larger than"]);
    for (head, expected) in read.iter().zip(reasons) {
        let why = refusal(&head.headers).unwrap().to_string();
        assert!(why.contains(expected), "{why} lacks {expected}");
    }
}
