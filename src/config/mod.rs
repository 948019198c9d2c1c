//! Loads the policy file and `--preset` flags. Loading needs no secret and no network, and gives
//! either a whole policy or an error.
//!
//! `yaml` parses the text into `settings`, `presets` expands the services, and `compile` builds
//! the policy and runs `warnings`. `explain` and `learn` work with the compiled policy.

mod compile;
mod diagnostics;
mod explain;
pub mod learn;
mod preset_catalog;
mod presets;
mod run;
mod settings;
#[cfg(test)]
mod tests;
mod values;
mod warnings;
mod yaml;

use std::io;
use std::path::{Path, PathBuf};

pub use diagnostics::{ConfigError, Warning};
pub use explain::{
    DryRun, DryRunOutcome, DryRunSandbox, Explanation, TestCase, Verdict, choose_role,
};
pub use preset_catalog::{PRESETS, Preset, all as all_presets, preset};
pub use presets::{AgentPreset, ConfiguredAgent};
pub use run::{PROJECT_HOME, PortMapping, RunSettings, check_home_name};
pub use yaml::parse as parse_yaml;

use crate::policy::Policy;
use crate::secrets::SecretSpecs;
use compile::files::{self, PolicyFiles};

/// Where a policy comes from.
#[derive(Clone, Debug)]
pub struct PolicySource {
    pub file: Option<PathBuf>,
    pub presets: Vec<String>,
}

pub struct Config {
    pub policy: Policy,
    pub secrets: SecretSpecs,
    pub run: RunSettings,
    pub agents: Vec<ConfiguredAgent>,
    pub tests: Vec<TestCase>,
    pub warnings: Vec<Warning>,
    /// The SHA-256, in hex, of the policy file's bytes; without a file, of the presets' names.
    pub sha256: String,
    /// Every file that was read, the policy first, with the SHA-256 of the bytes that were used.
    pub files: Vec<(PathBuf, [u8; 32])>,
    /// Keys and tokens that the policy names outside `secrets`. No sandbox may read them.
    pub private_files: Vec<PathBuf>,
    /// Files outside `secrets` that are read as the gateway runs. No sandbox may change them.
    pub watched_files: Vec<PathBuf>,
}

impl Config {
    /// The agent presets among a role's services.
    pub fn agents_of(&self, role: &str) -> impl Iterator<Item = &ConfiguredAgent> {
        let services = self.policy.services_of(role);
        (self.agents.iter()).filter(|agent| services.iter().any(|s| s.name == agent.service))
    }

    /// A line for each of the policy's `tests` that fails.
    pub fn failing_tests(&self) -> impl Iterator<Item = String> {
        self.tests.iter().filter_map(|test| {
            let outcome = test.dry_run.judge(&self.policy, &test.sandbox);
            let (line, verdict) = (test.line, outcome.verdict());
            let by = outcome.rule().map(|rule| format!(" by {rule}"));
            let by = by.unwrap_or_default();
            (!test.accepts(&outcome))
                .then(|| format!("the policy's test on line {line} fails: it gets {verdict}{by}"))
        })
    }
}

impl PolicySource {
    pub fn load(&self) -> Result<Config, ConfigError> {
        let presets = self.presets.iter().map(|name| preset(name));
        let presets = presets.collect::<Result<Vec<_>, _>>()?;
        let file = self.file.as_deref();
        let mut files = PolicyFiles::default();
        let text = match file {
            Some(file) => (files.read_policy(file)).map_err(|why| unreadable(file, &why))?,
            None => String::new(),
        };
        let digest = match files.digests.first() {
            Some((_, digest)) => *digest,
            None => files::sha256(self.presets.join("\n").as_bytes()),
        };
        yaml::parse(&text)
            .and_then(|typed| compile::compile(typed, &presets, files, file, digest))
            .map_err(|diagnostic| ConfigError::with_excerpt(diagnostic, file, &text))
    }
}

fn unreadable(file: &Path, why: &io::Error) -> ConfigError {
    let advice = match why.kind() {
        io::ErrorKind::NotFound => "; write one with `keystile init`, or pass --policy or --preset",
        _ => "",
    };
    let file = file.display();
    ConfigError::new(format!("cannot read the policy {file}: {why}{advice}"))
}

/// The JSON Schema of the policy file. A test derives it from the types and compares the two, which
/// keeps the generator's 400 KiB out of the binary.
pub const SCHEMA: &str = include_str!("../../docs/keystile.schema.json");
