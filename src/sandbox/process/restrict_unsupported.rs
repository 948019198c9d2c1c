//! Replaces `restrict` off Linux, where `SandboxProcess::check_system` fails before this is
//! reached.

pub fn confine(_nested: bool) -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}

pub fn refuse_host_sockets(_: &[std::ffi::OsString]) -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}
