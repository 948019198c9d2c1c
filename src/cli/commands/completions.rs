//! `keystile completions`: prints a shell completion script.

use std::io::Write;

use clap::CommandFactory;

use crate::cli::{Cli, Outcome};

/// Print a completion script for a shell
///
/// For bash, add this to ~/.bashrc: source <(keystile completions bash)
#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

pub fn run(args: CompletionsArgs) -> anyhow::Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "keystile", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(Outcome::Yes)
}
