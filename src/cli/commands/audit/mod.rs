//! `keystile audit`: reads audit logs.

mod format;
mod report;
mod show;
mod summary;
mod verify;

use crate::cli::Outcome;

/// Verify, summarise and list audit logs
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Verify(verify::Args),
    Report(Box<report::Args>),
    Show(Box<show::Args>),
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    match args.command {
        Command::Verify(args) => verify::run(args),
        Command::Report(args) => report::run(*args),
        Command::Show(args) => show::run(*args),
    }
}
