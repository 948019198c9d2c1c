//! Signed chunks. Input: `trailer` or any other line, a line of piece sizes, then the body. The
//! model signs it as the S3 API reference says.

use aws_lc_rs::{digest, hmac};
use http::{HeaderMap, Request};

use super::input::{block_on, body, drain, line, pieces, split};
use crate::common::{Secret, Target};
use crate::secrets::sigv4::{AwsKeys, resign};

const KEY: &str = "example";
const TRAILER_SIGNATURE: &[u8] = b"x-amz-trailer-signature:";

pub fn sigv4(mut input: &[u8]) -> Option<()> {
    let has_trailer = line(&mut input)? == b"trailer";
    let sizes = line(&mut input)?;
    let [whole, cut] = [&[], sizes].map(|sizes| check(input, sizes, has_trailer));
    assert_eq!(whole, cut);
    whole
}

fn check(sent: &[u8], sizes: &[u8], has_trailer: bool) -> Option<()> {
    let keys = AwsKeys {
        access_key_id: "id".into(),
        secret_access_key: Secret::new(KEY),
        session_token: None,
    };
    let target = Target::from_url("PUT", "https://a.test/o", &HeaderMap::new()).unwrap();
    let kind = if has_trailer { "-TRAILER" } else { "" };
    let payload = format!("STREAMING-AWS4-HMAC-SHA256-PAYLOAD{kind}");
    let request = Request::put("/o").header("x-amz-content-sha256", payload);
    let request = request.body(body(pieces(sent, sizes))).unwrap();
    let Ok(signed) = block_on(resign(request, &target, &keys, "s3", "r", "owner")) else {
        assert!(chunk(sent).is_none(), "a sound first chunk was refused");
        return None;
    };
    let mut signer = ReferenceSigner::after(signed.headers());
    let (got, ended) = block_on(drain(signed.into_body()));

    let (mut expected, mut rest) = (Vec::new(), sent);
    loop {
        let Some((size, data, after)) = chunk(rest) else {
            assert!(!ended && got == expected, "a broken chunk was passed on");
            return None;
        };
        let hashes = format!("{}\n{}", sha256(b""), sha256(data));
        expected.extend([size, b";chunk-signature=", signer.next("PAYLOAD", &hashes)].concat());
        expected.extend(&rest[size.len() + 17 + 64..rest.len() - after.len()]);
        rest = after;
        if data.is_empty() {
            break;
        }
    }
    let tail = got.strip_prefix(&expected[..]).expect("the chunks differ");
    assert!(tail.len() == if ended { rest.len() } else { 0 });
    if !has_trailer {
        assert_eq!(ended, rest.trim_ascii().is_empty());
    } else if let Some(fields) = usual_trailer(rest) {
        let signature = signer.next("TRAILER", &sha256(&[fields, b"\n"].concat()));
        let expected = [fields, b"\r\n", TRAILER_SIGNATURE, signature, b"\r\n\r\n"];
        assert_eq!(tail, expected.concat());
    }
    ended.then_some(())
}

/// Its size as written, its data, and what follows it.
fn chunk(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (line, rest) = split(bytes, b"\r\n").filter(|(line, _)| line.len() <= 126)?;
    let (size, signature) = split(line, b";chunk-signature=")?;
    (is_hex(size) && is_hex(signature) && signature.len() == 64).then_some(())?;
    let length = usize::from_str_radix(str::from_utf8(size).ok()?, 16).ok()?;
    let (data, rest) = rest.split_at_checked(length)?;
    let end: &[u8] = if length == 0 { b"" } else { b"\r\n" };
    Some((size, data, rest.strip_prefix(end)?))
}

/// The one field of a trailer that is written as the reference writes it.
fn usual_trailer(tail: &[u8]) -> Option<&[u8]> {
    let (field, rest) = split(tail, b"\r\n")?;
    let signature = (rest.strip_prefix(TRAILER_SIGNATURE))?.strip_suffix(b"\r\n\r\n")?;
    let is_field = (1..1000).contains(&field.len()) && field.iter().all(u8::is_ascii_graphic);
    (is_field && is_hex(signature) && signature.len() == 64).then_some(field)
}

struct ReferenceSigner {
    time: String,
    previous: String,
}

impl ReferenceSigner {
    fn after(headers: &HeaderMap) -> Self {
        let text = |name| headers[name].to_str().unwrap();
        Self {
            time: text("x-amz-date").into(),
            previous: text("authorization").rsplit('=').next().unwrap().into(),
        }
    }

    fn next(&mut self, kind: &str, hashes: &str) -> &[u8] {
        let Self { time, previous } = self;
        let scope = format!("{}/r/s3/aws4_request", &time[..8]);
        let text = format!("AWS4-HMAC-SHA256-{kind}\n{time}\n{scope}\n{previous}\n{hashes}");
        let mut key = format!("AWS4{KEY}").into_bytes();
        for part in scope.split('/').chain([&*text]) {
            let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes());
            key = tag.as_ref().into();
        }
        *previous = hex::encode(key);
        previous.as_bytes()
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

fn is_hex(text: &[u8]) -> bool {
    text.iter().all(u8::is_ascii_hexdigit)
}
