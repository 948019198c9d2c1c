//! The flag that names the state folder.

use std::path::PathBuf;

use anyhow::Context;

#[derive(Clone, clap::Args)]
pub struct StateFlags {
    /// Folder for the CA, the admin token and the store [default: the platform's state folder]
    #[arg(long, env = "KEYSTILE_STATE_DIR", value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
}

impl StateFlags {
    pub fn dir(&self) -> anyhow::Result<PathBuf> {
        let dir = (self.state_dir.clone())
            .or_else(crate::app::default_state_dir)
            .context("there is no home folder to keep state in; pass --state-dir")?;
        Ok(std::path::absolute(dir)?)
    }
}
