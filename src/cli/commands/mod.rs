//! One module for each command, with its flags in `Args` and its entry point in `run`.

mod approvals;
mod audit;
mod block;
mod ca;
mod check;
mod completions;
mod demo;
mod diff;
mod doctor;
mod env;
mod explain;
mod firewall;
mod home;
mod init;
mod learn;
mod marks;
mod run;
mod sandbox;
mod schema;
mod serve;
mod store;
mod trust;

use super::Outcome;

/// Each command's help is the doc comment of its `Args`.
#[derive(clap::Subcommand)]
pub enum CliCommand {
    Demo(demo::Args),
    Init(init::Args),
    Serve(Box<serve::Args>),
    Env(env::Args),
    Check(check::Args),
    Explain(explain::Args),
    Diff(diff::Args),
    Run(Box<run::Args>),
    Trust(trust::Args),
    Home(home::Args),
    Doctor(doctor::Args),
    Firewall(firewall::Args),
    Sandbox(sandbox::Args),
    Block(block::Args),
    Approvals(approvals::Args),
    Marks(marks::Args),
    Store(store::Args),
    Audit(audit::Args),
    Learn(Box<learn::Args>),
    Ca(ca::Args),
    Schema(schema::Args),
    Completions(completions::Args),
}

impl CliCommand {
    pub fn run(self) -> anyhow::Result<Outcome> {
        match self {
            Self::Demo(args) => demo::run(args),
            Self::Init(args) => init::run(args),
            Self::Serve(args) => serve::run(*args),
            Self::Completions(args) => completions::run(args),
            Self::Env(args) => env::run(args),
            Self::Check(args) => check::run(args),
            Self::Explain(args) => explain::run(args),
            Self::Diff(args) => diff::run(args),
            Self::Run(args) => run::run(*args),
            Self::Trust(args) => trust::run(args),
            Self::Home(args) => home::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Firewall(args) => firewall::run(args),
            Self::Sandbox(args) => sandbox::run(args),
            Self::Block(args) => block::run(args),
            Self::Approvals(args) => approvals::run(args),
            Self::Marks(args) => marks::run(args),
            Self::Store(args) => store::run(args),
            Self::Audit(args) => audit::run(args),
            Self::Learn(args) => learn::run(*args),
            Self::Ca(args) => ca::run(args),
            Self::Schema(args) => schema::run(args),
        }
    }
}
