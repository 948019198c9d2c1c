//! `keystile trust`

mod acceptance;
mod review;

use std::io::{self, Write};
use std::path::PathBuf;

use super::Outcome;
use super::flags::StateFlags;
use super::policy_flags::DEFAULT;
use crate::common::text::printable;
use crate::config::Source;
pub use acceptance::{Acceptance, Exposure, accept};

/// Show what a policy reads, runs and may send where, and accept it
///
/// A keystile.yaml that a command merely finds may have come with a cloned repository. So `run`,
/// `serve`, `env` and `check --live` use it only once you have accepted that path and content.
#[derive(clap::Args)]
pub struct Args {
    /// The policy file
    #[arg(env = "KEYSTILE_POLICY", value_name = "FILE", default_value = DEFAULT)]
    file: PathBuf,
    #[command(flatten)]
    state: StateFlags,
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    let source = Source {
        file: Some(args.file.clone()),
        presets: Vec::new(),
    };
    let config = source.load()?;
    let mut out = io::stdout();
    out.write_all(review::text(&config).as_bytes())?;
    accept(&config, &args.state.dir()?)?;
    writeln!(out, "Accepted {}.", printable(&args.file.to_string_lossy()))?;
    Ok(Outcome::Yes)
}
