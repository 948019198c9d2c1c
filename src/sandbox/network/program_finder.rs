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

use super::sockets::{Kind, Side, Sockets};
use crate::net::netlink::Netlink;

/// A process's next socket usually gets a descriptor at most this far above its last one.
const NEARBY: u32 = 8;

pub struct Programs {
    sockets: Arc<Sockets>,
    /// Feeds the lookup thread, which starts with the first connection.
    queue: OnceLock<mpsc::Sender<Lookup>>,
}

struct Lookup {
    client: SocketAddr,
    server: SocketAddr,
    reply: oneshot::Sender<PathBuf>,
}

/// Lookups by their socket's inode.
type Wanted = HashMap<u32, oneshot::Sender<PathBuf>>;

struct Search<'a> {
    procfs: BorrowedFd<'a>,
    /// The process id and descriptor of the last match.
    last: Option<(u32, u32)>,
}

impl Programs {
    pub fn new(sockets: Arc<Sockets>) -> Self {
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
        let (reply, found) = oneshot::channel();
        let _ = queue.send(Lookup {
            client,
            server,
            reply,
        });
        found
    }
}

/// Lookups that arrive together share one pass over /proc.
fn serve(sockets: &Sockets, lookups: &mpsc::Receiver<Lookup>) -> io::Result<()> {
    let diag = Netlink::new(sockets.open(Side::Sandbox, Kind::SockDiag)?);
    let mut search = Search {
        procfs: sockets.procfs(),
        last: None,
    };
    while let Ok(first) = lookups.recv() {
        let batch = [first].into_iter().chain(lookups.try_iter());
        let wanted = |lookup: Lookup| {
            let socket = diag.tcp_socket(lookup.client, lookup.server).ok()?;
            Some((socket.inode, lookup.reply))
        };
        search.run(batch.filter_map(wanted).collect());
    }
    Ok(())
}

impl Search<'_> {
    /// Tries the likely descriptors, then every process from the newest.
    fn run(&mut self, mut wanted: Wanted) {
        if let Some((process, last)) = self.last {
            let end = last.saturating_add(NEARBY + wanted.len() as u32);
            self.look_in(process, last..end, &mut wanted);
        }
        if wanted.is_empty() {
            return;
        }
        for process in self.numbers_in(".") {
            let descriptors = self.numbers_in(&format!("{process}/fd"));
            self.look_in(process, descriptors, &mut wanted);
            if wanted.is_empty() {
                return;
            }
        }
    }

    fn look_in(
        &mut self,
        process: u32,
        descriptors: impl IntoIterator<Item = u32>,
        wanted: &mut Wanted,
    ) {
        for descriptor in descriptors {
            if wanted.is_empty() {
                return;
            }
            if let Some(inode) = self.socket_at(process, descriptor)
                && let Some(reply) = wanted.remove(&inode)
                && let Ok(path) = readlinkat(self.procfs, format!("{process}/exe"), [])
            {
                let _ = reply.send(OsString::from_vec(path.into_bytes()).into());
                self.last = Some((process, descriptor));
            }
        }
    }

    fn socket_at(&self, process: u32, descriptor: u32) -> Option<u32> {
        let target = readlinkat(self.procfs, format!("{process}/fd/{descriptor}"), []).ok()?;
        let inode = target.to_str().ok()?.strip_prefix("socket:[")?;
        inode.strip_suffix(']')?.parse().ok()
    }

    /// The entries that are numbers, highest first.
    fn numbers_in(&self, folder: &str) -> Vec<u32> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = openat(self.procfs, folder, flags, Mode::empty()).and_then(Dir::new);
        let mut numbers: Vec<u32> = (entries.into_iter().flatten().map_while(Result::ok))
            .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
            .collect();
        numbers.sort_unstable_by(|a, b| b.cmp(a));
        numbers
    }
}
