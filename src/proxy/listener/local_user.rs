//! Finds the user who owns a loopback client's socket. Every user of a machine can reach loopback,
//! so without a login that is the only thing that protects the secrets.

use std::io;
use std::net::SocketAddr;

use tokio::net::TcpStream;

use super::ListenerKind;
use super::transparent::original_destination;
use crate::net::netlink::Netlink;
use crate::proxy::peer::LocalUser;

pub struct UserLookup<'a> {
    served: &'a [u32],
    is_transparent: bool,
    diag: io::Result<Netlink>,
}

impl<'a> UserLookup<'a> {
    pub fn new(served: &'a [u32], listener_kind: &ListenerKind) -> Self {
        Self {
            served,
            is_transparent: matches!(listener_kind, ListenerKind::Transparent),
            diag: Netlink::sock_diag(),
        }
    }

    /// The kernel answers within the call, so this does not block.
    pub fn of(&self, stream: &TcpStream, client: SocketAddr) -> LocalUser {
        let canonical = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
        let (Ok(local), Ok(diag)) = (stream.local_addr(), &self.diag) else {
            return LocalUser::Unknown;
        };
        let redirected = self.is_transparent.then(|| original_destination(stream));
        let server = redirected.flatten().unwrap_or(local);
        match diag.tcp_socket_owner(canonical(client), canonical(server)) {
            Ok(socket) if self.served.contains(&socket.uid) => LocalUser::Served,
            Ok(_) => LocalUser::Other,
            Err(_) => LocalUser::Unknown,
        }
    }
}
