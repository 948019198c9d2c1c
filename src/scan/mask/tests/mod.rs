//! Tests of masking through its interface, and their shared set-up.

mod compressed;
mod encodings;
mod json_fields;
mod streams;
mod websocket;

use std::io;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use proptest::test_runner::{Config, RngSeed};
use tokio::sync::mpsc;

use super::*;
use crate::common::{BoxError, Secret};
use crate::protocols::testing::headers;

const KEY: &str = "sk-live/Zq8+x0Lm";
const STARS: &str = "****************";

fn seeded() -> Config {
    Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    }
}

fn live(values: &[&str]) -> LivePatterns {
    let values: Vec<_> = values.iter().copied().map(Secret::new).collect();
    Arc::new(ArcSwap::from_pointee(SecretPatterns::new(&values)))
}

fn masker(values: &[&str]) -> Masker {
    values.iter().map(|value| live(&[value])).collect()
}

fn response<B>(pairs: &[(&str, &str)], body: B) -> Response<B> {
    let mut response = Response::new(body);
    *response.headers_mut() = headers(pairs);
    response
}

fn full(bytes: impl Into<Bytes>) -> Full<Bytes> {
    Full::new(bytes.into())
}

/// Masks `KEY` in a response.
async fn mask_key<B>(response: Response<B>) -> Result<Response<MaskedBody<B>>, ScanError>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send,
{
    masker(&[KEY])
        .response(response, Arc::default(), Default::default())
        .await
}

type FrameSink = mpsc::UnboundedSender<io::Result<Frame<Bytes>>>;
type Piped = UnsyncBoxBody<Bytes, io::Error>;

fn pipe() -> (FrameSink, Piped) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let frames = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (sender, StreamBody::new(frames).boxed_unsync())
}

/// A streamed response, with the test as both origin and client.
struct TestStream {
    origin: Option<FrameSink>,
    body: MaskedBody<Piped>,
    hits: EchoCounter,
}

impl TestStream {
    fn new(masker: &Masker, headers: &[(&str, &str)]) -> Self {
        let ((origin, body), hits) = (pipe(), EchoCounter::default());
        let response = response(headers, body);
        let response = masker
            .response(response, hits.clone(), Default::default())
            .now_or_never();
        Self {
            origin: Some(origin),
            body: response.expect("the head waited").unwrap().into_body(),
            hits,
        }
    }

    /// A stream in which `KEY` is masked.
    fn with_key(headers: &[(&str, &str)]) -> Self {
        Self::new(&masker(&[KEY]), headers)
    }

    /// Sends a chunk, and returns what the client can read then.
    fn send(&mut self, chunk: impl AsRef<[u8]>) -> Result<Vec<u8>, ScanError> {
        let frame = Frame::data(Bytes::copy_from_slice(chunk.as_ref()));
        self.origin.as_ref().unwrap().send(Ok(frame)).unwrap();
        self.read()
    }

    fn send_all<'a>(&mut self, chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
        let chunks = chunks.into_iter();
        chunks.flat_map(|chunk| self.send(chunk).unwrap()).collect()
    }

    fn end(&mut self) -> Vec<u8> {
        self.origin = None;
        self.read().unwrap()
    }

    fn read(&mut self) -> Result<Vec<u8>, ScanError> {
        let mut read = Vec::new();
        // A compressed body yields now and then, so one pending poll proves nothing.
        for _ in 0..8 {
            while let Some(Some(frame)) = self.body.frame().now_or_never() {
                read.extend_from_slice(frame?.data_ref().unwrap());
            }
        }
        Ok(read)
    }

    fn hits(&self) -> u64 {
        self.hits.load(Ordering::Relaxed)
    }
}

/// Cuts `bytes` into chunks of these sizes, over and over.
fn split_by_sizes<'a>(mut bytes: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    let mut sizes = sizes.iter().cycle();
    let mut chunks = Vec::new();
    while !bytes.is_empty() {
        let size = bytes.len().min(*sizes.next().unwrap());
        chunks.push(bytes.split_off(..size).unwrap());
    }
    chunks
}
