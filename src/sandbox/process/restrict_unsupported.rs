//! Replaces `restrict` off Linux, where `SandboxProcess::check_system` fails first.

pub fn filter_syscalls(_nested: bool) -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}

pub fn refuse_host_sockets(_: &[std::ffi::OsString]) -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}
