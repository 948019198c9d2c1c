//! The command line: one file per command.

mod admin_client;
mod admin_flags;
mod approvals;
mod audit;
mod audit_flags;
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
mod flags;
mod gateway_flags;
mod home;
mod init;
mod learn;
mod listing;
mod logging;
mod marks;
mod network_flags;
mod policy_flags;
mod run;
mod runtime;
mod sandbox;
mod schema;
mod serve;
mod stderr;
mod store;
mod trust;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An egress gateway for AI agents: it judges each request and attaches secrets that the agent
/// never sees.
#[derive(Parser)]
#[command(name = "keystile", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Each command's help is the doc comment of its `Args`.
#[derive(Subcommand)]
enum Command {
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

/// A command's answer: exit status 0 or 1. An error, "could not do it", is 2.
pub enum Outcome {
    Yes,
    No,
}

/// Runs the `keystile` command with this process's arguments.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Demo(args) => demo::run(args),
        Command::Init(args) => init::run(args),
        Command::Serve(args) => serve::run(*args),
        Command::Completions(args) => completions::run(args),
        Command::Env(args) => env::run(args),
        Command::Check(args) => check::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Run(args) => run::run(*args),
        Command::Trust(args) => trust::run(args),
        Command::Home(args) => home::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Firewall(args) => firewall::run(args),
        Command::Sandbox(args) => sandbox::run(args),
        Command::Block(args) => block::run(args),
        Command::Approvals(args) => approvals::run(args),
        Command::Marks(args) => marks::run(args),
        Command::Store(args) => store::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Learn(args) => learn::run(*args),
        Command::Ca(args) => ca::run(args),
        Command::Schema(args) => schema::run(args),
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
