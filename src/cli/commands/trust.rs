//! `keystile trust`: shows a policy and records its acceptance.

use std::io::{self, Write};
use std::path::PathBuf;

use crate::cli::Outcome;
use crate::cli::acceptance::{accept, review};
use crate::cli::flags::{DEFAULT_POLICY_FILE, StateFlags};
use crate::common::text::printable;
use crate::config::PolicySource;

/// Show what a policy reads, runs and may send where, and accept it
///
/// A keystile.yaml that a command merely finds may have come with a cloned repository. So `run`,
/// `serve`, `env` and `check --live` use it only once you have accepted that path and content.
#[derive(clap::Args)]
pub struct TrustArgs {
    /// The policy file
    #[arg(env = "KEYSTILE_POLICY", value_name = "FILE", default_value = DEFAULT_POLICY_FILE)]
    file: PathBuf,
    #[command(flatten)]
    state: StateFlags,
}

pub fn run(args: TrustArgs) -> anyhow::Result<Outcome> {
    let config = PolicySource::of_file(&args.file).load()?;
    let mut out = io::stdout();
    out.write_all(review::text(&config).as_bytes())?;
    accept(&config, &args.state.dir()?)?;
    writeln!(out, "Accepted {}.", printable(&args.file.to_string_lossy()))?;
    Ok(Outcome::Yes)
}
