//! From the policy file and `--preset` flags to the compiled form. Loading needs no secret and no
//! network, and either gives a whole policy or an error.

mod agent;
mod approvals;
mod compile;
mod conditions;
mod context;
mod error;
mod excerpt;
mod file;
mod files;
mod gaps;
mod judgement;
pub mod learn;
mod limits;
mod preset;
mod risks;
mod roles;
mod rules;
mod run;
mod secrets;
mod service;
#[cfg(test)]
mod tests;
mod trial;
mod values;
mod yaml;

use std::io;
use std::path::{Path, PathBuf};

pub use agent::{Agent, AgentInUse};
pub use error::{Error, Warning};
pub use judgement::{Explanation, Judgement, Verdict};
pub use preset::{PRESETS, Preset, all as all_presets, preset};
pub use run::{PROJECT_HOME, Publish, RunSettings, check_home_name};
pub use trial::{Persona, Test, Trial, choose_role};
pub use yaml::parse as parse_yaml;

use crate::policy::Policy;
use crate::secrets::Specs;
use files::Files;

/// Where a policy comes from.
#[derive(Clone, Debug)]
pub struct Source {
    pub file: Option<PathBuf>,
    pub presets: Vec<String>,
}

pub struct Config {
    pub policy: Policy,
    pub secrets: Specs,
    pub run: RunSettings,
    pub agents: Vec<AgentInUse>,
    pub tests: Vec<Test>,
    pub warnings: Vec<Warning>,
    /// In hex, of the policy file's bytes; without a file, of the presets' names.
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
    pub fn agents_of(&self, role: &str) -> impl Iterator<Item = &AgentInUse> {
        let services = self.policy.services_of(role);
        (self.agents.iter()).filter(|agent| services.iter().any(|s| s.name == agent.service))
    }

    /// A line for each of the policy's `tests` that fails.
    pub fn failing_tests(&self) -> impl Iterator<Item = String> {
        self.tests.iter().filter_map(|test| {
            let judgement = test.trial.judge(&self.policy, &test.persona);
            let (line, verdict) = (test.line, judgement.verdict());
            let by = judgement.rule().map(|rule| format!(" by {rule}"));
            let by = by.unwrap_or_default();
            (!test.accepts(&judgement))
                .then(|| format!("the policy's test on line {line} fails: it gets {verdict}{by}"))
        })
    }
}

impl Source {
    pub fn load(&self) -> Result<Config, Error> {
        let presets = self.presets.iter().map(|name| preset(name));
        let presets = presets.collect::<Result<Vec<_>, _>>()?;
        let file = self.file.as_deref();
        let mut files = Files::default();
        let (text, folder) = match file {
            Some(file) => read(file, &mut files).map_err(|why| unreadable(file, &why))?,
            None => Default::default(),
        };
        let digest = match files.digests.first() {
            Some((_, digest)) => *digest,
            None => files::sha256(self.presets.join("\n").as_bytes()),
        };
        let compiled = yaml::parse(&text)
            .and_then(|typed| compile::compile(typed, &presets, &folder, &mut files))
            .map_err(|fault| fault.into_error(file, &text))?;
        let warnings = compiled.warnings.into_iter();
        Ok(Config {
            policy: compiled.policy,
            secrets: compiled.secrets,
            run: compiled.run,
            agents: compiled.agents,
            tests: compiled.tests,
            warnings: warnings.map(|fault| fault.into_warning(file)).collect(),
            sha256: hex::encode(digest),
            files: files.digests,
            private_files: files.private,
            watched_files: files.watched,
        })
    }
}

/// The policy's text, and the folder that its paths are relative to.
fn read(file: &Path, files: &mut Files) -> io::Result<(String, PathBuf)> {
    // Links are left unresolved: Kubernetes swaps the folder behind one.
    let mut path = std::path::absolute(file)?;
    let text = files.read(&path)?;
    path.pop();
    Ok((text, path))
}

fn unreadable(file: &Path, why: &io::Error) -> Error {
    let advice = match why.kind() {
        io::ErrorKind::NotFound => "; write one with `keystile init`, or pass --policy or --preset",
        _ => "",
    };
    let file = file.display();
    Error::new(format!("cannot read the policy {file}: {why}{advice}"))
}

/// The JSON Schema of the policy file. A test derives it from the types and compares the two, which
/// keeps the generator's 400 KiB out of the binary.
pub const SCHEMA: &str = include_str!("../../docs/keystile.schema.json");
