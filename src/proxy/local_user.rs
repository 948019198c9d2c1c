//! Every user of a machine can reach its loopback. Where clients need no login, the owner of the
//! client's socket says whether it may use the secrets.

use std::io;
use std::net::SocketAddr;

use tokio::net::TcpStream;

use super::Door;
use super::door::redirected_from;
use crate::common::refusal::Refusal;
use crate::net::netlink::Netlink;

#[derive(Clone, Copy, Default)]
pub enum LocalUser {
    /// Also a client that is not asked, such as one on another machine.
    #[default]
    Served,
    Other,
    Unknown,
}

/// One for each listener.
pub struct UserLookup<'a> {
    served: &'a [u32],
    is_transparent: bool,
    diag: io::Result<Netlink>,
}

impl<'a> UserLookup<'a> {
    pub fn new(served: &'a [u32], door: &Door) -> Self {
        Self {
            served,
            is_transparent: matches!(door, Door::Transparent),
            diag: Netlink::sock_diag(),
        }
    }

    /// The kernel answers within the call, so this does not block.
    pub fn of(&self, stream: &TcpStream, client: SocketAddr) -> LocalUser {
        let canonical = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
        let (Ok(local), Ok(diag)) = (stream.local_addr(), &self.diag) else {
            return LocalUser::Unknown;
        };
        let redirected = self.is_transparent.then(|| redirected_from(stream));
        let server = redirected.flatten().unwrap_or(local);
        match diag.tcp_socket(canonical(client), canonical(server)) {
            Ok(socket) if self.served.contains(&socket.uid) => LocalUser::Served,
            Ok(_) => LocalUser::Other,
            Err(_) => LocalUser::Unknown,
        }
    }
}

impl LocalUser {
    pub fn check(self) -> Result<(), Refusal> {
        let why = match self {
            Self::Served => return Ok(()),
            Self::Other => {
                "it comes from another user than the gateway's; its operator can name the user \
                 with `serve --agent-uid`, or pass --allow-anonymous without --agent-uid"
            }
            Self::Unknown => {
                "the system does not say which user it comes from; the gateway's operator can \
                 allow AF_NETLINK, or pass --allow-anonymous without --agent-uid"
            }
        };
        Err(Refusal::Unauthenticated(why.into()))
    }
}
