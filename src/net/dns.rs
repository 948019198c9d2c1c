//! A DNS server for sandboxes whose traffic is redirected to the gateway. It answers every name
//! with the same address and forwards nothing, so a query cannot carry data out.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_resolver::proto::rr::{DNSClass, RData, Record};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::common::runtime::capacity::{CapacityCounter, FairShareGuard};

const TTL: u32 = 60;
const MAX_QUERY: usize = 1232;
/// TCP connections in all. One client address may use half of what the others leave free.
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(5);

pub struct StubDnsServer {
    udp: UdpSocket,
    tcp: TcpListener,
    answers: Arc<[IpAddr]>,
}

impl StubDnsServer {
    #[expect(clippy::disallowed_methods, reason = "the DNS listener")]
    pub async fn bind(address: SocketAddr, answers: &[IpAddr]) -> std::io::Result<Self> {
        let tcp = TcpListener::bind(address).await?;
        let udp = UdpSocket::bind(tcp.local_addr()?).await?;
        let answers = answers.into();
        Ok(Self { udp, tcp, answers })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.udp.local_addr()
    }

    pub async fn run(self) {
        tokio::join!(self.serve_udp(), self.serve_tcp());
    }

    #[expect(clippy::disallowed_methods, reason = "answers the query's sender")]
    async fn serve_udp(&self) {
        let mut buffer = [0; MAX_QUERY];
        loop {
            if let Ok((length, peer)) = self.udp.recv_from(&mut buffer).await
                && let Some(query) = buffer.get(..length)
                && let Some(reply) = answer(query, &self.answers)
            {
                let _ = self.udp.send_to(&reply, peer).await;
            }
        }
    }

    async fn serve_tcp(&self) {
        let total = CapacityCounter::default();
        let mut by_address = HashMap::<IpAddr, CapacityCounter>::new();
        loop {
            let Ok((stream, peer)) = self.tcp.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            by_address.retain(|_, count| count.get() > 0);
            let mut slot = FairShareGuard::empty(by_address.entry(peer.ip()).or_default(), &total);
            if !slot.grow(1, MAX_CONNECTIONS) {
                continue;
            }
            let answers = self.answers.clone();
            tokio::spawn(async move {
                let serving = serve_connection(stream, &answers);
                let _ = tokio::time::timeout(CONNECTION_LIFETIME, serving).await;
                drop(slot);
            });
        }
    }
}

/// Over TCP, each message follows its length (RFC 1035 §4.2.2).
async fn serve_connection(mut stream: TcpStream, answers: &[IpAddr]) -> Option<()> {
    let mut buffer = [0; MAX_QUERY];
    loop {
        let query = buffer.get_mut(..stream.read_u16().await.ok()?.into())?;
        stream.read_exact(query).await.ok()?;
        let reply = answer(query, answers)?;
        let length = u16::try_from(reply.len()).ok()?.to_be_bytes();
        let framed = [&length, reply.as_slice()].concat();
        stream.write_all(&framed).await.ok()?;
    }
}

/// Returns `None` for anything but a query, so that two servers cannot be made to loop.
pub fn answer(query: &[u8], answers: &[IpAddr]) -> Option<Vec<u8>> {
    let query = Message::from_vec(query)
        .ok()
        .filter(|query| query.metadata.message_type == MessageType::Query)?;
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    match query.queries.as_slice() {
        [ask] if query.metadata.op_code == OpCode::Query && ask.query_class() == DNSClass::IN => {
            for data in answers.iter().map(|&ip| RData::from(ip)) {
                if data.record_type() == ask.query_type() {
                    reply.add_answer(Record::from_rdata(ask.name().clone(), TTL, data));
                }
            }
            reply.add_query(ask.clone());
        }
        _ => reply.metadata.response_code = ResponseCode::NotImp,
    }
    reply.to_vec().ok()
}
