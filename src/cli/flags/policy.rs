//! The flags that say where the policy comes from.

use std::path::{Path, PathBuf};

use super::StateFlags;
use crate::cli::acceptance::Acceptance;
use crate::cli::output::announce;
use crate::config::{Config, PolicySource};

pub const DEFAULT_POLICY_FILE: &str = "keystile.yaml";
const SYSTEM_BOUNDARY: &str = "/etc/keystile/boundary.yaml";

#[derive(clap::Args)]
pub struct PolicyFlags {
    /// The policy file [default: keystile.yaml, unless --preset is given; see `keystile trust`]
    #[arg(long, env = "KEYSTILE_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Add a built-in service, with its secret from the usual variable (repeatable)
    #[arg(long = "preset", env = "KEYSTILE_PRESET", value_name = "NAME")]
    #[arg(value_delimiter = ',')]
    presets: Vec<String>,
    /// A policy without secrets or roles that must let each request out too (repeatable). So must
    /// /etc/keystile/boundary.yaml, where it exists
    #[arg(long = "boundary", env = "KEYSTILE_BOUNDARY", value_name = "FILE")]
    boundaries: Vec<PathBuf>,
}

impl PolicyFlags {
    /// Whether the policy is the working folder's `keystile.yaml`, which no flag has named.
    pub fn is_implicit(&self) -> bool {
        self.policy.is_none() && self.presets.is_empty()
    }

    /// Commands that fetch secrets or print variables call this before they use the policy.
    pub fn require_acceptance(&self, config: &Config, state: &StateFlags) -> anyhow::Result<()> {
        if self.is_implicit() {
            Acceptance::obtain(config, true, &state.dir()?)?;
        }
        Ok(())
    }

    pub fn source(&self) -> PolicySource {
        if self.policy.is_none()
            && !self.presets.is_empty()
            && Path::new(DEFAULT_POLICY_FILE).exists()
        {
            announce(&format!(
                "{DEFAULT_POLICY_FILE} is not read, since --preset is given without --policy"
            ));
        }
        let default = || self.presets.is_empty().then(|| DEFAULT_POLICY_FILE.into());
        PolicySource {
            file: self.policy.clone().or_else(default),
            presets: self.presets.clone(),
            boundaries: self.boundaries.clone(),
            system_boundary: Some(SYSTEM_BOUNDARY.into()),
        }
    }
}
