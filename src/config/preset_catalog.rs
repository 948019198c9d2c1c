//! The presets built into the binary: the YAML files in `presets` and `agents`, by name.

use super::diagnostics::{ConfigError, suggest};
use super::yaml;

pub struct Preset {
    pub name: &'static str,
    /// One ordinary service block, or an agent's file. Its first line is a summary comment.
    pub yaml: &'static str,
}

impl Preset {
    /// The block as plain data.
    pub fn block(&self) -> Result<serde_json::Value, ConfigError> {
        yaml::parse(self.yaml).map_err(|diagnostic| ConfigError::new(diagnostic.message))
    }
}

macro_rules! presets {
    ($folder:literal: $($name:literal),*) => {
        &[$(Preset { name: $name, yaml: include_str!(concat!($folder, "/", $name, ".yaml")) }),*]
    };
}

pub const PRESETS: &[Preset] = presets!["presets":
    "anthropic",
    "openai",
    "gemini",
    "gemini-interactions",
    "github-api",
    "github-graphql",
    "github-git",
    "github-downloads",
    "huggingface",
    "huggingface-downloads",
    "aws-s3",
    "bedrock",
    "google-cloud",
    "slack",
    "stripe",
    "pypi",
    "npm",
    "crates",
    "go",
    "debian",
    "container-registry"
];

/// Where one program has two presets, the first is its default.
pub const AGENT_PRESETS: &[Preset] = presets!["agents":
    "claude-code",
    "codex",
    "gemini-cli",
    "opencode",
    "claude-code-login",
    "codex-login"
];

/// The agent presets, then the service presets.
pub fn all() -> impl Iterator<Item = &'static Preset> + Clone {
    AGENT_PRESETS.iter().chain(PRESETS)
}

pub fn preset(name: &str) -> Result<&'static Preset, ConfigError> {
    find(name).map_err(ConfigError::new)
}

pub(super) fn find_agent(name: &str) -> Option<&'static Preset> {
    AGENT_PRESETS.iter().find(|preset| preset.name == name)
}

pub(super) fn find(name: &str) -> Result<&'static Preset, String> {
    let names = all().map(|preset| preset.name);
    (all().find(|preset| preset.name == name))
        .ok_or_else(|| format!("there is no such preset; {}", suggest(name, names)))
}
