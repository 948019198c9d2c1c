//! Off Linux there is no jail: `Jail::check_system` says so before this is reached.

pub fn confine() -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}
