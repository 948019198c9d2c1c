//! Off Linux there is no jail: `Jail::check_system` says so before either of these is reached.

use std::path::PathBuf;

pub fn confine() -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}

pub fn watch(_: Vec<PathBuf>, _: fn(String)) -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}
