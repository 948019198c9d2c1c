//! The service blocks built into the binary.

use super::agent::AGENT_PRESETS;
use super::error::{Error, Fault, suggest};
use super::file;
use super::yaml::{self, At};

pub struct Preset {
    pub name: &'static str,
    /// One ordinary service block, or an agent's file. Its first line is a comment that sums it up.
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

/// Those for agents, then those for services.
pub fn all() -> impl Iterator<Item = &'static Preset> + Clone {
    AGENT_PRESETS.iter().chain(PRESETS)
}

pub fn preset(name: &str) -> Result<&'static Preset, Error> {
    find(name).map_err(Error::new)
}

pub(super) fn find(name: &str) -> Result<&'static Preset, String> {
    let names = all().map(|preset| preset.name);
    (all().find(|preset| preset.name == name))
        .ok_or_else(|| format!("there is no such preset; {}", suggest(name, names)))
}

/// The block that a service starts from.
pub(super) struct Base {
    /// Of the preset that the policy names.
    pub name: &'static str,
    /// The service preset that it is, or builds on.
    pub vendor: Option<&'static str>,
    pub block: file::Service,
    /// It is meant to have no secret.
    pub is_keyless: bool,
    /// An agent takes its key from whichever of its variables is set, and then so do we.
    pub takes_any_variable: bool,
    pub quiet: Vec<String>,
}

impl Base {
    pub fn of(preset: &'static Preset) -> Result<Self, Fault> {
        Ok(Self {
            vendor: Some(preset.name),
            ..Self::new(preset.name, yaml::parse(preset.yaml)?)?
        })
    }

    /// A block that names a service preset is merged with it.
    pub fn new(name: &'static str, mut block: file::Service) -> Result<Self, Fault> {
        let mut vendor = None;
        if let Some(inner) = block.preset.take() {
            let inner = Self::of(inner.read(|name| find(name))?)?;
            vendor = inner.vendor;
            block = merge(block, inner.block);
        }
        Ok(Self {
            name,
            vendor,
            block,
            is_keyless: false,
            takes_any_variable: false,
            quiet: Vec::new(),
        })
    }

    /// Where `--preset` finds the key.
    pub fn variable(&self) -> Option<&str> {
        let placeholder = self.block.placeholder.items.first();
        let names = &placeholder.filter(|_| !self.is_keyless)?.env.items;
        let is_set = |name: &&At<String>| {
            self.takes_any_variable
                && std::env::var_os(name.as_str()).is_some_and(|value| !value.is_empty())
        };
        Some(names.iter().find(is_set).or(names.first())?)
    }
}

fn or<T>(own: yaml::List<T>, base: yaml::List<T>) -> yaml::List<T> {
    if own.at.is_some() { own } else { base }
}

/// Each of its lists is replaced apart, so that naming a header does not let a query's key pass.
pub(super) fn merge_strip(
    own: Option<yaml::At<file::Strip>>,
    base: Option<yaml::At<file::Strip>>,
) -> Option<yaml::At<file::Strip>> {
    match (own, base) {
        (Some(yaml::At { value: own, at }), Some(yaml::At { value: base, .. })) => {
            let value = file::Strip {
                headers: or(own.headers, base.headers),
                query: or(own.query, base.query),
                body: or(own.body, base.body),
            };
            Some(yaml::At { value, at })
        }
        (own, base) => own.or(base),
    }
}

fn merge(own: file::Service, mut base: file::Service) -> file::Service {
    base.mask_fields.items.extend(own.mask_fields.items);
    let mut allow = or(own.allow, base.allow);
    allow.items.extend(own.also_allow.items);
    base.deny.items.extend(own.deny.items);
    file::Service {
        hosts: or(own.hosts, base.hosts),
        placeholder: or(own.placeholder, base.placeholder),
        inject: own.inject.or(base.inject),
        meter: own.meter.or(base.meter),
        auth: own.auth.or(base.auth),
        strip: merge_strip(own.strip, base.strip),
        vendor_fetch: or(own.vendor_fetch, base.vendor_fetch),
        mask_fields: base.mask_fields,
        cookies: own.cookies.or(base.cookies),
        encoded_slash: own.encoded_slash.or(base.encoded_slash),
        timeouts: own.timeouts.or(base.timeouts),
        allow,
        deny: base.deny,
        ..Default::default()
    }
}
