//! The sandbox as seen from outside: starts bubblewrap and talks to the init process in it.

use std::ffi::OsString;
use std::fs::File;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use anyhow::{Context, bail, ensure};
use rustix::process::Signal;
use tokio::sync::mpsc;

use super::channel::{self, BUNDLES, InitChannel, StartMessage};
use super::signals::{self, Signals};
use super::streams::StdStreams;
use super::supervisor::{SandboxSupervisor, print_notice};
use super::tty::Terminal;
use super::tty::relay::TerminalRelay;
use super::{Confinement, ExitReason, SandboxJob, apparmor, exec_watch, inherited_fds};
use crate::sandbox::RUNTIME_DIR;
use crate::sandbox::fd_passing::{receive_descriptor, send_descriptor};
use crate::sandbox::files::MountPlan;

const MISSING: &str = "bubblewrap is missing: there is no `bwrap` on PATH. Install the package \
    `bubblewrap`, or pass --no-isolation to set the variables only";

const REFUSED: &str = "bubblewrap could not make the sandbox; its own message is above. It needs \
    unprivileged user namespaces, which container runtimes turn off by default. See docs/isolation.md";

/// Everything inside ends when this is dropped or this process dies, since the socket closes.
pub struct SandboxProcess {
    bubblewrap: Child,
    socket: UnixStream,
    procfs: OwnedFd,
    udp_socket: OwnedFd,
    terminal: Option<Terminal>,
    streams: StdStreams,
    sockets: Vec<OsString>,
}

impl SandboxProcess {
    /// Fails if this system cannot isolate. Call it first, so that no lesser error hides that.
    pub fn check_system() -> anyhow::Result<()> {
        ensure!(
            cfg!(target_os = "linux"),
            "isolation needs Linux and bubblewrap. Run the command in a container beside \
             `keystile serve`, or pass --no-isolation to set the variables only"
        );
        MountPlan::default()
            .find_program("bwrap")
            .context(MISSING)?;
        Ok(())
    }

    /// Also returns the proxy's listener on the sandbox's loopback, the command's only way out.
    pub fn start(
        plan: &MountPlan,
        confinement: &Confinement,
    ) -> anyhow::Result<(Self, TcpListener)> {
        let found = plan
            .find_program("bwrap")
            .context("the only `bwrap` on PATH is where the command can write")?;
        let mut command = inherited_fds::command_without_inherited(&found)?;
        command.args(["--unshare-user", "--unshare-net", "--unshare-pid"]);
        command.args(["--unshare-ipc", "--unshare-uts", "--as-pid-1"]);
        command.args(["--cap-drop", "ALL"]);
        command.arg("--new-session").process_group(0);
        let program = Path::new(RUNTIME_DIR).join("bin/keystile");
        plan.add_arguments(&mut command, &program, confinement.memory)?;
        let terminal = Terminal::find();
        let streams = StdStreams::plan(terminal.as_ref(), &mut command)?;
        command.arg(program).args(["run", "--stage", "init"]);

        let (socket, theirs) = UnixStream::pair()?;
        command.env_clear().stdin(OwnedFd::from(theirs));
        command.stdout(Stdio::null());
        let mut bubblewrap = command.spawn().context("cannot start bubblewrap")?;
        // `command` holds the child's end of the socket, which must close if bubblewrap fails.
        drop(command);
        let Ok(listener) = receive_descriptor(&socket) else {
            bubblewrap.wait()?;
            bail!(apparmor::advice().unwrap_or_else(|| REFUSED.into()));
        };
        let procfs = receive_descriptor(&socket)?;
        let udp_socket = receive_descriptor(&socket)?;
        if terminal.as_ref().is_some_and(|it| it.is_controlling) {
            signals::defer_suspension()?;
        }
        let sandbox = Self {
            bubblewrap,
            socket,
            procfs,
            udp_socket,
            terminal,
            streams,
            sockets: plan.granted_sockets().map(Into::into).collect(),
        };
        Ok((sandbox, listener.into()))
    }

    /// The sandbox's own /proc, which lists only its processes.
    pub fn procfs(&self) -> BorrowedFd<'_> {
        self.procfs.as_fd()
    }

    /// An unbound UDP socket in the sandbox's network namespace, for its name server.
    pub fn udp_socket(&self) -> BorrowedFd<'_> {
        self.udp_socket.as_fd()
    }

    /// Runs the job until it ends, or until `breach` reports that a protection was lost. No process
    /// of the sandbox is left afterwards.
    pub async fn run(
        mut self,
        job: SandboxJob,
        state_dir: &Path,
        on_program: impl Fn(Option<&Path>),
        breach: impl Future<Output = String>,
    ) -> anyhow::Result<ExitReason> {
        let mut signals = Signals::catch()?;
        let in_job = self.terminal.as_ref().is_some_and(|it| it.is_controlling);
        if in_job {
            signals.catch_suspension();
        }
        let has_timeout = job.confinement.timeout.is_some();
        let cgroup = job.confinement.cgroup.clone();
        let (sender, programs) = mpsc::channel(1024);
        let relay = match self.prepare(job, in_job, state_dir, sender) {
            Ok(relay) => relay,
            Err(error) => {
                drop(self.socket);
                self.bubblewrap.wait()?;
                return Err(error.context("cannot start the command in the sandbox"));
            }
        };
        let mut supervisor = SandboxSupervisor {
            channel: InitChannel::new(self.socket)?,
            signals,
            relay,
            in_job,
            has_timeout,
            programs,
        };
        let exit = supervisor.wait(on_program, breach).await;
        self.bubblewrap.wait()?;

        let kills = cgroup.map_or(0, |cgroup| cgroup.oom_kills());
        let known = exit.is_some() || kills > 0;
        let exit = exit.unwrap_or(ExitReason::Signalled(Signal::KILL.as_raw()));
        supervisor.finish(self.streams, &exit).await?;
        ensure!(known, "the sandbox ended without a word of the command");
        if kills > 0 {
            print_notice(&format!(
                "the sandbox reached its --memory limit, and the kernel killed {kills} of its \
                 processes"
            ));
        }
        Ok(exit)
    }

    /// The other side of `init::prepare`. The command starts as this returns.
    fn prepare(
        &mut self,
        job: SandboxJob,
        in_job: bool,
        state_dir: &Path,
        programs: mpsc::Sender<Option<PathBuf>>,
    ) -> anyhow::Result<Option<TerminalRelay>> {
        let socket = &self.socket;
        let start = StartMessage {
            streams: self.streams.sources,
            has_terminal: self.terminal.is_some(),
            has_cgroup: job.confinement.cgroup.is_some(),
            sockets: self.sockets.clone(),
            in_job,
            job,
        };
        channel::send_message(socket, &start)?;
        for name in BUNDLES {
            send_descriptor(socket, File::open(state_dir.join(name))?.as_fd())?;
        }
        if let Some(cgroup) = &start.job.confinement.cgroup {
            send_descriptor(socket, cgroup.open_procs()?.as_fd())?;
        }
        let relay = self.terminal.take().map(|terminal| {
            let master = receive_descriptor(socket)?;
            TerminalRelay::new(terminal, master, receive_descriptor(socket)?)
        });
        let relay = relay.transpose()?;
        self.streams.send(socket)?;
        if let Some(why) = channel::receive_message::<Option<String>>(socket)? {
            print_notice(&format!(
                "the audit log will not list the programs that are started: {why}"
            ));
        } else {
            let listener = receive_descriptor(socket)?;
            std::thread::spawn(move || exec_watch::watch(&listener, &programs));
        }
        channel::send_message(socket, &())?;
        Ok(relay)
    }
}
