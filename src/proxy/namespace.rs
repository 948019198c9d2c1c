//! The data path's access to a sandbox's network namespace, as under `run`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::common::Host;

pub trait Namespace: Send + Sync {
    /// A new TCP socket in the namespace, of the same address family as `peer`. It may block.
    fn tcp_socket(&self, peer: IpAddr) -> io::Result<OwnedFd>;

    /// The addresses of `host`, if it names the sandbox itself. Otherwise empty.
    fn own_addresses(&self, host: &Host) -> Vec<IpAddr>;

    /// The host name for which the sandbox's resolver returned this address.
    fn name_at(&self, address: IpAddr) -> Option<Host>;

    /// The path of the program that holds the client's end of a connection.
    fn program(&self, client: SocketAddr, server: SocketAddr) -> oneshot::Receiver<PathBuf>;
}

/// Connects to a server in the sandbox. The socket is in its namespace, so cannot reach the host.
#[expect(clippy::disallowed_methods, reason = "a socket inside the sandbox")]
pub(super) async fn connect(
    namespace: &Arc<dyn Namespace>,
    addresses: &[IpAddr],
    port: u16,
) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for &address in addresses {
        let namespace = namespace.clone();
        let attempt = async {
            let socket = spawn_blocking(move || namespace.tcp_socket(address)).await??;
            let socket = std::net::TcpStream::from(socket);
            socket.set_nonblocking(true)?;
            socket.set_nodelay(true)?;
            let socket = TcpSocket::from_std_stream(socket);
            socket.connect(SocketAddr::new(address, port)).await
        };
        match attempt.await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
