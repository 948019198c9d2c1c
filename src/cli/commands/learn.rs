//! `keystile learn`: drafts a policy from audit logs.

use std::io::{self, Write};
use std::path::PathBuf;

use crate::cli::Outcome;
use crate::cli::flags::AuditSelection;
use crate::cli::output::ignore_broken_pipe;
use crate::config::PolicySource;
use crate::config::learn::Learner;

/// Draft a narrow policy from the allowed and observed requests in audit logs
///
/// The draft goes to standard output. Read it before you use it: the agent chose what is in the
/// log. Each write is marked REVIEW.
#[derive(clap::Args)]
pub struct LearnArgs {
    /// Propose only what this policy does not allow yet
    #[arg(long, env = "KEYSTILE_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    selection: AuditSelection,
}

pub fn run(args: LearnArgs) -> anyhow::Result<Outcome> {
    let config = args
        .policy
        .as_deref()
        .map(|file| PolicySource::of_file(file).load())
        .transpose()?;
    let mut learner = Learner::new(config.as_ref().map(|config| &config.policy));
    args.selection.read(args.selection.open()?, |record| {
        learner.add(&record);
        Ok(())
    })?;
    let draft = learner.draft()?;
    ignore_broken_pipe(io::stdout().write_all(draft.as_bytes()).map_err(Into::into))
}
