//! Finds the program behind a connection: sock_diag(7) gives the inode of the client's socket, and
//! the sandbox's /proc shows which process has it open.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, mpsc};

use rustix::fs::{Dir, Mode, OFlags, openat, readlinkat};
use tokio::sync::oneshot;

use super::sockets::{NamespaceSockets, NetNamespace, SocketKind};
use crate::net::netlink::Netlink;

/// A process's next socket usually gets a descriptor at most this far above its last one.
const NEARBY: u32 = 8;

pub struct ProgramFinder {
    sockets: Arc<NamespaceSockets>,
    /// Feeds the lookup thread, which starts with the first connection.
    queue: OnceLock<mpsc::Sender<ProgramLookup>>,
}

struct ProgramLookup {
    client: SocketAddr,
    server: SocketAddr,
    response: oneshot::Sender<PathBuf>,
}

/// Lookups by their socket's inode.
type PendingLookups = HashMap<u32, oneshot::Sender<PathBuf>>;

struct ProcSearch<'a> {
    procfs: BorrowedFd<'a>,
    /// The process id and descriptor of the last match.
    last: Option<(u32, u32)>,
}

impl ProgramFinder {
    pub fn new(sockets: Arc<NamespaceSockets>) -> Self {
        Self {
            sockets,
            queue: OnceLock::new(),
        }
    }

    /// The channel closes without a value if the program cannot be found.
    pub fn find(&self, client: SocketAddr, server: SocketAddr) -> oneshot::Receiver<PathBuf> {
        let queue = self.queue.get_or_init(|| {
            let (queue, lookups) = mpsc::channel();
            let sockets = self.sockets.clone();
            let _ = std::thread::Builder::new().spawn(move || serve(&sockets, &lookups));
            queue
        });
        let (response, found) = oneshot::channel();
        let _ = queue.send(ProgramLookup {
            client,
            server,
            response,
        });
        found
    }
}

/// Lookups that arrive together share one pass over /proc.
fn serve(sockets: &NamespaceSockets, lookups: &mpsc::Receiver<ProgramLookup>) -> io::Result<()> {
    let diag = Netlink::new(sockets.open(NetNamespace::Sandbox, SocketKind::SockDiag)?);
    let mut search = ProcSearch {
        procfs: sockets.procfs(),
        last: None,
    };
    while let Ok(first) = lookups.recv() {
        let batch = [first].into_iter().chain(lookups.try_iter());
        let wanted = |lookup: ProgramLookup| {
            let socket = diag.tcp_socket_owner(lookup.client, lookup.server).ok()?;
            Some((socket.inode, lookup.response))
        };
        search.run(batch.filter_map(wanted).collect());
    }
    Ok(())
}

impl ProcSearch<'_> {
    /// Tries the likely descriptors, then every process from the newest.
    fn run(&mut self, mut wanted: PendingLookups) {
        if let Some((process, last)) = self.last {
            let end = last.saturating_add(NEARBY + wanted.len() as u32);
            self.search_process(process, last..end, &mut wanted);
        }
        if wanted.is_empty() {
            return;
        }
        for process in self.numeric_entries(".") {
            let descriptors = self.numeric_entries(&format!("{process}/fd"));
            self.search_process(process, descriptors, &mut wanted);
            if wanted.is_empty() {
                return;
            }
        }
    }

    fn search_process(
        &mut self,
        process: u32,
        descriptors: impl IntoIterator<Item = u32>,
        wanted: &mut PendingLookups,
    ) {
        for descriptor in descriptors {
            if wanted.is_empty() {
                return;
            }
            if let Some(inode) = self.socket_inode(process, descriptor)
                && let Some(response) = wanted.remove(&inode)
                && let Ok(path) = readlinkat(self.procfs, format!("{process}/exe"), [])
            {
                let _ = response.send(OsString::from_vec(path.into_bytes()).into());
                self.last = Some((process, descriptor));
            }
        }
    }

    fn socket_inode(&self, process: u32, descriptor: u32) -> Option<u32> {
        let target = readlinkat(self.procfs, format!("{process}/fd/{descriptor}"), []).ok()?;
        let inode = target.to_str().ok()?.strip_prefix("socket:[")?;
        inode.strip_suffix(']')?.parse().ok()
    }

    /// The entries that are numbers, highest first.
    fn numeric_entries(&self, folder: &str) -> Vec<u32> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = openat(self.procfs, folder, flags, Mode::empty()).and_then(Dir::new);
        let mut numbers: Vec<u32> = (entries.into_iter().flatten().map_while(Result::ok))
            .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
            .collect();
        numbers.sort_unstable_by(|a, b| b.cmp(a));
        numbers
    }
}
