//! Restricts the command with a seccomp filter and Landlock.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::Context;
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr,
};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// A system call's number on x86-64, and in the table that arm64 and RISC-V share.
struct Syscall(i64, i64);

const IOCTL: Syscall = Syscall(16, 29);
const SOCKET: Syscall = Syscall(41, 198);
const CLONE: Syscall = Syscall(56, 220);
const UNSHARE: Syscall = Syscall(272, 97);
const ADD_KEY: Syscall = Syscall(248, 217);
const REQUEST_KEY: Syscall = Syscall(249, 218);
const KEYCTL: Syscall = Syscall(250, 219);
const IO_URING_SETUP: Syscall = Syscall(425, 425);
const CLONE3: Syscall = Syscall(435, 435);

/// The x32 ABI has x86-64's audit architecture, but this bit in each number and its own `ioctl`.
const X32: i64 = 0x4000_0000;
const X32_IOCTL: i64 = X32 | 514;

const TIOCSTI: u64 = 0x5412;
const TIOCLINUX: u64 = 0x541c;
const TIOCSETD: u64 = 0x5423;
const AF_VSOCK: u64 = 40;
const CLONE_NEWUSER: u64 = 0x1000_0000;

/// Blocks the system calls that get past namespaces, for this thread and all its children.
pub fn filter_syscalls(nested: bool) -> anyhow::Result<()> {
    // The command has the same user, and must not trace this process or take its descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    // The kernel reads only 32 bits of each of these arguments.
    let when = |argument, test, value| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        SeccompRule::new(vec![condition])
    };
    let equal = |argument, value| when(argument, SeccompCmpOp::Eq, value);
    let new_user = when(0, SeccompCmpOp::MaskedEq(CLONE_NEWUSER), CLONE_NEWUSER)?;
    let terminal = vec![
        equal(1, TIOCSTI)?,
        equal(1, TIOCLINUX)?,
        equal(1, TIOCSETD)?,
    ];
    let mut forbidden = vec![
        // Typing into a terminal, or taking it over.
        (IOCTL, terminal),
        // vsock leads to a virtual machine's host, and a network namespace may not isolate it.
        (SOCKET, vec![equal(0, AF_VSOCK)?]),
    ];
    if !nested {
        // From a mount namespace of its own, a process could rename the sandbox's mount points.
        forbidden.extend([(CLONE, vec![new_user.clone()]), (UNSHARE, vec![new_user])]);
    }
    refuse(forbidden, Errno::PERM)?;
    // The session's keyring is inherited. A filter cannot read the arguments of `io_uring` or
    // `clone3`. Programs fall back to other calls on ENOSYS.
    let absent = [ADD_KEY, REQUEST_KEY, KEYCTL, IO_URING_SETUP, CLONE3];
    refuse(absent.map(|call| (call, Vec::new())), Errno::NOSYS)
}

/// If Landlock supports it, blocks every Unix socket that was bound outside, except those `given`.
/// Landlock also forbids mounting, so this is not for a nested sandbox.
pub fn refuse_host_sockets(given: &[OsString]) -> anyhow::Result<()> {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let Ok(ruleset) = ruleset.handle_access(AccessFs::ResolveUnix | AccessFs::Refer) else {
        return Ok(());
    };
    // Under any ruleset, moving a file to another folder needs a rule.
    let moves = PathBeneath::new(PathFd::new("/")?, AccessFs::Refer);
    let mut ruleset = ruleset.create()?.add_rule(moves)?;
    for socket in given {
        let rule = PathBeneath::new(PathFd::new(socket)?, AccessFs::ResolveUnix);
        ruleset = ruleset.add_rule(rule)?;
    }
    ruleset.restrict_self()?;
    Ok(())
}

/// A call with no rule is always refused. A call in another architecture's ABI kills the process.
fn refuse(
    calls: impl IntoIterator<Item = (Syscall, Vec<SeccompRule>)>,
    error: Errno,
) -> anyhow::Result<()> {
    let mut rules = BTreeMap::new();
    for (Syscall(x86, generic), when) in calls {
        let numbers = match cfg!(target_arch = "x86_64") {
            true if x86 == IOCTL.0 => vec![x86, X32 | x86, X32_IOCTL],
            true => vec![x86, X32 | x86],
            false => vec![generic],
        };
        rules.extend(numbers.into_iter().map(|number| (number, when.clone())));
    }
    let refusal = SeccompAction::Errno(error.raw_os_error().cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
        .context("cannot filter the command's system calls")
}
