//! Closes file descriptors inherited from the caller. bubblewrap would pass them on, and one for a
//! folder or a socket is a way out of the sandbox.

use std::fs;
use std::io;
use std::path::Path;
use std::process::Command;

use rustix::fs::OFlags;

/// The descriptors above standard error that a child would inherit.
pub fn inherited_fds() -> io::Result<Vec<u32>> {
    let mut inherited = Vec::new();
    for entry in fs::read_dir("/proc/self/fdinfo")? {
        let entry = entry?;
        let number = (entry.file_name().to_str()).and_then(|name| name.parse::<u32>().ok());
        // A descriptor that was closed meanwhile was this process's own, not an inherited one.
        let info = fs::read_to_string(entry.path()).unwrap_or_default();
        let flags = (info.lines().find_map(|line| line.strip_prefix("flags:")))
            .and_then(|octal| u32::from_str_radix(octal.trim(), 8).ok());
        if flags.is_some_and(|flags| flags & OFlags::CLOEXEC.bits() == 0) {
            inherited.extend(number.filter(|&number| number > 2));
        }
    }
    Ok(inherited)
}

/// Runs `program` without the inherited descriptors. Safe Rust cannot close one by number, so a
/// shell does.
pub fn command_without_inherited(program: &Path) -> io::Result<Command> {
    let inherited = inherited_fds()?;
    let shell = match inherited.iter().max() {
        None => return Ok(Command::new(program)),
        // POSIX promises no more than one digit.
        Some(..=9) => "/bin/sh",
        Some(_) => "/bin/bash",
    };
    let closes: String = inherited.iter().map(|n| format!(" {n}>&-")).collect();
    let mut command = Command::new(shell);
    // bash would read ~/.bashrc, as its standard input is a socket.
    command.args((shell == "/bin/bash").then_some("--norc"));
    command.arg("-c").arg(format!("exec \"$@\"{closes}"));
    command.arg("sh").arg(program);
    Ok(command)
}
