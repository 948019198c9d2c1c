//! The jail from outside: starts bubblewrap and talks to the first process within.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, bail, ensure};
use tokio::io::AsyncWriteExt;

use super::channel::{self, BUNDLES, Channel};
use super::signals::Signals;
use super::terminal::Terminal;
use super::{Confinement, Ending, Job, descriptors};
use crate::jail::OWN_FOLDER;
use crate::jail::files::View;

const MISSING: &str = "bubblewrap is missing: there is no `bwrap` on PATH. Install the package \
    `bubblewrap`, or pass --no-isolation to set the variables only";

const REFUSED: &str = "bubblewrap could not make the sandbox; its own message is above. It needs \
    unprivileged user namespaces, which container runtimes and Ubuntu's AppArmor rules turn off by \
    default. See docs/run.md";

/// Everything inside ends when this is dropped or this process dies, since the socket closes.
pub struct Jail {
    bubblewrap: Child,
    socket: UnixStream,
    procfs: OwnedFd,
    terminal: Option<Terminal>,
}

impl Jail {
    /// Says what is missing, before any lesser complaint.
    pub fn check_system() -> anyhow::Result<()> {
        ensure!(
            cfg!(target_os = "linux"),
            "isolation needs Linux and bubblewrap. Run the command in a container beside \
             `keystile serve`, or pass --no-isolation to set the variables only"
        );
        View::default()
            .find_program("bwrap")
            .context(MISSING)
            .map(drop)
    }

    /// Also returns a listener on the jail's loopback: all the network that the command has.
    pub fn start(view: &View, confinement: &Confinement) -> anyhow::Result<(Self, TcpListener)> {
        let found = view
            .find_program("bwrap")
            .context("the only `bwrap` on PATH is where the command can write")?;
        let mut command = descriptors::command_without_strays(&found)?;
        // Not --die-with-parent: Ctrl-C kills bubblewrap's outer process, and the command may
        // want to live on.
        command.args(["--unshare-user", "--unshare-net", "--unshare-pid"]);
        command.args(["--unshare-ipc", "--unshare-uts", "--as-pid-1"]);
        command.args(["--cap-drop", "ALL"]);
        let terminal = Terminal::controlling();
        if terminal.is_none() {
            command.arg("--new-session").process_group(0);
        }
        let program = Path::new(OWN_FOLDER).join("bin/keystile");
        view.add_arguments(&mut command, &program, confinement.memory)?;
        command.arg(program).args(["run", "--stage", "init"]);

        let (socket, theirs) = UnixStream::pair()?;
        command.env_clear().stdin(OwnedFd::from(theirs));
        let mut bubblewrap = command.spawn().context("cannot start bubblewrap")?;
        // It holds their end, which must close if bubblewrap fails.
        drop(command);
        let Ok(listener) = channel::receive_descriptor(&socket) else {
            bubblewrap.wait()?;
            bail!(REFUSED);
        };
        let procfs = channel::receive_descriptor(&socket)?;
        Ok((
            Self {
                bubblewrap,
                socket,
                procfs,
                terminal,
            },
            listener.into(),
        ))
    }

    /// The sandbox's own /proc, which lists its processes alone.
    pub fn procfs(&self) -> BorrowedFd<'_> {
        self.procfs.as_fd()
    }

    /// Runs the job to its end, or until `breach` says which wall has gone. No process of the
    /// jail is left afterwards.
    pub async fn run(
        mut self,
        job: Job,
        state_dir: &Path,
        _on_program: impl Fn(&Path),
        breach: impl Future<Output = String>,
    ) -> anyhow::Result<Ending> {
        let mut signals = Signals::catch()?;
        channel::send_descriptor(&self.socket, io::stdin().as_fd())?;
        for name in BUNDLES {
            channel::send_descriptor(&self.socket, File::open(state_dir.join(name))?.as_fd())?;
        }
        let mut channel = Channel::new(self.socket)?;
        channel.send(&job).await?;

        let mut breach = std::pin::pin!(breach);
        let ending = loop {
            tokio::select! {
                ending = channel.receive() => break ending,
                signal = signals.next() => {
                    let _ = channel.stream.write_u8(signal.as_raw() as u8).await;
                }
                why = &mut breach => {
                    channel.stream.shutdown().await?;
                    break channel.receive::<Ending>().await.map(|_| Ending::Breached(why));
                }
            }
        };
        self.bubblewrap.wait()?;
        let ending = (ending.ok()).context("the sandbox ended without a word of the command")?;
        if let Some(terminal) = self.terminal {
            terminal.restore(&ending);
        }
        Ok(ending)
    }
}
