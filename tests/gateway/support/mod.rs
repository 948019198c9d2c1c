//! The harness. It blocks, so that one test can play client and origin in turn and the order of
//! its lines is the order of events. Every wait has a deadline.

mod body;
mod client;
mod dns;
mod gateway;
mod origin;
mod pki;
mod raw;
mod sandbox;
mod vault;

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use body::{Reader, Writer};
pub use client::{Client, Reply, get, post, request};
pub use gateway::{CommandOutput, Gateway, Setup};
pub use origin::{Origin, OriginRequest, RawOrigin};
pub use pki::{Authority, ORIGIN_CA, certificates, client_config};
pub use raw::RawConnection;
pub use rustix::process::Signal;
pub use vault::Vault;

/// The value of `API_KEY` in every gateway's environment. Its URL and JSON forms differ from it.
pub const SECRET: &str = "sk-live-Zq7Xw9Kd2Lm4Np6Rt8Vb/Y+c3Ef5Gh1Jk";
/// The part of [`SECRET`] that reads the same in those forms.
pub const SECRET_CORE: &str = "Zq7Xw9Kd2Lm4Np6Rt8Vb";
pub const ALLOW_ALL: &str = "allow: [ANY /**]";
pub const MIB: usize = 1 << 20;

/// Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Http {
    H1,
    H2,
}

/// Every pairing of a client's protocol with an origin's.
pub const PAIRINGS: [(Http, Http); 4] = [
    (Http::H1, Http::H1),
    (Http::H1, Http::H2),
    (Http::H2, Http::H1),
    (Http::H2, Http::H2),
];

/// A policy whose service `api` serves `a.test` from `origin` with the secret `key`, as a bearer
/// token unless `keys` says otherwise. Append more with [`service`].
pub fn api(origin: SocketAddr, keys: &str) -> String {
    api_with_source("{ env: API_KEY }", origin, keys)
}

pub fn api_with_source(source: &str, origin: SocketAddr, keys: &str) -> String {
    let inject = match keys.contains("inject:") {
        true => "",
        false => "inject: bearer\n",
    };
    let keys = format!("secret: key\n{inject}{keys}");
    let api = service("api", "a.test", origin, &keys);
    format!("version: 1\nsecrets:\n  key: {source}\nservices:\n{api}")
}

/// One entry under `services`; `keys` are its further lines.
pub fn service(name: &str, host: &str, origin: SocketAddr, keys: &str) -> String {
    let trust = match keys.contains("tunnel:") {
        true => "",
        false => ", ca_file: origin-ca.pem",
    };
    let keys: String = keys.lines().map(|line| format!("    {line}\n")).collect();
    format!(
        "  {name}:\n    hosts: [\"{host}\"]\n    upstream: {{ address: \"{origin}\"{trust} }}\n{keys}"
    )
}

/// Gives `policy`'s services these timeouts.
pub fn with_timeouts(policy: &str, timeouts: &str) -> String {
    policy.replace(
        "    upstream:",
        &format!("    timeouts: {{ {timeouts} }}\n    upstream:"),
    )
}

pub fn bearer(secret: &str) -> String {
    format!("Bearer {secret}")
}

pub fn base64(bytes: &str) -> String {
    ::base64::Engine::encode(&::base64::engine::general_purpose::STANDARD, bytes)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[track_caller]
pub fn assert_has(haystack: &str, needle: &str) {
    assert!(haystack.contains(needle), "no {needle:?} in:\n{haystack}");
}

#[track_caller]
pub fn assert_lacks(haystack: &str, needle: &str) {
    assert!(!haystack.contains(needle), "{needle:?} in:\n{haystack}");
}

/// Asserts that the JSON object `record` has each field of `expected`; an absent one is null.
#[track_caller]
pub fn assert_fields(record: &serde_json::Value, expected: serde_json::Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&record[name], value, "`{name}` of {record}");
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

#[track_caller]
fn block_on<T>(what: &str, future: impl Future<Output = T>) -> T {
    match RUNTIME.block_on(async { tokio::time::timeout(TEST_TIMEOUT, future).await }) {
        Ok(value) => value,
        Err(_) => panic!("gave up waiting for {what}"),
    }
}

/// Any stream, boxed so that hyper is compiled once.
trait Io: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin {}
impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Io for T {}

fn header_map(headers: &[(&str, &str)]) -> http::HeaderMap {
    let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    headers.iter().map(parse).collect()
}

fn values<'a>(headers: &'a http::HeaderMap, name: &str) -> Vec<&'a str> {
    let values = headers.get_all(name).iter();
    values.map(|value| value.to_str().unwrap()).collect()
}
