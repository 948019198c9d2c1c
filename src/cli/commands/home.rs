//! `keystile home`: lists and removes kept homes.

use std::io::{self, Write};

use anyhow::anyhow;
use serde_json::json;

use crate::cli::Outcome;
use crate::cli::flags::StateFlags;
use crate::cli::output::listing::render_list;
use crate::config::check_home_name;
use crate::sandbox::files::KeptHome;

/// List or remove the homes that `run` keeps between runs
#[derive(clap::Args)]
pub struct HomeArgs {
    #[command(subcommand)]
    command: HomeCommand,
    #[command(flatten)]
    state: StateFlags,
}

#[derive(clap::Subcommand)]
enum HomeCommand {
    /// List the kept homes, with their size and last use
    List {
        /// Print JSON
        #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
    /// Delete a kept home, with its history, settings and any sign-in
    Remove {
        /// As `home list` shows it
        name: String,
    },
}

pub fn run(args: HomeArgs) -> anyhow::Result<Outcome> {
    let state_dir = args.state.dir()?;
    let report = match args.command {
        HomeCommand::List { json } => {
            let homes = KeptHome::list(&state_dir).into_iter().map(|home| {
                json!({
                    "name": home.name,
                    "size": indicatif::HumanBytes(home.bytes).to_string(),
                    "bytes": home.bytes,
                    "last_used": humantime::format_rfc3339_seconds(home.last_used).to_string(),
                    "folder": home.last_folder,
                })
            });
            let columns = ["name", "size", "last_used", "folder"];
            render_list(homes.collect(), &columns, json)
        }
        HomeCommand::Remove { name } => {
            let checked = check_home_name(&name).map_err(|why| anyhow!(why))?;
            KeptHome::remove(&state_dir, checked)?;
            format!("removed the kept home {name}\n")
        }
    };
    io::stdout().write_all(report.as_bytes())?;
    Ok(Outcome::Yes)
}
