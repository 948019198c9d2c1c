//! A resolver that logs every query and knows only loopback addresses.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::{RUNTIME, text};

/// Names that start with `missing.` do not exist; every other name is 127.0.0.1. Those that start
/// with `silent.` get no answer, with `no-aaaa.` or `no-a.` none for that type, and with `dual.` or
/// `no-a.` are also ::1.
pub struct Dns {
    pub address: SocketAddr,
    queries: Arc<Mutex<Vec<String>>>,
    task: JoinHandle<()>,
}

impl Dns {
    pub fn start() -> Self {
        #[expect(clippy::disallowed_methods, reason = "the test's own server")]
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        let queries = Arc::<Mutex<Vec<String>>>::default();
        Self {
            address: socket.local_addr().unwrap(),
            task: RUNTIME.spawn(serve(socket, queries.clone())),
            queries,
        }
    }

    /// The names asked for so far.
    pub fn queries(&self) -> Vec<String> {
        self.queries.lock().clone()
    }
}

impl Drop for Dns {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[expect(clippy::disallowed_methods, reason = "the test's own server")]
async fn serve(socket: UdpSocket, queries: Arc<Mutex<Vec<String>>>) {
    let socket = tokio::net::UdpSocket::from_std(socket).unwrap();
    let mut query = [0; 1500];
    while let Ok((_, peer)) = socket.recv_from(&mut query).await {
        let (name, answer) = answer(&query);
        queries.lock().push(name);
        if let Some(answer) = answer {
            socket.send_to(&answer, peer).await.unwrap();
        }
    }
}

/// The message format is that of RFC 1035 §4.1.
fn answer(query: &[u8]) -> (String, Option<Vec<u8>>) {
    let (mut labels, mut at) = (Vec::new(), 12);
    while query[at] != 0 {
        let end = at + 1 + usize::from(query[at]);
        labels.push(text(&query[at + 1..end]).to_lowercase());
        at = end;
    }
    let name = labels.join(".");
    let exists = !name.starts_with("missing.");
    let kind = query[at + 2];
    let (a, aaaa) = (kind == 1, kind == 28);
    let address = match labels.first().map_or("", String::as_str) {
        "silent" => return (name, None),
        "no-aaaa" if aaaa => return (name, None),
        "no-a" if a => return (name, None),
        "dual" | "no-a" if aaaa => Ipv6Addr::LOCALHOST.octets().to_vec(),
        _ if exists && a => vec![127, 0, 0, 1],
        _ => Vec::new(),
    };
    let has_address = !address.is_empty();

    let mut message = query[..2].to_vec();
    message.extend([0x81, if exists { 0x80 } else { 0x83 }]);
    message.extend([0, 1, 0, u8::from(has_address), 0, 0, 0, 0]);
    message.extend(&query[12..at + 5]);
    if has_address {
        message.extend([0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 60, 0, address.len() as u8]);
        message.extend(address);
    }
    (name, Some(message))
}
