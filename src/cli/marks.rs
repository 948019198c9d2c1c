//! `keystile marks`

use std::io::{self, Write};

use http::Method;

use super::Outcome;
use super::admin_client::{segment, talk};
use super::admin_flags::AdminFlags;
use super::listing::render_list;
use crate::common::text::printable;

/// Show or clear what `after` rules remember: the services that each sandbox has read from
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the sandboxes that have marks
    List {
        /// Print JSON
        #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
    /// Forget a sandbox's marks. Do this only once the sandbox has lost what it read
    Clear {
        /// As `marks list` shows it; `anonymous` under a policy without roles
        sandbox_id: String,
    },
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    talk(async {
        let client = args.admin.client()?;
        let report = match &args.command {
            Command::List { json } => render_list(
                client.list("/v1/marks").await?,
                &["sandbox_id", "services"],
                *json,
            ),
            Command::Clear { sandbox_id } => {
                client
                    .call(
                        Method::DELETE,
                        &format!("/v1/marks/{}", segment(sandbox_id)),
                        None,
                    )
                    .await?;
                format!("cleared the marks of {}\n", printable(sandbox_id))
            }
        };
        Ok(io::stdout().write_all(report.as_bytes())?)
    })
}
