//! A client's address, put in words once for all its records.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

#[derive(Clone)]
pub struct Peer {
    ip: IpAddr,
    text: Arc<str>,
}

impl Peer {
    pub fn new(address: SocketAddr) -> Self {
        let ip = address.ip().to_canonical();
        let text = SocketAddr::new(ip, address.port()).to_string().into();
        Self { ip, text }
    }

    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
