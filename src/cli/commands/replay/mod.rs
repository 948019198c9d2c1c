//! `keystile replay`: judges an audit log's requests against another policy.

mod judge;
mod report;

use crate::cli::Outcome;
use crate::cli::flags::{AuditSelection, PolicyFlags};
use crate::cli::output::print_report;
use judge::Replayer;
use report::ReplayReport;

/// Say whose logged requests would get another verdict under a policy
///
/// Sends nothing and needs no secret. The policy is judged as it is written, so remove `enforce:
/// false` from it to see what enforcing would refuse. Exits with 1 if any verdict would change.
#[derive(clap::Args)]
pub struct ReplayArgs {
    #[command(flatten)]
    selection: AuditSelection,
    #[command(flatten)]
    policy: PolicyFlags,
    /// Print the report as JSON, with up to 1,000 distinct requests in each group
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

pub fn run(args: ReplayArgs) -> anyhow::Result<Outcome> {
    let config = args.policy.source().load_for_review()?;
    let (mut replayer, mut report) = (Replayer::new(&config.policy), ReplayReport::default());
    let is_selected = args.selection.filter();
    let unreadable = args.selection.open()?.read(|record| {
        match record.event.as_str() {
            "sandbox" => replayer.note_sandbox(&record),
            "request" if is_selected(&record) => report.add(&record, replayer.judge(&record)),
            "refusals" if is_selected(&record) => report.unlisted_refusals += record.count,
            _ => {}
        }
        Ok(())
    })?;
    report.finish(unreadable);
    print_report(&report, args.json, ReplayReport::print)?;
    Ok(report.ok.into())
}
