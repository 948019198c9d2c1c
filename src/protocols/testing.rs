//! Helpers for tests that build requests and bodies.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::{FutureExt, stream};
use http::HeaderMap;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use proptest::test_runner::{Config, RngSeed};

use crate::common::{BoxError, Target};

pub const JSON: (&str, &str) = ("content-type", "application/json");
pub const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

pub fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    pairs.iter().map(parse).collect()
}

/// The words of each line of a table.
pub fn rows<const N: usize>(table: &str) -> impl Iterator<Item = [&str; N]> {
    let lines = table.trim().lines();
    lines.map(|line| Vec::from_iter(line.split_whitespace()).try_into().unwrap())
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Config::default()
    }
}

/// From a method and a path.
pub fn target(request: &str) -> Target {
    let (method, path) = request.split_once(' ').unwrap();
    Target::from_url(method, &format!("https://a.test{path}"), &HeaderMap::new()).unwrap()
}

pub fn frames<'a>(
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> impl Body<Data = Bytes, Error = BoxError> + Unpin {
    let frame = |piece| Ok(Frame::data(Bytes::copy_from_slice(piece)));
    StreamBody::new(stream::iter(Vec::from_iter(pieces.into_iter().map(frame))))
}

/// All of a body's data, and the error that ended it, if any.
pub fn drain(
    mut body: impl Body<Data = Bytes, Error = BoxError> + Unpin,
) -> (Vec<u8>, Option<BoxError>) {
    let mut bytes = Vec::new();
    loop {
        match body.frame().now_or_never() {
            Some(Some(Ok(frame))) => bytes.extend(frame.into_data().unwrap_or_default()),
            Some(end) => return (bytes, end.and_then(Result::err)),
            None => {}
        }
    }
}
