//! The jail's first process. It holds no secret. Being process 1, it cannot be killed or stopped
//! from inside, and nothing inside outlives it.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::ensure;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getrlimit, kill_process,
    kill_process_group, setrlimit, wait,
};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use super::channel::{self, BUNDLES, Channel, PORT};
use super::signals::Signals;
use super::{Ending, GRACE, Job, descriptors, kernel};
use crate::jail::OWN_FOLDER;

/// A signal that reaches both `run` and this process within this time was sent to their group.
const SAME_SIGNAL: Duration = Duration::from_secs(1);

pub fn run() -> anyhow::Result<()> {
    // Anywhere else, `signal_all` would reach every process of the user.
    ensure!(getpid().is_init(), "only `keystile run` starts this stage");
    ensure!(
        descriptors::strays()?.is_empty(),
        "an open descriptor has leaked into the sandbox"
    );
    let working = std::env::current_dir()?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT))?;
    channel::send_descriptor(&socket, listener.as_fd())?;
    drop(listener);
    channel::send_descriptor(&socket, File::open("/proc")?.as_fd())?;
    let Ok(stdin) = channel::receive_descriptor(&socket) else {
        // The gateway did not start, and `run` says why.
        return Ok(());
    };
    for name in BUNDLES {
        let mut bundle = File::from(channel::receive_descriptor(&socket)?);
        let mut copy = File::create(Path::new(OWN_FOLDER).join(name))?;
        io::copy(&mut bundle, &mut copy)?;
    }

    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let mut channel = Channel::new(socket)?;
        let job: Job = channel.receive().await?;
        // It may have been mounted over since bubblewrap entered it.
        std::env::set_current_dir(&working)?;
        let ending = supervise(&job, stdin, &mut channel).await?;
        signal_all(Signal::KILL);
        while wait(WaitOptions::empty()).is_ok() {}
        // It fails only if `run` is gone.
        let _ = channel.send(&ending).await;
        Ok(())
    })
}

async fn supervise(job: &Job, stdin: OwnedFd, channel: &mut Channel) -> anyhow::Result<Ending> {
    let mut children = signal(SignalKind::child())?;
    let mut signals = Signals::catch()?;
    kernel::confine()?;
    if let Some(time) = job.confinement.cpu_time {
        // SIGXCPU, and a second later SIGKILL.
        let seconds = time.as_secs_f64().ceil() as u64;
        lower(Resource::Cpu, seconds, seconds.saturating_add(1))?;
    }
    if let Some(bytes) = job.confinement.memory {
        // Not the address space, of which Node, Go and the JVM reserve far more than they use.
        lower(Resource::Data, bytes, bytes)?;
    }
    let command = match job.command().stdin(stdin).spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => return Ok(Ending::of_failed_start(&error)),
    };

    let mut time_is_up = std::pin::pin!(job.time_is_up());
    let mut sent_to_group = std::collections::HashMap::new();
    loop {
        tokio::select! {
            biased;
            () = &mut time_is_up => {
                signal_all(Signal::TERM);
                signal_all(Signal::CONT);
                let all_ended = async {
                    while !matches!(wait(WaitOptions::NOHANG), Err(rustix::io::Errno::CHILD)) {
                        sleep(Duration::from_millis(5)).await;
                    }
                };
                let _ = timeout(GRACE, all_ended).await;
                return Ok(Ending::TimedOut);
            }
            _ = children.recv() => {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    if pid == command {
                        return Ok(Ending::of_status(ExitStatus::from_raw(status.as_raw())));
                    }
                }
            }
            signal = signals.next() => drop(sent_to_group.insert(signal.as_raw(), Instant::now())),
            number = channel.stream.read_u8() => {
                let Ok(number) = number.map(i32::from) else { break };
                // Our own copy of the signal may still be on its way through the runtime.
                if let Ok(signal) = timeout(Duration::from_millis(10), signals.next()).await {
                    sent_to_group.insert(signal.as_raw(), Instant::now());
                }
                let has_it = (sent_to_group.get(&number)).is_some_and(|at| at.elapsed() < SAME_SIGNAL)
                    && is_in_callers_group(command);
                if let Some(signal) = Signal::from_named_raw(number).filter(|_| !has_it) {
                    let _ = kill_process(command, signal);
                }
            }
        }
    }
    Ok(Ending::Signalled(Signal::KILL.as_raw()))
}

fn lower(resource: Resource, soft: u64, hard: u64) -> io::Result<()> {
    let ceiling = getrlimit(resource).maximum.unwrap_or(u64::MAX);
    let limit = Rlimit {
        current: Some(soft.min(ceiling)),
        maximum: Some(hard.min(ceiling)),
    };
    Ok(setrlimit(resource, limit)?)
}

/// A group from outside the PID namespace shows as 0.
fn is_in_callers_group(pid: Pid) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    let fields = stat.rsplit_once(") ").map(|(_, fields)| fields);
    fields.and_then(|fields| fields.split(' ').nth(2)) == Some("0")
}

/// `kill(-1)`: every other process of the namespace.
fn signal_all(signal: Signal) {
    let _ = kill_process_group(Pid::INIT, signal);
}
