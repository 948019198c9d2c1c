//! `keystile man`: writes the manual pages.

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;

use crate::cli::{Cli, Outcome};

/// Write a manual page for each command into a folder
///
/// For your own use: keystile man ~/.local/share/man/man1
#[derive(clap::Args)]
pub struct ManArgs {
    folder: PathBuf,
}

pub fn run(ManArgs { folder }: ManArgs) -> anyhow::Result<Outcome> {
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    Ok(Outcome::Yes)
}
