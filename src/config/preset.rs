//! The service blocks built into the binary.

use super::error::{Error, suggest};
use super::yaml;

pub struct Preset {
    pub name: &'static str,
    /// One ordinary service block, whose first line is a comment that sums it up.
    pub yaml: &'static str,
}

impl Preset {
    /// The block as plain data.
    pub fn block(&self) -> Result<serde_json::Value, Error> {
        yaml::parse(self.yaml).map_err(|fault| Error::new(fault.message))
    }
}

macro_rules! presets {
    ($($name:literal),*) => {
        &[$(Preset { name: $name, yaml: include_str!(concat!("presets/", $name, ".yaml")) }),*]
    };
}

pub const PRESETS: &[Preset] = presets![
    "anthropic",
    "openai",
    "gemini",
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

pub fn preset(name: &str) -> Result<&'static Preset, Error> {
    find(name).map_err(Error::new)
}

pub(super) fn find(name: &str) -> Result<&'static Preset, String> {
    let names = PRESETS.iter().map(|preset| preset.name);
    (PRESETS.iter().find(|preset| preset.name == name))
        .ok_or_else(|| format!("there is no such preset; {}", suggest(name, names)))
}
