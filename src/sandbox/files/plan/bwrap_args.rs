//! Turns a [`MountPlan`] into bubblewrap's arguments.

use std::io;
use std::path::Path;
use std::process::Command;

use super::mounts::{Mount, View};
use crate::sandbox::OWN_FOLDER;
use crate::sandbox::files::mount_request::STAGE;

pub const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
];

impl View {
    /// `program` is the path for this executable in the sandbox. `memory` caps each writable tmpfs.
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
        // Not --dev, for which bubblewrap puts the command in a second user namespace. The mount
        // helper could not get from there to the one that owns the mounts.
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
            let staged = Path::new(STAGE).join(name);
            command.arg("--bind").args([folder, &staged]);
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
                // The symlink exists already if its folder was mounted after the symlink was
                // planned.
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
