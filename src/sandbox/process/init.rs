//! The sandbox's init process. It holds no secret. Being PID 1, it cannot be killed or stopped from
//! inside, and nothing inside outlives it.

use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpgid, getpid, getrlimit, kill_process,
    kill_process_group, setrlimit, wait,
};
use rustix::termios::tcgetpgrp;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::channel::{
    self, BUNDLES, InitChannel, InitReport, InitRequest, PROXY_PORT, StartMessage,
};
use super::freeze::{self, FrozenSandbox};
use super::tty::pty::Pty;
use super::{
    Confinement, ExitReason, KILL_GRACE, exec_watch, inherited_fds, restrict, signals, streams,
};
use crate::sandbox::RUNTIME_DIR;
use crate::sandbox::fd_passing::{receive_descriptor, send_descriptor};

#[expect(clippy::disallowed_methods, reason = "listeners in the sandbox")]
pub fn run() -> anyhow::Result<()> {
    // Anywhere else, `signal_all` would reach every process of the user.
    ensure!(getpid().is_init(), "only `keystile run` starts this stage");
    ensure!(
        inherited_fds::inherited_fds()?.is_empty(),
        "an open descriptor has leaked into the sandbox"
    );
    let working = std::env::current_dir()?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT))?;
    send_descriptor(&socket, listener.as_fd())?;
    drop(listener);
    send_descriptor(&socket, File::open("/proc")?.as_fd())?;
    let resolver = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None)?;
    send_descriptor(&socket, resolver.as_fd())?;
    drop(resolver);
    let Ok(start) = channel::receive_message::<StartMessage>(&socket) else {
        // The gateway did not start, and `run` says why.
        return Ok(());
    };
    // The working folder may have been mounted over since bubblewrap entered it.
    std::env::set_current_dir(&working)?;
    let (command, pty) = prepare(&socket, &start)?;

    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let mut channel = InitChannel::new(socket)?;
        let exit = supervise(&start, command, pty, &mut channel).await?;
        signal_all(Signal::KILL);
        while wait(WaitOptions::empty()).is_ok() {}
        // It fails only if `run` is gone.
        let _ = channel.send(&InitReport::Ended(exit)).await;
        Ok(())
    })
}

/// The other side of `SandboxProcess::prepare`.
fn prepare(socket: &UnixStream, start: &StartMessage) -> anyhow::Result<(Command, Option<Pty>)> {
    for name in BUNDLES {
        let mut bundle = File::from(receive_descriptor(socket)?);
        let mut copy = File::create(Path::new(RUNTIME_DIR).join(name))?;
        io::copy(&mut bundle, &mut copy)?;
    }
    if start.has_cgroup {
        let mut members = File::from(receive_descriptor(socket)?);
        members.write_all(b"0").context("cannot enter the cgroup")?;
    }
    let mut command = start.job.command();
    let pty = start.has_terminal.then(|| Pty::open(socket)).transpose();
    let pty = pty.context("cannot make a terminal for the command")?;
    if let Some(pty) = &pty {
        command.process_group(pty.group.as_raw_nonzero().get());
    }
    streams::receive(socket, start.streams, pty.as_ref(), &mut command)?;

    restrict::filter_syscalls(start.job.confinement.nested)?;
    if !start.job.confinement.nested {
        restrict::refuse_host_sockets(&start.sockets).context("cannot close the host's sockets")?;
    }
    let listener = exec_watch::intercept().map_err(|why| why.to_string());
    channel::send_message(socket, &listener.as_ref().err())?;
    if let Ok(listener) = listener {
        send_descriptor(socket, listener.as_fd())?;
    }
    // Waits until `run` has set the terminal's modes and the offset of standard input.
    channel::receive_message::<()>(socket)?;
    limit(&start.job.confinement, start.has_cgroup)?;
    Ok((command, pty))
}

async fn supervise(
    start: &StartMessage,
    mut launch: Command,
    pty: Option<Pty>,
    channel: &mut InitChannel,
) -> anyhow::Result<ExitReason> {
    let mut children = signal(SignalKind::child())?;
    let command = match launch.spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => return Ok(ExitReason::from_spawn_error(&error)),
    };
    // `launch` holds the command's streams open.
    drop(launch);

    let mut time_is_up = std::pin::pin!(start.job.wait_for_timeout());
    let mut frozen: Option<FrozenSandbox> = None;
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
                let _ = timeout(KILL_GRACE, all_ended).await;
                return Ok(ExitReason::TimedOut);
            }
            request = channel.receive() => match request {
                Ok(InitRequest::SignalCommand(number)) => {
                    send_signal(number, None, command, frozen.is_some());
                }
                Ok(InitRequest::SignalForeground(number)) => {
                    let group = pty.as_ref().and_then(|pty| tcgetpgrp(&pty.slave).ok());
                    send_signal(number, group, command, frozen.is_some());
                }
                Ok(InitRequest::Freeze) => {
                    frozen.get_or_insert_with(|| FrozenSandbox::now(command));
                    let _ = channel.send(&InitReport::Frozen).await;
                }
                Ok(InitRequest::Continue) => frozen.take().into_iter().for_each(FrozenSandbox::thaw),
                Err(_) => break,
            },
            _ = children.recv() => {
                let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
                while let Ok(Some((pid, status))) = wait(options) {
                    if pid == command && !status.stopped() {
                        return Ok(ExitReason::from_status(ExitStatus::from_raw(status.as_raw())));
                    }
                    if pid == command && start.in_job && frozen.is_none() {
                        frozen = Some(FrozenSandbox::after_stop(command).await);
                        let _ = channel.send(&InitReport::Stopped).await;
                    }
                }
            }
        }
    }
    Ok(ExitReason::Signalled(Signal::KILL.as_raw()))
}

/// Signals `group`, or the command if there is no such group.
fn send_signal(number: i32, group: Option<Pid>, command: Pid, is_frozen: bool) {
    let Some(signal) = Signal::from_named_raw(number) else {
        return;
    };
    let reached = group.filter(|&group| kill_process_group(group, signal).is_ok());
    if reached.is_none() {
        let _ = kill_process(command, signal);
    }
    if signals::TERMINATING.contains(&signal)
        && !is_frozen
        && let Some(group) = reached.or_else(|| getpgid(Some(command)).ok())
    {
        freeze::continue_group(group);
    }
}

fn limit(confinement: &Confinement, has_cgroup: bool) -> io::Result<()> {
    if let Some(time) = confinement.cpu_time {
        // SIGXCPU, and a second later SIGKILL.
        let seconds = time.as_secs_f64().ceil() as u64;
        lower_rlimit(Resource::Cpu, seconds, seconds.saturating_add(1))?;
    }
    if let Some(bytes) = confinement.memory.filter(|_| !has_cgroup) {
        // Not the address space, of which Node, Go and the JVM reserve far more than they use.
        lower_rlimit(Resource::Data, bytes, bytes)?;
    }
    Ok(())
}

fn lower_rlimit(resource: Resource, soft: u64, hard: u64) -> io::Result<()> {
    let ceiling = getrlimit(resource).maximum.unwrap_or(u64::MAX);
    let limit = Rlimit {
        current: Some(soft.min(ceiling)),
        maximum: Some(hard.min(ceiling)),
    };
    Ok(setrlimit(resource, limit)?)
}

/// `kill(-1)`: every other process of the namespace.
fn signal_all(signal: Signal) {
    let _ = kill_process_group(Pid::INIT, signal);
}
