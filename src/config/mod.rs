//! Loads the policy file and `--preset` flags. Loading needs no secret and no network, and gives
//! either a whole policy or an error.
//!
//! `load` reads the files, `yaml` parses them into `settings`, `presets` expands the services, and
//! `compile` builds the policy and runs `warnings`. `explain` and `learn` work with the result.

mod compile;
mod diagnostics;
mod explain;
mod inputs;
pub mod learn;
mod load;
mod preset_catalog;
mod presets;
mod run;
mod settings;
mod teams;
#[cfg(test)]
mod tests;
mod values;
mod warnings;
mod yaml;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

pub use diagnostics::{ConfigError, Warning};
pub use explain::{
    DryRun, DryRunOutcome, DryRunSandbox, Explanation, TestCase, Verdict, choose_role,
};
pub use inputs::{Digest, InputFile, PolicyInputs};
pub use load::PolicySource;
pub use preset_catalog::{PRESETS, Preset, all as all_presets, preset};
pub use presets::{AgentPreset, ConfiguredAgent};
pub use run::{PROJECT_HOME, PortMapping, RunSettings, check_home_name};
pub use teams::TeamHistory;
pub use teams::claims::Owners;
pub use values::name as check_name;
pub use yaml::parse as parse_yaml;

use crate::policy::{Policy, Team};
use crate::secrets::SecretSpecs;

pub struct Config {
    pub policy: Policy,
    pub secrets: SecretSpecs,
    pub run: RunSettings,
    pub agents: Vec<ConfiguredAgent>,
    pub tests: Vec<TestCase>,
    pub warnings: Vec<Warning>,
    pub team_faults: Vec<TeamFault>,
    /// For the next load.
    pub history: TeamHistory,
    /// The SHA-256, in hex, of the policy file's bytes; without a file, of the presets' names. With
    /// teams or boundaries, of that digest and theirs.
    pub sha256: String,
    /// The policy and then every file that it names, with the digest of the bytes that were read.
    pub files: Vec<(PathBuf, Digest)>,
    pub named_boundary: Option<PathBuf>,
    /// The files of the boundaries that the policy does not name.
    pub outer_boundaries: Vec<(PathBuf, Digest)>,
    pub inputs: PolicyInputs,
    /// The files that `load_for_review` did without.
    pub missing_files: BTreeSet<PathBuf>,
    /// Keys and tokens that the policy names outside `secrets`. No sandbox may read them.
    pub private_files: Vec<PathBuf>,
    /// Files outside `secrets` that are read as the gateway runs. No sandbox may change them.
    pub watched_files: Vec<PathBuf>,
}

/// Why a team's text on disk is not in force, or why a test of a team's role cannot run.
pub struct TeamFault {
    pub team: Team,
    pub error: ConfigError,
    pub keeps_last_good: bool,
}

impl fmt::Display for TeamFault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let team = self.team.as_deref().map(crate::common::text::printable);
        match (team, self.keeps_last_good) {
            (Some(team), true) => write!(f, "the last good text of {team} stays")?,
            (Some(team), false) => write!(f, "every sandbox of {team} is refused")?,
            (None, _) => f.write_str("a test is left out")?,
        }
        write!(f, ": {}", self.error)
    }
}

/// A team's file as messages show it: beside the policy, as the user gave that.
pub fn team_path(policy: Option<&Path>, team: &str) -> PathBuf {
    policy.map_or_else(|| team.into(), |policy| policy.with_file_name(team))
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
            let (line, verdict) = (test.place(), outcome.verdict());
            let by = outcome.rule().map(|rule| format!(" by {rule}"));
            let by = by.unwrap_or_default();
            (!test.accepts(&outcome))
                .then(|| format!("the policy's test on {line} fails: it gets {verdict}{by}"))
        })
    }
}

/// The JSON Schema of the policy file. A test derives it from the types and compares the two, which
/// keeps the generator's 400 KiB out of the binary.
pub const SCHEMA: &str = include_str!("../../docs/keystile.schema.json");
