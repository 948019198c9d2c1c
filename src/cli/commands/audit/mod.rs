//! `keystile audit`: reads audit logs.

mod format;
mod report;
mod show;

mod verify;

use crate::cli::Outcome;

/// Verify, summarise and list audit logs
#[derive(clap::Args)]
pub struct AuditArgs {
    #[command(subcommand)]
    command: AuditCommand,
}

#[derive(clap::Subcommand)]
enum AuditCommand {
    Verify(verify::VerifyArgs),
    Report(Box<report::ReportArgs>),
    Show(Box<show::ShowArgs>),
}

pub fn run(args: AuditArgs) -> anyhow::Result<Outcome> {
    match args.command {
        AuditCommand::Verify(args) => verify::run(args),
        AuditCommand::Report(args) => report::run(*args),
        AuditCommand::Show(args) => show::run(*args),
    }
}
