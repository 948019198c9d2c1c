//! One module for each command, with a struct of its arguments and a `run` function.

mod approvals;
mod audit;
mod block;
mod ca;
mod check;
mod completions;
mod connector;
mod demo;
mod diff;
mod doctor;
mod env;
mod explain;
mod firewall;
mod home;
mod init;
mod kube;
mod learn;
mod login;
mod man;
mod marks;
mod replay;
mod run;
mod sandbox;
mod schema;
mod secret;
mod serve;
mod sign_in;
mod store;
mod trust;

use super::Outcome;

/// Each command's help is the doc comment of its arguments' struct.
#[derive(clap::Subcommand)]
pub enum CliCommand {
    Demo(demo::DemoArgs),
    Init(init::InitArgs),
    Serve(Box<serve::ServeArgs>),
    Connector(Box<connector::ConnectorArgs>),
    Env(env::EnvArgs),
    Check(check::CheckArgs),
    Explain(explain::ExplainArgs),
    Diff(diff::DiffArgs),
    Replay(Box<replay::ReplayArgs>),
    Run(Box<run::RunArgs>),
    Trust(trust::TrustArgs),
    Login(login::LoginArgs),
    Logout(login::LogoutArgs),
    Secret(secret::SecretArgs),
    Home(home::HomeArgs),
    Doctor(doctor::DoctorArgs),
    Firewall(firewall::FirewallArgs),
    Kube(kube::KubeArgs),
    SignIn(sign_in::SignInArgs),
    Sandbox(sandbox::SandboxArgs),
    Block(block::BlockArgs),
    Approvals(approvals::ApprovalsArgs),
    Marks(marks::MarksArgs),
    Store(store::StoreArgs),
    Audit(audit::AuditArgs),
    Learn(Box<learn::LearnArgs>),
    Ca(ca::CaArgs),
    Schema(schema::SchemaArgs),
    Completions(completions::CompletionsArgs),
    Man(man::ManArgs),
}

impl CliCommand {
    pub fn run(self) -> anyhow::Result<Outcome> {
        match self {
            Self::Demo(args) => demo::run(args),
            Self::Init(args) => init::run(args),
            Self::Serve(args) => serve::run(*args),
            Self::Completions(args) => completions::run(args),
            Self::Man(args) => man::run(args),
            Self::Connector(args) => connector::run(*args),
            Self::Env(args) => env::run(args),
            Self::Check(args) => check::run(args),
            Self::Explain(args) => explain::run(args),
            Self::Diff(args) => diff::run(args),
            Self::Replay(args) => replay::run(*args),
            Self::Kube(args) => kube::run(args),
            Self::SignIn(args) => sign_in::run(args),
            Self::Run(args) => run::run(*args),
            Self::Trust(args) => trust::run(args),
            Self::Login(args) => login::run(args),
            Self::Logout(args) => login::logout(args),
            Self::Secret(args) => secret::run(args),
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
