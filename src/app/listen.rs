//! Listening sockets, and how many connections the process can afford.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket};

use crate::net::descriptors;
use crate::proxy::BACKLOG;

pub enum Listen {
    Address(SocketAddr),
    /// Bound already, perhaps in a sandbox's network namespace.
    Socket(std::net::TcpListener),
}

impl Listen {
    pub fn address(&self) -> std::io::Result<SocketAddr> {
        match self {
            Self::Address(address) => Ok(*address),
            Self::Socket(socket) => socket.local_addr(),
        }
    }

    pub fn open(self) -> anyhow::Result<TcpListener> {
        match self {
            Self::Address(address) => bind(address),
            Self::Socket(socket) => {
                socket.set_nonblocking(true)?;
                Ok(socket.try_into()?)
            }
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "the gateway's listeners")]
pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

/// How a client on this machine reaches a listener.
pub fn local_url(mut address: SocketAddr, tls: bool) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    format!("{}://{address}", if tls { "https" } else { "http" })
}

/// Raises the descriptor limit as far as is allowed, and returns how many of the `wanted`
/// connections fit under it, each with one to an origin.
pub fn connection_cap(wanted: usize) -> usize {
    descriptors::raise_limit();
    let (limit, fit) = (descriptors::limit(), descriptors::for_clients());
    if fit < wanted {
        tracing::info!("the limit of {limit} open files leaves room for {fit} connections");
    }
    wanted.min(fit)
}
