//! Checks each request that reaches the origin against `policy.yaml`, restated here, and against
//! the audit log at that moment.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use serde_json::Value;

use super::KEY;
use crate::fuzz::model::{Pattern, served};

/// Host, methods and path.
const ALLOWED: [(&str, &[&str], &str); 5] = [
    ("a.test", &["GET", "HEAD"], "/pub/**"),
    ("a.test", &["POST"], "/pub/*/items"),
    ("a.test", &["GET", "HEAD"], "/socket"),
    ("a.test", &["POST"], "/pay"),
    ("c.test", &["GET", "HEAD", "PUT"], "/open/**"),
];
const DENIED: &str = "/pub/secret/**";

/// A request may arrive after its client has gone, but not this many inputs later.
const ROUNDS: u64 = 20;

#[derive(Debug)]
pub struct ReceivedHead {
    pub scheme: &'static str,
    pub method: String,
    pub target: String,
    pub fields: Vec<(String, String)>,
}

pub struct Oracle {
    /// The origin has panicked.
    pub failed: bool,
    path: PathBuf,
    log: Option<BufReader<File>>,
    line: Vec<u8>,
    /// Requests that are recorded as allowed and have not arrived, each with its round.
    recorded: Vec<(String, u64)>,
    round: u64,
    requests: usize,
}

impl Oracle {
    pub fn new(path: PathBuf) -> Self {
        Self {
            failed: false,
            path,
            log: None,
            line: Vec::new(),
            recorded: Vec::new(),
            round: 0,
            requests: 0,
        }
    }

    pub fn head(&mut self, head: &ReceivedHead) {
        let [host] = head.all("host")[..] else {
            panic!("not one host: {head:?}");
        };
        let port = if head.scheme == "http" { ":80" } else { ":443" };
        let host = host.strip_suffix(port).unwrap_or(host);
        let host = host.trim_end_matches('.').to_ascii_lowercase();
        assert!(head.target.starts_with('/'), "{head:?}");
        for method in head.methods() {
            for path in served(head.path()) {
                let allows = |(name, methods, pattern): &(&str, &[&str], &str)| {
                    *name == host
                        && methods.contains(&&*method)
                        && Pattern::new(pattern).allows(&path)
                };
                let allowed = ALLOWED.iter().any(allows) && !Pattern::new(DENIED).denies(&path);
                assert!(allowed, "{method} {path} got through: {head:?}");
            }
        }

        let keys = format!("{head:?}").matches(KEY[0]).count();
        assert_eq!(keys, usize::from(host == "a.test"), "{head:?}");
        if keys > 0 {
            let own = format!("Bearer {}", KEY.concat());
            assert_eq!(head.all("authorization"), [own]);
            assert!(head.all("cookie").is_empty() && head.all("x-api-key").is_empty());
        }
        assert!(head.all("proxy-authorization").is_empty());

        self.read_log();
        let request = summary([&head.method, head.scheme, &host, head.path()]);
        let record = (self.recorded.iter()).position(|(it, _)| is_record_of(it, &request));
        let record = record.unwrap_or_else(|| panic!("no record of {head:?}"));
        self.recorded.remove(record);
    }

    pub fn body(&mut self, head: &ReceivedHead, body: &[u8]) {
        let pays = served(head.path()).iter().any(|path| path == "/pay");
        if pays && head.all("content-encoding").is_empty() {
            // A number that is too large for `Value` is an error here too.
            match serde_json::from_slice::<Value>(body) {
                Ok(json) => assert!(json["amount"].as_f64().unwrap() <= 100.0, "{json}"),
                Err(error) => assert!(error.to_string().contains("out of range"), "{error}"),
            }
        }
        self.requests += 1;
    }

    /// How many whole requests have arrived since the last call.
    pub fn close_round(&mut self) -> usize {
        assert!(!self.failed, "the origin saw what it should not");
        self.read_log();
        self.round += 1;
        (self.recorded).retain(|(_, round)| round + ROUNDS > self.round);
        std::mem::take(&mut self.requests)
    }

    fn read_log(&mut self) {
        let open = || BufReader::new(File::open(&self.path).unwrap());
        let log = self.log.get_or_insert_with(open);
        while log.read_until(b'\n', &mut self.line).unwrap() > 0 && self.line.ends_with(b"\n") {
            let record: Value = serde_json::from_slice(&self.line).unwrap();
            self.line.clear();
            if record["event"] == "request" && record["verdict"] == "allow" {
                let text = |key| record[key].as_str().unwrap();
                let request = summary(["method", "scheme", "host", "path"].map(text));
                self.recorded.push((request, self.round));
            }
        }
    }
}

/// Short enough to be unaffected by the log's truncation.
fn summary(parts: [&str; 4]) -> String {
    parts.join(" ").chars().take(120).collect()
}

/// The log masks the secret, whose encoded forms a fuzzer can learn from our comparisons.
fn is_record_of(record: &str, request: &str) -> bool {
    let mut pairs = record.bytes().zip(request.bytes());
    record.len() == request.len() && pairs.all(|(shown, sent)| shown == sent || shown == b'*')
}

impl ReceivedHead {
    pub fn all(&self, name: &str) -> Vec<&str> {
        let named = self.fields.iter().filter(|(it, _)| it == name);
        named.map(|(_, value)| value.as_str()).collect()
    }

    fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }

    /// The request's method, and any method overrides.
    fn methods(&self) -> Vec<String> {
        let query = self.target.split_once('?').unwrap_or_default().1;
        let pairs = form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == "_method");
        let mut others = Vec::from_iter(pairs.map(|(_, value)| value.into_owned()));
        let overrides = self.all("x-http-method-override");
        others.extend(overrides.into_iter().map(Into::into));
        let others = others.iter().map(|it| it.trim().to_ascii_uppercase());
        let others = others.filter(|it| !it.is_empty());
        others.chain([self.method.clone()]).collect()
    }
}
