//! Flags that several commands share.

use std::net::{AddrParseError, SocketAddr};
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
            .or_else(default_state_dir)
            .context("there is no home folder to keep state in; pass --state-dir")?;
        Ok(std::path::absolute(dir)?)
    }
}

pub fn default_state_dir() -> Option<PathBuf> {
    Some(
        dirs::state_dir()
            .or_else(dirs::data_local_dir)?
            .join("keystile"),
    )
}

/// An address whose port may be left out.
pub fn name_server(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse()
        .or_else(|_| Ok(SocketAddr::new(text.parse()?, 53)))
}
