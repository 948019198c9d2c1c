//! Sends one netlink(7) request and reads the kernel's response.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use socket2::{Socket, Type};

pub const AF_NETLINK: i32 = 16;
pub const NETLINK_SOCK_DIAG: i32 = 4;
const HEADER_LEN: usize = 16;
const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 1;
pub const NLM_F_ACK: u16 = 4;
pub const NLM_F_CREATE: u16 = 0x400;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
/// Offsets in `struct inet_diag_msg`.
const STATE: usize = 1;
const UID: usize = 64;
const INODE: usize = 68;

pub struct Netlink(Socket);

pub struct SocketOwner {
    pub uid: u32,
    pub inode: u32,
}

impl Netlink {
    pub fn new(socket: OwnedFd) -> Self {
        Self(socket.into())
    }

    /// Opens a socket for `tcp_socket_owner`, in this thread's network namespace.
    #[expect(clippy::disallowed_methods, reason = "reaches only the kernel")]
    pub fn sock_diag() -> io::Result<Self> {
        let protocol = Some(NETLINK_SOCK_DIAG.into());
        Socket::new(AF_NETLINK.into(), Type::DGRAM, protocol).map(Self)
    }

    /// Looks up who owns the client's end of a connection, by sock_diag(7).
    pub fn tcp_socket_owner(
        &self,
        client: SocketAddr,
        server: SocketAddr,
    ) -> io::Result<SocketOwner> {
        let (family, mut source) = family_and_bytes(client.ip());
        let (_, mut destination) = family_and_bytes(server.ip());
        source.resize(16, 0);
        destination.resize(16, 0);
        // `struct inet_diag_req_v2`: in any state, on any interface, with no cookie.
        let request = [
            &[family, IPPROTO_TCP, 0, 0][..],
            &[0xff; 4],
            &client.port().to_be_bytes(),
            &server.port().to_be_bytes(),
            &source,
            &destination,
            &[0; 4],
            &[0xff; 8],
        ];
        let reply = self.request(SOCK_DIAG_BY_FAMILY, 0, &request.concat())?;
        let number = |offset| field(&reply, offset).map(u32::from_ne_bytes);
        match (field(&reply, STATE)?, number(INODE)?, number(UID)?) {
            // The client has closed its socket. The kernel reports what remains as owned by root.
            ([TCP_LISTEN], ..) | (_, 0, _) => Err(io::ErrorKind::NotFound.into()),
            (_, inode, uid) => Ok(SocketOwner { uid, inode }),
        }
    }

    /// Returns the response's payload.
    pub fn request(&self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
        let length = (HEADER_LEN + payload.len()) as u32;
        let message = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &(flags | NLM_F_REQUEST).to_ne_bytes(),
            &[0; 8],
            payload,
        ];
        self.0.send(&message.concat())?;
        let mut reply = [0; 1024];
        let length = (&self.0).read(&mut reply)?;
        let reply = reply.get(..length).unwrap_or_default();
        if u16::from_ne_bytes(field(reply, 4)?) == NLMSG_ERROR {
            // Zero is an acknowledgement.
            let error = i32::from_ne_bytes(field(reply, HEADER_LEN)?);
            if error != 0 {
                return Err(io::Error::from_raw_os_error(-error));
            }
        }
        Ok(reply.get(HEADER_LEN..).unwrap_or_default().to_vec())
    }
}

fn field<const N: usize>(message: &[u8], offset: usize) -> io::Result<[u8; N]> {
    let bytes = message.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.copied().ok_or(io::ErrorKind::UnexpectedEof.into())
}

/// A `struct rtattr` with its value, padded.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (4 + value.len()) as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// `AF_INET` or `AF_INET6`, and the address's bytes.
pub fn family_and_bytes(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (2, address.octets().into()),
        IpAddr::V6(address) => (10, address.octets().into()),
    }
}
