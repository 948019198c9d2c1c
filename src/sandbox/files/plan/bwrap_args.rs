//! Turns a [`MountPlan`] into bubblewrap's arguments.

use std::io;
use std::path::Path;
use std::process::Command;

use super::{Mount, MountPlan};
use crate::sandbox::RUNTIME_DIR;
use crate::sandbox::files::mount_request::STAGING_DIR;

pub const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
];

impl MountPlan {
    /// `program` is the path for this executable in the sandbox. `memory` caps each writable tmpfs.
    pub fn add_arguments(
        &self,
        command: &mut Command,
        program: &Path,
        memory: Option<u64>,
    ) -> io::Result<()> {
        let size = memory.map(|bytes| ["--size".to_owned(), bytes.to_string()]);
        let add_tmpfs = |command: &mut Command, path: &Path| {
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
        add_tmpfs(command, Path::new("/dev/shm"));
        add_tmpfs(command, Path::new(RUNTIME_DIR));
        let own = std::env::current_exe()?;
        command.arg("--ro-bind").arg(own).arg(program);
        for (name, file) in &self.runtime_files {
            let inside = Path::new(RUNTIME_DIR).join(name);
            command.arg("--ro-bind").args([file, &inside]);
        }
        for (name, folder) in &self.staged {
            let staged = Path::new(STAGING_DIR).join(name);
            command.arg("--bind").args([folder, &staged]);
        }

        let mut read_only = vec![Path::new("/dev")];
        if rustix::process::geteuid().is_root() {
            // The kernel lets root write /proc/sys without any capability, and some of those settings
            // name programs that it runs on the host.
            read_only.push(Path::new("/proc"));
        }
        for (path, mount) in &self.mounts {
            match mount {
                Mount::ReadOnly => command.arg("--ro-bind").args([path, path]),
                Mount::Device => command.arg("--dev-bind").args([path, path]),
                Mount::ReadWrite => command.arg("--bind").args([path, path]),
                // bubblewrap mounts it `nodev`, so opening it fails.
                Mount::Masked => command.args(["--ro-bind", "/dev/null"]).arg(path),
                // The symlink exists already if its folder was mounted after the symlink was
                // planned.
                Mount::Symlink(_)
                    if path.parent().is_some_and(|folder| self.is_visible(folder)) =>
                {
                    continue;
                }
                Mount::Symlink(target) => command.arg("--symlink").args([target, path]),
                Mount::ReadOnlyTmpfs => {
                    read_only.push(path);
                    command.arg("--tmpfs").arg(path)
                }
                Mount::Tmpfs => {
                    add_tmpfs(command, path);
                    continue;
                }
            };
        }
        for path in read_only {
            command.arg("--remount-ro").arg(path);
        }
        command.arg("--chdir").arg(&self.working);
        Ok(())
    }
}
