//! `keystile marks`: lists and clears the marks that `after` rules read.

use http::Method;

use crate::cli::Outcome;
use crate::cli::admin_client::{percent_encode, run_and_print};
use crate::cli::flags::AdminFlags;
use crate::cli::output::listing::render_list;
use crate::common::text::printable;

/// Show or clear what `after` rules remember: the services that each sandbox has read from
#[derive(clap::Args)]
pub struct MarksArgs {
    #[command(subcommand)]
    command: MarksCommand,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum MarksCommand {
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

pub fn run(args: MarksArgs) -> anyhow::Result<Outcome> {
    run_and_print(async {
        let client = args.admin.client()?;
        Ok(match &args.command {
            MarksCommand::List { json } => {
                let marks = client.list("/v1/marks").await?;
                render_list(marks, &["sandbox_id", "services"], *json)
            }
            MarksCommand::Clear { sandbox_id } => {
                let path = format!("/v1/marks/{}", percent_encode(sandbox_id));
                client.call(Method::DELETE, &path, None).await?;
                format!("cleared the marks of {}\n", printable(sandbox_id))
            }
        })
    })
}
