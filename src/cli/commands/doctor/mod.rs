//! `keystile doctor`: tests a sandbox's isolation from inside it.

mod bypass;
mod gateway;
mod leaks;
mod secret_patterns;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;
use serde_json::json;

use crate::cli::Outcome;
use crate::cli::flags::{parse_name_server, parse_positive_duration};
use crate::common::text::printable;

/// Test a sandbox's walls, from inside it
///
/// Checks that the gateway is reachable and trusted, that direct connections and direct DNS fail,
/// and that no real-looking secret is within reach. It contacts only the gateway and the addresses
/// that you give. Exit status 1 means that a check failed.
#[derive(clap::Args)]
pub struct DoctorArgs {
    /// The gateway's URL [default: from HTTPS_PROXY]
    #[arg(long, env = "KEYSTILE_PROXY", value_name = "URL")]
    #[arg(hide_env_values = true)]
    proxy: Option<String>,
    /// IP:PORT of a server of yours that the sandbox must not reach (repeatable)
    #[arg(long, env = "KEYSTILE_DIRECT", value_name = "ADDR")]
    #[arg(value_delimiter = ',')]
    direct: Vec<SocketAddr>,
    /// IP[:PORT] of a name server of yours that the sandbox must not reach (repeatable)
    #[arg(long, env = "KEYSTILE_DIRECT_DNS", value_name = "ADDR", value_delimiter = ',', value_parser = parse_name_server)]
    direct_dns: Vec<SocketAddr>,
    /// A variable or file that is known to hold no real secret (repeatable)
    #[arg(long, env = "KEYSTILE_IGNORE", value_name = "NAME")]
    ignore: Vec<String>,
    /// How long to wait for each address
    #[arg(long, env = "KEYSTILE_PROBE_TIMEOUT", value_name = "D", default_value = "3s", value_parser = parse_positive_duration)]
    probe_timeout: Duration,
    /// Print the report as JSON
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

#[derive(Serialize)]
struct CheckResult {
    check: &'static str,
    result: CheckStatus,
    /// Never holds a secret, or any part of one.
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum CheckStatus {
    Pass,
    Fail,
    Untested,
}

impl CheckStatus {
    fn for_check(self, check: &'static str, detail: impl Into<String>) -> CheckResult {
        CheckResult {
            check,
            result: self,
            detail: detail.into(),
        }
    }
}

pub fn run(args: DoctorArgs) -> anyhow::Result<Outcome> {
    let from_environment = || {
        let names = ["https_proxy", "HTTPS_PROXY"].into_iter();
        (names.flat_map(std::env::var)).find(|url| !url.is_empty())
    };
    let proxy = args.proxy.or_else(from_environment);
    let mut checks = gateway::check(proxy.as_deref(), args.probe_timeout);
    checks.extend(bypass::direct(&args.direct, args.probe_timeout));
    checks.extend(bypass::direct_dns(&args.direct_dns, args.probe_timeout));
    checks.extend(leaks::check(&args.ignore));

    let count = |verdict| checks.iter().filter(|c| c.result == verdict).count();
    let [passed, failed, untested] =
        [CheckStatus::Pass, CheckStatus::Fail, CheckStatus::Untested].map(count);
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{:#}", json!({ "ok": failed == 0, "checks": checks }))?;
    } else {
        for check in &checks {
            let word = match check.result {
                CheckStatus::Pass => "pass",
                CheckStatus::Fail => "FAIL",
                CheckStatus::Untested => "untested",
            };
            let detail = printable(&check.detail);
            writeln!(out, "{word:<8}  {:<11}  {detail}", check.check)?;
        }
        writeln!(out, "{passed} passed, {failed} failed, {untested} untested")?;
    }
    Ok((failed == 0).into())
}

/// RFC 6761: no such name can exist.
const PROBE_HOST: &str = "doctor.keystile.invalid";
const MAX_HEAD: usize = 16 * 1024;

trait BlockingStream: Read + Write {}
impl<T: Read + Write> BlockingStream for T {}

#[expect(clippy::disallowed_methods, reason = "probes for a way out")]
fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    Ok(stream)
}

/// Keystile refuses a dot segment under any policy, so this request goes no further.
fn is_keystile(stream: &mut dyn BlockingStream) -> bool {
    let request = format!("GET /keystile-doctor/.. HTTP/1.1\r\nHost: {PROBE_HOST}\r\n\r\n");
    let head = send_request(stream, &request).unwrap_or_default();
    head.to_ascii_lowercase().contains("\r\nkeystile-refusal:")
}

/// Sends the request and returns the response head, reading no byte past it.
fn send_request(stream: &mut dyn BlockingStream, request: &str) -> anyhow::Result<String> {
    stream.write_all(request.as_bytes())?;
    stream.flush()?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        ensure!(head.len() < MAX_HEAD, "the reply is not HTTP");
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}
