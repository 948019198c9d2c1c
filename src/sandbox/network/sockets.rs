//! Sockets in the sandbox's network namespace. A socket stays in the namespace in which it was
//! created, so a helper process, started lazily, creates them there and passes them out.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::net::netlink::{AF_NETLINK, NETLINK_SOCK_DIAG};
use crate::proxy::BACKLOG;
use crate::sandbox::InternalStage;
use crate::sandbox::fd_passing::{receive_descriptor, send_descriptor};
use crate::sandbox::namespace_helper::{self, NamespaceHelper};

const NETLINK_ROUTE: i32 = 0;
const OWN_NAMESPACE: &str = "/proc/self/ns/net";

#[derive(Clone, Copy)]
pub enum NetNamespace {
    Sandbox,
    /// A second namespace, with no process and no interface but the veth pair to the sandbox.
    Gateway,
}

#[derive(Clone, Copy)]
pub enum SocketKind {
    Tcp4,
    Tcp6,
    Route,
    SockDiag,
    /// Not a socket: the namespace's own descriptor.
    Namespace,
}

impl SocketKind {
    const ALL: [Self; 5] = [
        Self::Tcp4,
        Self::Tcp6,
        Self::Route,
        Self::SockDiag,
        Self::Namespace,
    ];

    pub fn tcp(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::Tcp4,
            IpAddr::V6(_) => Self::Tcp6,
        }
    }

    #[expect(clippy::disallowed_methods, reason = "a socket inside the sandbox")]
    fn open(self) -> io::Result<OwnedFd> {
        let (domain, kind, protocol) = match self {
            Self::Tcp4 => (Domain::IPV4, Type::STREAM, 0),
            Self::Tcp6 => (Domain::IPV6, Type::STREAM, 0),
            Self::Route => (AF_NETLINK.into(), Type::DGRAM, NETLINK_ROUTE),
            Self::SockDiag => (AF_NETLINK.into(), Type::DGRAM, NETLINK_SOCK_DIAG),
            Self::Namespace => return Ok(File::open(OWN_NAMESPACE)?.into()),
        };
        Ok(Socket::new(domain, kind, Some(protocol.into()))?.into())
    }
}

pub struct NamespaceSockets {
    procfs: OwnedFd,
    helper: Mutex<Option<NamespaceHelper>>,
}

impl NamespaceSockets {
    pub fn new(procfs: OwnedFd) -> Self {
        Self {
            procfs,
            helper: Mutex::default(),
        }
    }

    pub fn procfs(&self) -> BorrowedFd<'_> {
        self.procfs.as_fd()
    }

    /// This process owns the sandbox's user namespace, so it may bind any port there.
    #[expect(clippy::disallowed_methods, reason = "a forwarded port")]
    pub fn listen(&self, side: NetNamespace, address: SocketAddr) -> io::Result<TcpListener> {
        let socket = Socket::from(self.open(side, SocketKind::tcp(address.ip()))?);
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG.cast_signed())?;
        Ok(socket.into())
    }

    /// Blocks until the helper answers with an errno, or with zero and the descriptor.
    pub fn open(&self, side: NetNamespace, kind: SocketKind) -> io::Result<OwnedFd> {
        let mut helper = self.helper.lock();
        let NamespaceHelper { socket, .. } = match &mut *helper {
            Some(helper) => helper,
            none => {
                let new = NamespaceHelper::spawn(InternalStage::Network);
                let new = new.map_err(io::Error::other)?;
                new.attach(self.procfs())?;
                none.insert(new)
            }
        };
        socket.write_all(&[side as u8, kind as u8])?;
        let mut error = [0; 4];
        socket.read_exact(&mut error)?;
        match i32::from_ne_bytes(error) {
            0 => receive_descriptor(socket),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }
}

pub fn run_helper() -> anyhow::Result<()> {
    let mut socket = match namespace_helper::enter("net") {
        // A command may end right after its first connection.
        Err(error) if matches!(error.downcast_ref(), Some(&(Errno::NOENT | Errno::SRCH))) => {
            return Ok(());
        }
        Err(error) => return Err(error),
        Ok(None) => return Ok(()),
        Ok(Some(socket)) => socket,
    };
    let sandbox = File::open(OWN_NAMESPACE)?;
    let mut gateway = None;
    let mut request = [0; 2];
    while socket.read_exact(&mut request).is_ok() {
        let [side, kind] = request;
        let kind = SocketKind::ALL.into_iter().find(|&it| it as u8 == kind);
        let opened = match kind {
            None => Err(Errno::INVAL.into()),
            Some(kind) if side == NetNamespace::Sandbox as u8 => kind.open(),
            Some(kind) => {
                let opened = enter_or_create(&mut gateway).and_then(|()| kind.open());
                namespace_helper::setns(sandbox.as_fd())?;
                opened
            }
        };
        let number = |error: &io::Error| error.raw_os_error().unwrap_or(Errno::IO.raw_os_error());
        let answered = (socket.write_all(&opened.as_ref().err().map_or(0, number).to_ne_bytes()))
            .and_then(|()| opened.map_or(Ok(()), |it| send_descriptor(&socket, it.as_fd())));
        if answered.is_err() {
            break;
        }
    }
    Ok(())
}

fn enter_or_create(namespace: &mut Option<File>) -> io::Result<()> {
    match namespace {
        Some(namespace) => namespace_helper::setns(namespace.as_fd()),
        None => {
            unshare()?;
            *namespace = Some(File::open(OWN_NAMESPACE)?);
            Ok(())
        }
    }
}

#[cfg(target_os = "linux")]
#[expect(deprecated, reason = "only unsharing the descriptor table is unsound")]
fn unshare() -> io::Result<()> {
    use rustix::thread::{UnshareFlags, unshare};
    Ok(unshare(UnshareFlags::NEWNET)?)
}

#[cfg(not(target_os = "linux"))]
fn unshare() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
