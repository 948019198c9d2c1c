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
use super::mount_request::{EXIT_RECORD, ExitRecord, MountRequest, RUN};
use crate::sandbox::{display_path, namespace_helper};
use host_sockets::HostSockets;
use mounts::Mounter;
use watch::OvermountWatch;

const SOCKET_POLL: Duration = Duration::from_millis(250);
/// How long to wait for the sandbox's processes to exit once `run` is gone.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Acknowledges the request with an empty line. Any other line says why the run must end.
pub fn run() -> anyhow::Result<()> {
    crate::net::descriptors::raise_limit();
    let own_descriptors = fs::File::open("/proc/self/fd")?;
    let mut sockets = HostSockets::open()?;
    let Some(mut socket) = namespace_helper::enter("mnt")? else {
        return Ok(());
    };
    // mount(2) takes only paths, and the sandbox's /proc does not list this process. From this
    // working folder, a descriptor's number is a path to it.
    rustix::process::fchdir(own_descriptors)?;

    let mut line = String::new();
    if BufReader::new(&socket).read_line(&mut line)? == 0 {
        return Ok(());
    }
    let request: MountRequest = serde_json::from_str(&line)?;
    sockets.given = request.given_sockets.clone();
    let (mounts, mut watch) = match apply_request(request, &mut sockets) {
        Ok(done) => done,
        Err(error) => return Ok(writeln!(socket, "{error:#}")?),
    };
    writeln!(socket)?;
    while let Err(error) = monitor(&socket, &mounts, &mut watch, &mut sockets) {
        if writeln!(socket, "{error:#}").is_err() {
            break;
        }
        std::thread::sleep(SOCKET_POLL);
    }
    write_exit_record(&mounts, watch)
}

fn apply_request(
    request: MountRequest,
    sockets: &mut HostSockets,
) -> anyhow::Result<(Mounter, OvermountWatch)> {
    let mut mounts = Mounter::new()?;
    mounts.devices().context("cannot make /dev")?;
    mounts.pin(&request.pins).context("cannot pin a folder")?;
    if let Some(home) = &request.kept_home {
        (mounts.mount_kept_home(home)).context("cannot mount the kept home")?;
    }
    for mount in &request.generated {
        (mounts.mount_generated(mount))
            .with_context(|| format!("cannot make {}", display_path(&mount.path)))?;
    }
    let mut watch = OvermountWatch::new()?;
    for (path, overmount) in request.overmounts {
        (watch.add(&mounts, &path, overmount))
            .with_context(|| format!("cannot protect {}", display_path(&path)))?;
    }
    sockets.mask_new(&mounts)?;
    mounts
        .seal()
        .context("cannot finish the sandbox's mounts")?;
    Ok((mounts, watch))
}

/// Restores detached mounts and masks new sockets, until `run` closes its socket.
fn monitor(
    socket: &UnixStream,
    mounts: &Mounter,
    watch: &mut OvermountWatch,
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
        watch.restore_detached(mounts)?;
        if polled.elapsed() >= SOCKET_POLL {
            polled = Instant::now();
            sockets.mask_new(mounts)?;
        }
    }
}

fn write_exit_record(mounts: &Mounter, mut watch: OvermountWatch) -> anyhow::Result<()> {
    let any_process_left = || {
        let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes.any(|process| process.path().join("exe").read_link().is_ok())
    };
    let since = Instant::now();
    while any_process_left() {
        if since.elapsed() > EXIT_TIMEOUT {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let is_intact = watch.restore_detached(mounts).is_ok();
    let record = ExitRecord {
        ended: SystemTime::now(),
        replaced: watch.replaced_paths().filter(|_| is_intact).collect(),
    };
    let folder = Folder(mounts.source(Path::new(RUN))?.into());
    let mut file = folder.create(EXIT_RECORD.as_ref())?;
    Ok(file.write_all(&serde_json::to_vec(&record)?)?)
}
