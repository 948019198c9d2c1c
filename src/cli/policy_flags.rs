//! The flags that say where the policy comes from.

use std::path::PathBuf;

use crate::config::Source;

#[derive(clap::Args)]
pub struct PolicyFlags {
    /// The policy file [default: keystile.yaml, unless --preset is given]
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
    pub fn source(&self) -> Source {
        let default = || self.presets.is_empty().then(|| "keystile.yaml".into());
        Source {
            file: self.policy.clone().or_else(default),
            presets: self.presets.clone(),
        }
    }
}
