//! One netlink(7) request, and the kernel's one reply.

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use socket2::Socket;

const HEADER: usize = 16;
const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 1;
pub const NLM_F_ACK: u16 = 4;
pub const NLM_F_CREATE: u16 = 0x400;

pub struct Netlink(Socket);

impl Netlink {
    pub fn new(socket: OwnedFd) -> Self {
        Self(socket.into())
    }

    /// Returns the reply's payload.
    pub fn request(&self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
        let length = (HEADER + payload.len()) as u32;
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
            let error = i32::from_ne_bytes(field(reply, HEADER)?);
            if error != 0 {
                return Err(io::Error::from_raw_os_error(-error));
            }
        }
        Ok(reply.get(HEADER..).unwrap_or_default().to_vec())
    }
}

pub fn field<const N: usize>(message: &[u8], offset: usize) -> io::Result<[u8; N]> {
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
