//! `keystile schema`: prints the policy's JSON Schema.

use std::io::{self, Write};

use crate::cli::Outcome;
use crate::config;

/// Print the JSON Schema of the policy file, for editors
#[derive(clap::Args)]
pub struct SchemaArgs {}

pub fn run(_: SchemaArgs) -> anyhow::Result<Outcome> {
    io::stdout().write_all(config::SCHEMA.as_bytes())?;
    Ok(Outcome::Yes)
}
