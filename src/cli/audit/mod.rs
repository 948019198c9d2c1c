//! `keystile audit`

mod output;
mod report;
mod selection;
mod show;
mod summary;

pub use output::unless_closed;
pub use selection::Selection;

use super::Outcome;

/// Read audit logs
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Report(Box<report::Args>),
    Show(Box<show::Args>),
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    match args.command {
        Command::Report(args) => report::run(*args),
        Command::Show(args) => show::run(*args),
    }
}
