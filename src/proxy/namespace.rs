//! What the data path needs of a sandbox whose network namespace it can see, as under `run`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::common::target::Host;

pub trait Namespace: Send + Sync {
    /// A new TCP socket inside, of the same family as `peer`. It may block.
    fn tcp_socket(&self, peer: IpAddr) -> io::Result<OwnedFd>;

    /// Where `host` is inside, if it is a name or address of the sandbox itself. Otherwise empty.
    fn own_addresses(&self, host: &Host) -> Vec<IpAddr>;

    /// The listed name that the sandbox's resolver gave this address.
    fn name_at(&self, address: IpAddr) -> Option<Host>;

    /// The path of the program that holds the client's end of a connection.
    fn program(&self, client: SocketAddr, server: SocketAddr) -> oneshot::Receiver<PathBuf>;
}

/// Connects to a server inside. The socket is the sandbox's, so no address can lead to the host.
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
