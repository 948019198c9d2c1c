//! `keystile block`: blocks hosts on a running gateway.

use http::Method;

use crate::cli::Outcome;
use crate::cli::admin_client::{percent_encode, run_and_print};
use crate::cli::flags::AdminFlags;
use crate::cli::output::listing::{field, render_list};
use crate::common::text::printable;

/// Block a host for every sandbox at once, open streams too
///
/// A block covers every port and tunnel, beats every rule, and is kept in the store.
#[derive(clap::Args)]
pub struct BlockArgs {
    #[command(subcommand)]
    command: BlockCommand,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum BlockCommand {
    /// Block a host
    Add {
        /// A name or address, *.example.com, **.example.com, or ** for every host
        host: String,
    },
    /// Lift a block
    Remove {
        /// As `block list` shows it
        host: String,
    },
    /// List the blocks, leaving out those in the policy
    List {
        /// Print JSON
        #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
}

pub fn run(args: BlockArgs) -> anyhow::Result<Outcome> {
    run_and_print(async {
        let client = args.admin.client()?;
        let path = |host| format!("/v1/blocks/{}", percent_encode(host));
        Ok(match &args.command {
            BlockCommand::Add { host } => {
                let block = client.call(Method::PUT, &path(host), None).await?;
                format!("blocked {}\n", field(&block, "host"))
            }
            BlockCommand::Remove { host } => {
                client.call(Method::DELETE, &path(host), None).await?;
                format!("unblocked {}\n", printable(host))
            }
            BlockCommand::List { json } => {
                let blocks = client.list("/v1/blocks").await?;
                render_list(blocks, &["host", "operator", "created_at"], *json)
            }
        })
    })
}
