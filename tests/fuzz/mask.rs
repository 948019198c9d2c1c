//! Masking. Input: a line each for the kind of response, piece sizes and the secret; then the body,
//! in which `$1` to `$6` stand for the secret as other encoders spell it.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use bytes::Bytes;
use flate2::read::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use futures_util::stream;
use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http_body::Frame;
use http_body_util::StreamBody;
use zstd_safe::{DCtx, InBuffer, OutBuffer};

use super::input::{block_on, drain, holds, line, pieces, text_line};
use crate::common::Secret;
use crate::scan::inflate::encoders::CODINGS;
use crate::scan::mask::{EchoCounter, Masker, ResponseDecoding, SecretPatterns, why_unmaskable};

const TEXT: &str = "text/plain";
const JSON: &str = "application/json";
/// All that the responses' heads hold. A secret in there would count as a hit of its own.
const HEADS: &[u8] = b"content-type text/plain application/json application/grpc \
    application/x-git-upload-pack-result content-encoding identity gzip deflate br zstd";

struct MaskCase<'a> {
    masker: Masker,
    forms: Vec<Vec<u8>>,
    sizes: &'a [u8],
    body: Vec<u8>,
}

#[derive(Debug, Default, PartialEq)]
struct Received {
    bytes: Vec<u8>,
    ended: bool,
    is_encoded: bool,
    hits: u64,
}

pub fn mask(mut input: &[u8]) -> Option<()> {
    let (kind, sizes) = (text_line(&mut input)?, line(&mut input)?);
    // Stars could complete a secret that has some.
    let value = text_line(&mut input).filter(|it| it.len() <= 200 && !it.contains('*'))?;
    let secret = Secret::new(value);
    why_unmaskable(&secret).is_none().then_some(())?;
    let forms = forms(value);
    let mut body = Vec::new();
    while let [byte, rest @ ..] = input {
        input = rest;
        match (byte, rest) {
            (b'$', [digit @ b'1'..=b'6', rest @ ..]) if body.len() < 8192 => {
                body.extend(&forms[usize::from(digit - b'1') % forms.len()]);
                input = rest;
            }
            _ => body.push(*byte),
        }
    }
    let live = Arc::new(ArcSwap::from_pointee(SecretPatterns::new(&[secret])));
    let case = MaskCase {
        masker: Masker::from_iter([live]),
        forms,
        sizes,
        body,
    };
    match kind {
        _ if case.masker.finds_secret(HEADS) => None,
        "plain" => case.plain(),
        "compress" => case.compressed_here(),
        "gzip" | "deflate" | "br" | "zstd" => case.compressed_already(kind),
        "grpc" | "git" => case.framed(kind),
        "websocket" => case.websocket(),
        _ => None,
    }
}

fn forms(value: &str) -> Vec<Vec<u8>> {
    let json = serde_json::to_string(value).unwrap();
    let mut forms = vec![
        value.into(),
        form_urlencoded::byte_serialize(value.as_bytes()).collect(),
        json[1..json.len() - 1].into(),
        BASE64_STANDARD.encode(value),
    ];
    if value.len() >= 7 {
        forms.push(BASE64_STANDARD.encode(format!("u{value}!")));
        forms.push(BASE64_URL_SAFE.encode(format!("u:{value}")));
    }
    forms.into_iter().map(String::into_bytes).collect()
}

impl MaskCase<'_> {
    fn plain(&self) -> Option<()> {
        let got = self.response(TEXT, "identity", &self.body, self.sizes, true);
        assert_eq!(got, self.response(TEXT, "identity", &self.body, b"", true));
        assert!(got.ended && got.bytes.len() == self.body.len());
        assert_eq!(got.hits == 0, got.bytes == self.body);
        self.assert_overwritten(&got.bytes);
        self.assert_clean(&got.bytes);

        // If the origin breaks off, the client knows, and has every finished line.
        let broken = self.response(TEXT, "identity", &self.body, self.sizes, false);
        assert!(!broken.ended && got.bytes.starts_with(&broken.bytes));
        assert!(!self.body[broken.bytes.len()..].contains(&b'\n'));
        Some(())
    }

    fn compressed_here(&self) -> Option<()> {
        let events = Vec::from_iter(self.body.split_inclusive(|&byte| byte == b'|').take(50));
        let masked = self.response(TEXT, "identity", &events.concat(), b"", true);
        for (coding, compress) in CODINGS {
            let wire = compress(&events).concat();
            let [streamed, small] =
                [TEXT, JSON].map(|it| self.response(it, coding, &wire, self.sizes, true));
            if masked.hits > 0 {
                assert!(small.ended && !small.is_encoded && small.bytes == masked.bytes);
                let seen = client_reads(coding, &streamed.bytes);
                assert!(!streamed.ended && masked.bytes.starts_with(&seen));
            } else if !self.masker.finds_secret(&wire) {
                for got in [streamed, small] {
                    assert!(got.ended && got.is_encoded && got.bytes == wire);
                }
            }
        }
        Some(())
    }

    fn compressed_already(&self, coding: &str) -> Option<()> {
        for media_type in [TEXT, JSON] {
            let got = self.response(media_type, coding, &self.body, self.sizes, true);
            let bytes = &got.bytes[..];
            self.assert_clean(bytes);
            if got.is_encoded {
                assert!(self.body.starts_with(bytes));
                self.assert_clean(&client_reads(coding, bytes));
            }
        }
        Some(())
    }

    /// Each finished message is clean, and arrives even if the origin then fails.
    fn framed(&self, kind: &str) -> Option<()> {
        let media_type = match kind {
            "grpc" => "application/grpc",
            _ => "application/x-git-upload-pack-result",
        };
        let got = (self.response(media_type, "identity", &self.body, self.sizes, false)).bytes;
        self.assert_overwritten(&got);
        let (mut rest, mut ends) = (&self.body[..], vec![0]);
        while !rest.is_empty() {
            let length = match (kind, rest) {
                ("grpc", &[0 | 0x80, a, b, c, d, ..]) => {
                    5 + u32::from_be_bytes([a, b, c, d]) as usize
                }
                ("grpc", _) => return None,
                _ => u16::from_be_bytes(hex::FromHex::from_hex(rest.get(..4)?).ok()?)
                    .max(4)
                    .into(),
            };
            rest = rest.get(length..)?;
            ends.push(self.body.len() - rest.len());
        }
        assert_eq!(got.len(), self.body.len());
        for message in ends.windows(2) {
            self.assert_clean(&got[message[0]..message[1]]);
        }
        Some(())
    }

    fn websocket(&self) -> Option<()> {
        let [whole, cut] = [&[], self.sizes].map(|sizes| {
            let mut frames = self.masker.websocket(EchoCounter::default());
            let sent = pieces(&self.body, sizes).into_iter();
            let got: Result<Vec<Bytes>, _> = sent.map(|piece| frames.push(piece)).collect();
            got.ok().map(|pieces| pieces.concat())
        });
        assert_eq!(whole, cut);
        let got = whole?;
        self.assert_overwritten(&got);
        let (sent, messages) = (messages(&self.body), messages(&got));
        assert_eq!(sent.len(), messages.len(), "a finished message is held");
        messages.iter().for_each(|it| self.assert_clean(it));
        messages.first().map(drop)
    }

    fn response(
        &self,
        media_type: &str,
        coding: &str,
        wire: &[u8],
        sizes: &[u8],
        ends: bool,
    ) -> Received {
        let frames = pieces(wire, sizes).into_iter().map(Frame::data).map(Ok);
        let frames = frames.chain((!ends).then_some(Err("reset")));
        let response = Response::builder().header(CONTENT_TYPE, media_type);
        let response = response.header(CONTENT_ENCODING, coding);
        let body = StreamBody::new(stream::iter(frames));
        let response = response.body(body).unwrap();
        let hits = EchoCounter::default();
        let decoding = ResponseDecoding::default();
        let Ok(response) = block_on(self.masker.response(response, hits.clone(), decoding)) else {
            return Received::default();
        };
        let is_encoded = response.headers().contains_key(CONTENT_ENCODING);
        let (bytes, ended) = block_on(drain(response.into_body()));
        Received {
            bytes,
            ended,
            is_encoded,
            hits: hits.load(Relaxed),
        }
    }

    fn assert_overwritten(&self, got: &[u8]) {
        let mut pairs = got.iter().zip(&self.body[..got.len()]);
        assert!(pairs.all(|(got, sent)| got == sent || *got == b'*'));
    }

    fn assert_clean(&self, got: &[u8]) {
        let echo = self.forms.iter().find(|form| holds(got, form));
        assert!(echo.is_none(), "an echo in {}", got.escape_ascii());
    }
}

/// What a client has by the time that it meets an error or the end.
fn client_reads(coding: &str, wire: &[u8]) -> Vec<u8> {
    match (coding, wire) {
        ("gzip", _) => read_until_error(MultiGzDecoder::new(wire)),
        ("br", _) => read_until_error(brotli_decompressor::Decompressor::new(wire, 4096)),
        ("zstd", _) => {
            let (mut context, mut text) = (DCtx::create(), Vec::with_capacity(1 << 20));
            let (mut input, mut output) = (InBuffer::around(wire), OutBuffer::around(&mut text));
            // Each call reads one frame.
            while context.decompress_stream(&mut output, &mut input) == Ok(0) {}
            text
        }
        (_, [0x78, ..]) => read_until_error(ZlibDecoder::new(wire)),
        _ => read_until_error(DeflateDecoder::new(wire)),
    }
}

fn read_until_error(decoder: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = decoder.take(1 << 20).read_to_end(&mut bytes);
    bytes
}

/// The finished data messages of a WebSocket, and its close frame (RFC 6455 §5.2).
fn messages(mut wire: &[u8]) -> Vec<Vec<u8>> {
    let (mut messages, mut open) = (Vec::new(), Vec::new());
    while let Some((first, payload)) = frame(&mut wire) {
        match first & 0x0f {
            0..8 => open.extend(payload),
            8 => return [messages, vec![payload.into()]].concat(),
            _ => continue,
        }
        if first & 0x80 != 0 {
            messages.push(open.split_off(0));
        }
    }
    messages
}

fn frame<'a>(wire: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let head = wire.split_off(..2)?;
    let length = match head[1] {
        126 => wire.split_off(..2)?,
        127 => wire.split_off(..8)?,
        _ => &head[1..],
    };
    let length = (length.iter()).fold(0, |all, &byte| all << 8 | usize::from(byte));
    Some((head[0], wire.split_off(..length)?))
}
