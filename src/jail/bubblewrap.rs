//! The jail from outside: starts bubblewrap and talks to the first process within.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, bail, ensure};
use tokio::io::AsyncWriteExt;

use super::channel::{self, BUNDLES, Channel, Orders};
use super::resolve::resolve;
use super::signals::Signals;
use super::view::{Mount, View};
use super::{Ending, Job, OWN_FOLDER, descriptors, tools};

const MISSING: &str = "bubblewrap is missing: there is no `bwrap` on PATH. Install the package \
    `bubblewrap`, or pass --no-isolation to set the variables only";

const REFUSED: &str = "bubblewrap could not make the sandbox; its own message is above. It needs \
    unprivileged user namespaces, which container runtimes and Ubuntu's AppArmor rules turn off by \
    default. See docs/run.md";

/// Everything inside ends when this is dropped or this process dies, since the socket closes.
pub struct Jail {
    bubblewrap: Child,
    socket: UnixStream,
}

impl Jail {
    /// Says what is missing, before any lesser complaint.
    pub fn check_system() -> anyhow::Result<()> {
        ensure!(
            cfg!(target_os = "linux"),
            "isolation needs Linux and bubblewrap. Run the command in a container beside \
             `keystile serve`, or pass --no-isolation to set the variables only"
        );
        find(&View::default()).context(MISSING).map(drop)
    }

    /// Also returns a listener on the jail's loopback: all the network that the command has.
    /// `memory` caps each folder that is kept in memory.
    pub fn start(
        view: &View,
        on_terminal: bool,
        memory: Option<u64>,
    ) -> anyhow::Result<(Self, TcpListener)> {
        let found =
            find(view).context("the only `bwrap` on PATH is where the command can write")?;
        let mut command = descriptors::command_without_strays(&found)?;
        // Not --die-with-parent: Ctrl-C kills bubblewrap's outer process, and the command may
        // want to live on.
        command.args(["--unshare-user", "--unshare-net", "--unshare-pid"]);
        command.args(["--unshare-ipc", "--unshare-uts", "--as-pid-1"]);
        command.args(["--cap-drop", "ALL"]);
        if !on_terminal {
            command.arg("--new-session").process_group(0);
        }
        let program = Path::new(OWN_FOLDER).join("bin/keystile");
        mount(&mut command, view, &program, memory)?;
        command.arg("--chdir").arg(&view.working);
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
        Ok((Self { bubblewrap, socket }, listener.into()))
    }

    /// Runs the job to its end, or until `breach` says which wall has gone. No process of the
    /// jail is left afterwards.
    pub async fn run(
        mut self,
        job: Job,
        view: &View,
        state_dir: &Path,
        breach: impl Future<Output = String>,
    ) -> anyhow::Result<Ending> {
        let mut signals = Signals::catch()?;
        channel::send_descriptor(&self.socket, io::stdin().as_fd())?;
        for name in BUNDLES {
            channel::send_descriptor(&self.socket, File::open(state_dir.join(name))?.as_fd())?;
        }
        let mut channel = Channel::new(self.socket)?;
        let watched = view.watched.iter().map(Into::into).collect();
        channel.send(&Orders { job, watched }).await?;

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
        (ending.ok()).context("the sandbox ended without a word of the command")
    }
}

/// Never one that a command could have left for the next run.
fn find(view: &View) -> Option<PathBuf> {
    let candidates = super::search_path().into_iter();
    (candidates.map(|folder| folder.join("bwrap")))
        .filter(|path| tools::is_program(path))
        .filter_map(|path| resolve(&path).ok())
        .find(|path| !view.lets_write(&path.real) && view.loose_link(path).is_none())
        .map(|path| path.real)
}

fn mount(
    command: &mut Command,
    view: &View,
    program: &Path,
    memory: Option<u64>,
) -> io::Result<()> {
    let size = memory.map(|bytes| ["--size".to_owned(), bytes.to_string()]);
    let scratch = |command: &mut Command, path: &Path| {
        command.args(size.iter().flatten()).arg("--tmpfs").arg(path);
    };
    command.args(["--proc", "/proc", "--dev", "/dev"]);
    scratch(command, Path::new("/dev/shm"));
    scratch(command, Path::new(OWN_FOLDER));
    let own = std::env::current_exe()?;
    command.arg("--ro-bind").arg(own).arg(program);

    let mut sealed = vec![Path::new("/"), Path::new("/dev")];
    if rustix::process::geteuid().is_root() {
        // The kernel lets root write /proc/sys without any capability, and some of those settings
        // name programs that it runs on the host.
        sealed.push(Path::new("/proc"));
    }
    for (path, mount) in &view.mounts {
        match mount {
            Mount::Read => command.arg("--ro-bind").args([path, path]),
            Mount::Write => command.arg("--bind").args([path, path]),
            // bubblewrap mounts it `nodev`, so opening it fails.
            Mount::Masked => command.args(["--ro-bind", "/dev/null"]).arg(path),
            // A folder that was shown after the link was listed brings the link along.
            Mount::Link(_) if path.parent().is_some_and(|folder| view.shows(folder)) => continue,
            Mount::Link(target) => command.arg("--symlink").args([target, path]),
            Mount::Sealed => {
                sealed.push(path);
                command.arg("--tmpfs").arg(path)
            }
            Mount::Scratch => {
                scratch(command, path);
                continue;
            }
        };
    }
    for path in sealed {
        command.arg("--remount-ro").arg(path);
    }
    Ok(())
}
