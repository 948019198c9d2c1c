//! Tests of re-signing `aws-chunked` bodies.

use bytes::Bytes;
use futures_util::stream;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full, StreamBody};

use super::{example_keys, example_signer, head};
use crate::common::{Body, Refusal};
use crate::secrets::sigv4::chunks::ResignedChunks;
use crate::secrets::sigv4::incoming::SIGNED_CHUNKS_AND_TRAILER;

// From the S3 API reference: the request's signature, then those of its three chunks.
const PLAIN: [&str; 4] = [
    "4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9",
    "ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648",
    "0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497",
    "b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9",
];
const TRAILED: [&str; 4] = [
    "106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e",
    "b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2",
    "1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
    "2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992",
];
const TRAILER: &str = "d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435";
const DUMMY: &str = "0000000000000000000000000000000000000000000000000000000000000000";

fn example(signatures: &[&str], tail: &str) -> String {
    let chunks = [65536, 1024, 0].into_iter().zip(signatures);
    let chunks = chunks.map(|(size, signature)| {
        let end = if size == 0 { tail } else { "\r\n" };
        let data = "a".repeat(size);
        format!("{size:x};chunk-signature={signature}\r\n{data}{end}")
    });
    chunks.collect()
}

async fn begin(body: Body, seed: &str, trailer: bool) -> Result<ResignedChunks, Refusal> {
    let chain = example_signer(&example_keys()).into_chunk_signer(seed.into());
    ResignedChunks::begin(body, chain, trailer).await
}

async fn resigned(body: &str, piece: usize, seed: &str, trailer: bool) -> Result<Bytes, Refusal> {
    let pieces = body.as_bytes().chunks(piece).map(Bytes::copy_from_slice);
    let frames: Vec<_> = pieces.map(Frame::data).map(Ok).collect();
    let body = Body::new(StreamBody::new(stream::iter(frames)));
    let signed = begin(body, seed, trailer).await?.collect().await;
    let signed = signed.map_err(|error| *error.downcast::<Refusal>().unwrap())?;
    Ok(signed.to_bytes())
}

#[tokio::test]
async fn chunks_get_the_published_signatures_however_they_arrive() {
    for piece in [1, 7, 8192, usize::MAX] {
        let signed = resigned(&example(&[DUMMY; 3], "\r\n"), piece, PLAIN[0], false).await;
        assert!(signed.unwrap() == example(&PLAIN[1..], "\r\n"), "{piece}");
    }
}

#[tokio::test]
async fn a_trailer_gets_the_published_signature_with_either_line_end() {
    let headers = [
        ("content-encoding", "aws-chunked"),
        ("x-amz-decoded-content-length", "66560"),
        ("x-amz-storage-class", "REDUCED_REDUNDANCY"),
        ("x-amz-trailer", "x-amz-checksum-crc32c"),
    ];
    let mut head = head("PUT", "/examplebucket/chunkObject.txt", &headers);
    let seed = example_signer(&example_keys())
        .sign(&mut head, "s3.amazonaws.com", SIGNED_CHUNKS_AND_TRAILER)
        .unwrap();
    assert_eq!(seed, TRAILED[0]);
    for end in ["\r\n", "\n\r\n"] {
        let tail = |signature| {
            format!(
                "x-amz-checksum-crc32c:sOO8/Q=={end}x-amz-trailer-signature:{signature}\r\n\r\n"
            )
        };
        let signed = resigned(&example(&[DUMMY; 3], &tail(DUMMY)), 13, &seed, true).await;
        let expected = example(&TRAILED[1..], &tail(TRAILER));
        assert!(signed.unwrap() == expected, "{end:?}");
    }
}

#[tokio::test]
async fn a_known_length_stays_known() {
    let body = Full::from(example(&[DUMMY; 3], "\r\n")).map_err(Into::into);
    let mut chunks = begin(Body::new(body), DUMMY, false).await.unwrap();
    assert_eq!(chunks.size_hint().exact(), Some(66824));
    chunks.frame().await.unwrap().unwrap();
    assert_eq!(chunks.size_hint().exact(), Some(66824 - 65626));
}

#[tokio::test]
async fn bad_framing_is_an_error_and_never_a_clean_end() {
    let line = |size| format!("{size};chunk-signature={DUMMY}\r\n");
    for (body, trailer, code) in [
        (String::new(), false, "unreadable_body"),
        ("1\r\na\r\n0\r\n\r\n".into(), false, "unreadable_body"),
        ("1".repeat(200), false, "unreadable_body"),
        (line("+1") + "a\r\n" + &line("0"), false, "unreadable_body"),
        (line("1") + "abc" + &line("0"), false, "unreadable_body"),
        (line("1") + "a\r\n", false, "unreadable_body"),
        (line("0") + "a:b\r\n", false, "unreadable_body"),
        (line("0") + "a:b\r\n", true, "unreadable_body"),
        (line("0") + "\r\n", true, "unreadable_body"),
        (line("100001"), false, "too_large"),
        (line("0") + &"a:b\r\n".repeat(2000), true, "too_large"),
    ] {
        let refusal = resigned(&body, 50, DUMMY, trailer).await.unwrap_err();
        assert_eq!(refusal.code(), code, "{body:.100}");
    }
}
