//! Sends seeded, honest exchanges directly and through the gateway, and compares what each end
//! saw. Only the differences that `docs/http.md` lists are taken out first.

mod cases;
mod http1;
mod http2;
mod peers;

use std::collections::BTreeMap;

use crate::support::*;
use cases::Case;
use peers::{ScriptedOrigin, TestClient};

const CASES: u64 = 120;

/// Names in lower case, each with its values in order. A byte is read as its Latin-1 character.
type Fields = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug, Default, PartialEq)]
struct Message {
    /// The method and target, or the status.
    start: String,
    fields: Fields,
    body: String,
    trailers: Fields,
}

/// The request as the origin read it, and the responses as the client read them.
#[derive(Debug)]
struct Transcript {
    request: Message,
    responses: Vec<Message>,
}

const PER_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "transfer-encoding",
    "content-length",
    "te",
    "upgrade",
    "http2-settings",
    "host",
    "date",
];
const REMOVED: [&str; 3] = ["expect", "x-forwarded-host", "alt-svc"];
const CREDENTIALS: [&str; 3] = ["authorization", "cookie", "set-cookie"];

fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// The target as a browser would have encoded it.
fn browser_target(target: &[u8]) -> Vec<u8> {
    let query = target.iter().position(|&b| b == b'?').unwrap_or(usize::MAX);
    let encode = |(at, &byte): (usize, &u8)| match (byte, at > query) {
        (b'<' | b'>' | 0xff, _) | (b'"', true) | (b'`', false) => format!("%{byte:02X}").into(),
        _ => vec![byte],
    };
    target.iter().enumerate().flat_map(encode).collect()
}

impl Transcript {
    fn remove_headers(&mut self, has_secret: bool) {
        self.responses.retain(|response| response.start != "100");
        for message in self.responses.iter_mut().chain([&mut self.request]) {
            message.fields.retain(|name, _| {
                let is_in = |names: &[&str]| names.contains(&name.as_str());
                !(is_in(&PER_HOP) || is_in(&REMOVED) || has_secret && is_in(&CREDENTIALS))
            });
        }
        if let Some(cookies) = self.request.fields.get_mut("cookie") {
            *cookies = vec![cookies.join("; ")];
        }
    }

    fn mask_secret(&mut self) {
        for response in &mut self.responses {
            let fields = (response.fields.values_mut()).chain(response.trailers.values_mut());
            for text in fields.flatten().chain([&mut response.body]) {
                *text = text.replace(SECRET, &"*".repeat(SECRET.len()));
            }
        }
    }
}

async fn compare(client_version: Http, origin_version: Http, has_secret: bool) {
    let origin = ScriptedOrigin::start(origin_version).await;
    let policy = match has_secret {
        true => api(origin.address, ALLOW_ALL),
        false => {
            let api = service("api", "a.test", origin.address, ALLOW_ALL);
            format!("version: 1\nservices:\n{api}")
        }
    };
    let gateway = (Setup::new(&policy).file("origin-ca.pem", &origin.certificate)).start();
    let mut direct = TestClient::direct(&origin, origin_version);
    let mut proxied = TestClient::through(&gateway, client_version);
    let pairing = u64::from(client_version == Http::H2) * 2 + u64::from(origin_version == Http::H2);
    for index in 0..CASES {
        let seed = (pairing * 2 + u64::from(has_secret)) * CASES + index;
        let mut case = Case::new(seed);
        let exchange = async |client: &mut TestClient, case: &Case| {
            let done = tokio::time::timeout(TEST_TIMEOUT, origin.exchange(client, case)).await;
            done.unwrap_or_else(|_| panic!("seed {seed} hangs: {:.2000}", format!("{case:?}")))
        };
        let mut seen = exchange(&mut proxied, &case).await;
        case.target = browser_target(&case.target);
        let mut expected = exchange(&mut direct, &case).await;
        if has_secret {
            assert_eq!(seen.request.fields["authorization"], [bearer(SECRET)]);
            expected.mask_secret();
        }
        if case.method == "HEAD" && case.status == 200 && case.has_length {
            let length = &seen.responses.last().unwrap().fields["content-length"];
            assert_eq!(
                *length,
                [case.response_body.len().to_string()],
                "seed {seed}"
            );
        }
        if (client_version, origin_version) == (Http::H1, Http::H2) {
            (expected.responses).retain(|response| !response.start.starts_with('1'));
        }
        seen.remove_headers(has_secret);
        expected.remove_headers(has_secret);
        assert!(
            (&seen.request, &seen.responses) == (&expected.request, &expected.responses),
            "seed {seed}\n directly: {:.6000}\n through: {:.6000}",
            format!("{expected:?}"),
            format!("{seen:?}"),
        );
    }
    assert_eq!(gateway.events("request").len() as u64, CASES);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn honest_traffic_is_the_same_through_the_gateway() {
    for (client, origin) in PAIRINGS {
        compare(client, origin, false).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn honest_traffic_is_the_same_with_a_secret_attached() {
    for (client, origin) in PAIRINGS {
        compare(client, origin, true).await;
    }
}
