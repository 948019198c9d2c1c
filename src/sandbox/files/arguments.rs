//! The view as arguments of bubblewrap.

use std::io;
use std::path::Path;
use std::process::Command;

use super::OWN_FOLDER;
use super::orders::STAGE;
use super::view::{Mount, View};

pub const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
];

impl View {
    /// `program` is where this program is to lie. `memory` caps each folder that is kept in memory.
    pub fn add_arguments(
        &self,
        command: &mut Command,
        program: &Path,
        memory: Option<u64>,
    ) -> io::Result<()> {
        let size = memory.map(|bytes| ["--size".to_owned(), bytes.to_string()]);
        let scratch = |command: &mut Command, path: &Path| {
            command.args(size.iter().flatten()).arg("--tmpfs").arg(path);
        };
        // Not --dev, for which bubblewrap puts the command in a second user namespace. The mounter
        // could not get from there to the one that owns the mounts.
        command.args(["--proc", "/proc", "--tmpfs", "/dev", "--dir", "/dev/pts"]);
        for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
            command.arg("--dev-bind").args([&device, &device]);
        }
        for (link, target) in DEVICE_LINKS {
            command.args(["--symlink", target, link]);
        }
        scratch(command, Path::new("/dev/shm"));
        scratch(command, Path::new(OWN_FOLDER));
        let own = std::env::current_exe()?;
        command.arg("--ro-bind").arg(own).arg(program);
        for (name, folder) in &self.staged {
            command
                .arg("--bind")
                .args([folder, &Path::new(STAGE).join(name)]);
        }

        let mut sealed = vec![Path::new("/dev")];
        if rustix::process::geteuid().is_root() {
            // The kernel lets root write /proc/sys without any capability, and some of those settings
            // name programs that it runs on the host.
            sealed.push(Path::new("/proc"));
        }
        for (path, mount) in &self.mounts {
            match mount {
                Mount::Read => command.arg("--ro-bind").args([path, path]),
                Mount::Device => command.arg("--dev-bind").args([path, path]),
                Mount::Write => command.arg("--bind").args([path, path]),
                // bubblewrap mounts it `nodev`, so opening it fails.
                Mount::Masked => command.args(["--ro-bind", "/dev/null"]).arg(path),
                // A folder that was shown after the link was listed brings the link along.
                Mount::Link(_) if path.parent().is_some_and(|folder| self.shows(folder)) => {
                    continue;
                }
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
        command.arg("--chdir").arg(&self.working);
        Ok(())
    }
}
