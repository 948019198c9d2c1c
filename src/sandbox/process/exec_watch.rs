//! Observes each `execve` in the sandbox, through seccomp's user notification.
//!
//! The kernel reports the call and not its result, so this checks the file as the kernel is about
//! to. The caller can swap the file in between: this is for the audit log, not for enforcement.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, IoSliceMut, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::libc::{AT_FDCWD, PATH_MAX, SYS_execve, SYS_execveat};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, Mode, OFlags, ResolveFlags, access, open, openat2};
use rustix::io::{Errno, retry_on_intr};
use seccompy::{
    Filter, FilterAction, FilterArgs, FilterWithListenerFlags, SeccompNotif, SetFilterError,
};
use tokio::sync::mpsc::Sender;

/// The kernel reads this much of a script, and follows this many interpreters.
const SCRIPT_HEAD: u64 = 256;
const INTERPRETERS: usize = 5;

const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// From now on each `execve` of this thread and its children waits for `watch`.
pub fn intercept() -> anyhow::Result<OwnedFd> {
    let mut filter = Filter::new(FilterArgs {
        default_action: FilterAction::Allow,
        ..FilterArgs::default()
    });
    let calls = [SYS_execve as u32, SYS_execveat as u32];
    filter.add_syscall_group(&calls, FilterAction::UserNotif);
    let program = filter.compile()?;
    let install = |ignore_non_fatal_signals| {
        let flags = FilterWithListenerFlags {
            ignore_non_fatal_signals,
            ..FilterWithListenerFlags::default()
        };
        seccompy::set_filter_with_listener(flags, &program)
    };
    Ok(match install(true) {
        // Linux before 5.19 rejects the flag, so install the filter without it.
        Err(SetFilterError::InvalidArguments) => install(false)?,
        listener => listener?,
    })
}

/// Sends the real path of each program before it starts, or `None` if it is unreadable, until the
/// sandbox ends. Runs outside, since the namespace's owner can read even a non-dumpable process.
pub fn watch(listener: &OwnedFd, programs: &Sender<Option<PathBuf>>) {
    let raw = listener.as_raw_fd();
    let mut fds = [PollFd::new(listener, PollFlags::IN)];
    while retry_on_intr(|| poll(&mut fds, None)).is_ok()
        && fds.iter().all(|fd| fd.revents() != PollFlags::HUP)
    {
        // These fail only if the caller was interrupted or killed meanwhile.
        let Ok(call) = seccompy::receive_notification(raw) else {
            continue;
        };
        let started = match executed_files(&call) {
            Ok(paths) => paths.into_iter().map(Some).collect(),
            Err(_) => vec![None],
        };
        if !started.is_empty() && seccompy::check_validity(raw, &call).unwrap_or(false) {
            for path in started {
                let _ = programs.blocking_send(path);
            }
        }
        let _ = seccompy::send_response(raw, seccompy::continue_syscall(call));
    }
}

/// The file and its interpreters; nothing if the call is going to fail.
fn executed_files(call: &SeccompNotif) -> io::Result<Vec<PathBuf>> {
    let (mut folder, address) = match (i64::from(call.data.nr), call.data.args) {
        (number, [address, ..]) if number == SYS_execve => (AT_FDCWD, address),
        (_, [folder, address, ..]) => (folder as i32, address),
    };
    let process = PathBuf::from(format!("/proc/{}", call.pid));
    let mut name = read_path(call.pid, address as usize)?;
    let mut started = Vec::new();
    for _ in 0..=INTERPRETERS {
        let Some(file) = locate(&process, folder, &name)? else {
            break;
        };
        let link = format!("/proc/self/fd/{}", file.as_raw_fd());
        if !fs::metadata(&link)?.is_file() || access(&link, Access::EXEC_OK).is_err() {
            break;
        }
        started.push(fs::read_link(&link)?);
        match interpreter(&link) {
            Some(next) => (folder, name) = (AT_FDCWD, next),
            None => return Ok(started),
        }
    }
    Ok(Vec::new())
}

fn read_path(pid: u32, base: usize) -> io::Result<PathBuf> {
    const MAX: usize = PATH_MAX as usize;
    // In two parts, since the next page may not be mapped.
    let first = MAX - base % MAX;
    let parts = [(base, first), (base.wrapping_add(first), MAX - first)];
    let parts = parts.map(|(base, len)| RemoteIoVec { base, len });
    let mut bytes = [0; MAX];
    let pid = nix::unistd::Pid::from_raw(pid.cast_signed());
    process_vm_readv(pid, &mut [IoSliceMut::new(&mut bytes)], &parts)?;
    let name = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(OsStr::from_bytes(name).into())
}

/// Opens `name` as `process` sees it.
fn locate(process: &Path, folder: i32, name: &Path) -> io::Result<Option<OwnedFd>> {
    let start = match folder {
        AT_FDCWD if name.as_os_str().is_empty() => return Ok(None),
        AT_FDCWD => process.join("cwd"),
        _ => process.join(format!("fd/{folder}")),
    };
    let own = (["/proc/self", "/proc/thread-self", "/dev"].iter())
        .find_map(|prefix| name.strip_prefix(prefix).ok())
        .filter(|rest| *rest == Path::new("exe") || rest.parent() == Some(Path::new("fd")));
    let opened = if name.as_os_str().is_empty() {
        open(start, PATH_ONLY, Mode::empty())
    } else if let Some(own) = own {
        open(process.join(own), PATH_ONLY, Mode::empty())
    } else {
        let root = open(process.join("root"), PATH_ONLY, Mode::empty())?;
        let path = match name.is_absolute() {
            true => name.to_owned(),
            false => fs::read_link(start)?.join(name),
        };
        // EAGAIN: a rename anywhere raced with a `..`.
        let in_root = ResolveFlags::IN_ROOT;
        let attempt = || openat2(&root, &path, PATH_ONLY, Mode::empty(), in_root);
        let mut attempts = std::iter::repeat_with(attempt).take(8);
        (attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN)))).unwrap_or(Err(Errno::AGAIN))
    };
    match opened {
        Ok(file) => Ok(Some(file)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP | Errno::NAMETOOLONG)
            if own.is_none() && !name.as_os_str().is_empty() && !name.starts_with("/proc") =>
        {
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

/// The path after `#!`.
fn interpreter(script: &str) -> Option<PathBuf> {
    // A lease on the file would make a blocking open wait.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(open(script, flags, Mode::empty()).ok()?);
    let mut head = Vec::with_capacity(SCRIPT_HEAD as usize);
    file.take(SCRIPT_HEAD).read_to_end(&mut head).ok()?;
    let line = head.strip_prefix(b"#!")?.split(|&b| b == b'\n').next()?;
    let mut words = line.split(|byte| b" \t\0".contains(byte));
    Some(OsStr::from_bytes(words.find(|word| !word.is_empty())?).into())
}
