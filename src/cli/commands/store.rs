//! `keystile store`: accepts a store that has lost data.

use http::Method;

use crate::app;
use crate::cli::Outcome;
use crate::cli::admin_client::run_and_print;
use crate::cli::flags::AdminFlags;
use crate::store::{Store, StoreLocation};

/// Deal with a store that has lost data
#[derive(clap::Args)]
pub struct StoreArgs {
    #[command(subcommand)]
    command: StoreCommand,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum StoreCommand {
    /// Go on with a store that has come back empty or older, on every replica
    ///
    /// What the replicas remember as revoked, blocked or spent stays so. This asks the gateway at
    /// --admin, or else one that runs in the state folder. With neither, it opens the store itself.
    Accept {
        /// The store to open if no gateway runs, as `serve` takes it
        #[arg(long, env = "KEYSTILE_STORE", value_name = "URL")]
        #[arg(default_value = "embedded", hide_env_values = true)]
        store: StoreLocation,
    },
}

pub fn run(args: StoreArgs) -> anyhow::Result<Outcome> {
    let StoreCommand::Accept { store: location } = &args.command;
    run_and_print(async {
        let (accepted, which) = if args.admin.finds_gateway() {
            let client = args.admin.client_for_any_gateway()?;
            let response = client.call(Method::POST, "/v1/store/accept", None).await?;
            let accepted = response.get("accepted") == Some(&true.into());
            (accepted, "the gateway's store")
        } else {
            let state_dir = args.admin.state.dir()?;
            anyhow::ensure!(
                state_dir.is_dir(),
                "found no gateway; pass its --admin or its --state-dir"
            );
            let store = Store::open(location, &state_dir).await?;
            let rules = app::merge_rules();
            store.enable_recovery(&state_dir, rules, None).await?;
            let accepted = store.accept_offline().await?;
            store.close().await;
            match location {
                StoreLocation::Embedded => (accepted, "the embedded store"),
                StoreLocation::Redis(_) => (accepted, "the shared store"),
            }
        };
        Ok(match accepted {
            true => format!("accepted {which} as it is\n"),
            false => format!("{which} has no loss to accept\n"),
        })
    })
}
