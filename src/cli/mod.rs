//! The command line. `commands` has one module for each command; the other modules are shared.

mod acceptance;
mod admin_client;
mod commands;
mod flags;
mod output;
mod runtime;
mod sandbox_env;
mod ssh_program;
mod stored_secrets;

use std::process::ExitCode;

use clap::Parser;

/// An egress gateway for AI agents: it judges each request and attaches secrets that the agent
/// never sees.
#[derive(Parser)]
#[command(name = "keystile", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: commands::CliCommand,
}

/// A command's result: exit status 0 or 1. An error exits with 2.
pub enum Outcome {
    Yes,
    No,
}

impl From<bool> for Outcome {
    fn from(is_yes: bool) -> Self {
        if is_yes { Self::Yes } else { Self::No }
    }
}

/// Runs the `keystile` command with this process's arguments.
pub fn main() -> ExitCode {
    let args = Vec::from_iter(std::env::args_os().skip(1));
    let outcome = match ssh_program::is_called(&args) {
        true => ssh_program::run(&args),
        false => Cli::parse().command.run(),
    };
    match outcome {
        Ok(Outcome::Yes) => ExitCode::SUCCESS,
        Ok(Outcome::No) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}
