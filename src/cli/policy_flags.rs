//! The flags that say where the policy comes from.

use std::path::{Path, PathBuf};

use super::flags::StateFlags;
use super::logging::announce;
use super::trust::Acceptance;
use crate::config::{Config, Source};

pub const DEFAULT: &str = "keystile.yaml";

#[derive(clap::Args)]
pub struct PolicyFlags {
    /// The policy file [default: keystile.yaml, unless --preset is given; see `keystile trust`]
    #[arg(long, env = "KEYSTILE_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,

    /// Add a built-in service, with its secret from the usual variable (repeatable)
    #[arg(
        long = "preset",
        env = "KEYSTILE_PRESET",
        value_name = "NAME",
        value_delimiter = ','
    )]
    presets: Vec<String>,
}

impl PolicyFlags {
    /// Whether the policy is whatever file of the usual name lies in the working folder.
    pub fn is_found(&self) -> bool {
        self.policy.is_none() && self.presets.is_empty()
    }

    /// For a command that fetches secrets or prints variables.
    pub fn require_acceptance(&self, config: &Config, state: &StateFlags) -> anyhow::Result<()> {
        if self.is_found() {
            Acceptance::obtain(config, true, &state.dir()?)?;
        }
        Ok(())
    }

    pub fn source(&self) -> Source {
        if self.policy.is_none() && !self.presets.is_empty() && Path::new(DEFAULT).exists() {
            announce(&format!(
                "{DEFAULT} is not read, since --preset is given without --policy"
            ));
        }
        let default = || self.presets.is_empty().then(|| DEFAULT.into());
        Source {
            file: self.policy.clone().or_else(default),
            presets: self.presets.clone(),
        }
    }
}
