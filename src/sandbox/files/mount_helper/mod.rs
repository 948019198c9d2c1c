//! The helper process that finishes the sandbox's mounts, and keeps them in place during the run.
//!
//! bubblewrap cannot do this part: it follows symlinks when it makes a mount point, it needs all
//! its arguments before the gateway has its secrets, and it cannot restore a detached mount.

mod host_sockets;
mod mounts;
mod watch;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::host_fs::nofollow::Folder;
use super::mount_request::{EPILOGUE, Epilogue, Orders, RUN};
use crate::sandbox::{helper, shown};
use host_sockets::HostSockets;
use mounts::Mounts;
use watch::Watch;

const SOCKET_POLL: Duration = Duration::from_millis(250);
/// How long to wait for the sandbox's processes to exit once `run` is gone.
const LAST_PROCESS: Duration = Duration::from_secs(10);

/// Acknowledges the request with an empty line. Any other line says why the run must end.
pub fn run() -> anyhow::Result<()> {
    crate::net::descriptors::raise();
    let own_descriptors = fs::File::open("/proc/self/fd")?;
    let mut sockets = HostSockets::open()?;
    let mut socket = helper::enter("mnt")?;
    // mount(2) takes only paths, and the sandbox's /proc does not list this process. From this
    // working folder, a descriptor's number is a path to it.
    rustix::process::fchdir(own_descriptors)?;

    let mut line = String::new();
    if BufReader::new(&socket).read_line(&mut line)? == 0 {
        return Ok(());
    }
    let orders: Orders = serde_json::from_str(&line)?;
    sockets.given = orders.given_sockets.clone();
    let (mounts, mut watch) = match carry_out(orders, &mut sockets) {
        Ok(done) => done,
        Err(error) => return Ok(writeln!(socket, "{error:#}")?),
    };
    writeln!(socket)?;
    while let Err(error) = keep_up(&socket, &mounts, &mut watch, &mut sockets) {
        if writeln!(socket, "{error:#}").is_err() {
            break;
        }
        std::thread::sleep(SOCKET_POLL);
    }
    write_epilogue(&mounts, watch)
}

fn carry_out(orders: Orders, sockets: &mut HostSockets) -> anyhow::Result<(Mounts, Watch)> {
    let mut mounts = Mounts::new()?;
    mounts.devices().context("cannot make /dev")?;
    mounts.pin(&orders.pins).context("cannot pin a folder")?;
    if let Some(home) = &orders.kept_home {
        (mounts.keep_home(home)).context("cannot mount the kept home")?;
    }
    for place in &orders.places {
        (mounts.place(place)).with_context(|| format!("cannot make {}", shown(&place.path)))?;
    }
    let mut watch = Watch::new()?;
    for (path, cover) in orders.covers {
        (watch.add(&mounts, &path, cover))
            .with_context(|| format!("cannot protect {}", shown(&path)))?;
    }
    sockets.hide_new(&mounts)?;
    mounts
        .seal()
        .context("cannot finish the sandbox's mounts")?;
    Ok((mounts, watch))
}

/// Restores detached mounts and masks new sockets, until `run` closes its socket.
fn keep_up(
    socket: &UnixStream,
    mounts: &Mounts,
    watch: &mut Watch,
    sockets: &mut HostSockets,
) -> anyhow::Result<()> {
    let timeout = Timespec::try_from(SOCKET_POLL)?;
    let mut polled = Instant::now();
    loop {
        let mut ready = [
            PollFd::new(socket, PollFlags::IN),
            PollFd::new(&watch.events, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut ready, Some(&timeout)))?;
        let [from_run, _] = ready;
        if !from_run.revents().is_empty() {
            return Ok(());
        }
        watch.restore_covers(mounts)?;
        if polled.elapsed() >= SOCKET_POLL {
            polled = Instant::now();
            sockets.hide_new(mounts)?;
        }
    }
}

fn write_epilogue(mounts: &Mounts, mut watch: Watch) -> anyhow::Result<()> {
    let any_lives = || {
        let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes.any(|process| process.path().join("exe").read_link().is_ok())
    };
    let since = Instant::now();
    while any_lives() {
        if since.elapsed() > LAST_PROCESS {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let in_order = watch.restore_covers(mounts).is_ok();
    let epilogue = Epilogue {
        ended: SystemTime::now(),
        replaced: watch.replaced().filter(|_| in_order).collect(),
    };
    let folder = Folder(mounts.source(Path::new(RUN))?.into());
    let mut file = folder.create(EPILOGUE.as_ref())?;
    Ok(file.write_all(&serde_json::to_vec(&epilogue)?)?)
}
