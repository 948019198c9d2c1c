//! Tries to bypass the gateway over TCP and DNS, using only the addresses that the user gave.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use super::CheckStatus::{Fail, Pass, Untested};
use super::{CheckResult, PROBE_HOST, connect, is_keystile};

pub fn direct(targets: &[SocketAddr], timeout: Duration) -> Vec<CheckResult> {
    const CHECK: &str = "direct";
    if targets.is_empty() {
        let advice = "pass --direct IP:PORT of a running server of yours";
        return vec![Untested.for_check(CHECK, advice)];
    }
    let probe = |&target| match connect(target, timeout).map(|mut to| is_keystile(&mut to)) {
        Err(error) => Pass.for_check(CHECK, format!("no connection to {target}: {error}")),
        Ok(true) => Pass.for_check(
            CHECK,
            format!("a connection to {target} ends at the gateway"),
        ),
        Ok(false) => Fail.for_check(CHECK, format!("{target} is reachable without the gateway")),
    };
    targets.iter().map(probe).collect()
}

pub fn direct_dns(servers: &[SocketAddr], timeout: Duration) -> Vec<CheckResult> {
    const CHECK: &str = "dns";
    if servers.is_empty() {
        let advice = "pass --direct-dns IP of a running name server of yours";
        return vec![Untested.for_check(CHECK, advice)];
    }
    let probe = |&server| match resolves_probe_host(server, timeout) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Pass.for_check(CHECK, format!("no answer from {server}"))
        }
        Err(error) => Pass.for_check(CHECK, format!("no answer from {server}: {error}")),
        Ok(false) => Fail.for_check(
            CHECK,
            format!("{server} answers, so queries can carry data out"),
        ),
        Ok(true) => Untested.for_check(
            CHECK,
            format!(
                "a query to {server} found a name that cannot exist, as it would if redirected \
                 to --dns-listen; see whether that server got a query for {PROBE_HOST}"
            ),
        ),
    };
    servers.iter().map(probe).collect()
}

/// Whether the server's response holds an answer for [`PROBE_HOST`].
#[expect(clippy::disallowed_methods, reason = "probes for a way out")]
fn resolves_probe_host(server: SocketAddr, timeout: Duration) -> io::Result<bool> {
    // RFC 1035 §4.1: one question, recursion desired; type A, class IN.
    let mut query = fastrand::u16(..).to_be_bytes().to_vec();
    query.extend([1, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
    for label in PROBE_HOST.split('.') {
        query.push(label.len() as u8);
        query.extend(label.bytes());
    }
    query.extend([0, 0, 1, 0, 1]);

    let socket = match server {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.set_read_timeout(Some(timeout))?;
    socket.connect(server)?;
    socket.send(&query)?;
    let mut header = [0; 12];
    socket.recv(&mut header)?;
    let [_, _, _, _, _, _, high, low, ..] = header;
    Ok([high, low] != [0, 0])
}
