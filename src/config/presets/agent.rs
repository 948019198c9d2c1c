//! Parses an agent preset: the services, variables and files that one coding agent needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::merge::PresetBlock;
use crate::common::spanned::{Diagnostic, Map, Text};
use crate::config::preset_catalog::{AGENT_PRESETS, Preset};
use crate::config::settings::{AuthSyntax, ServiceSyntax};
use crate::config::yaml;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AgentFile {
    programs: Vec<String>,
    /// The service with the preset's own name is the API service. Only that one gets the key.
    services: Map<ServiceSyntax>,
    /// Service presets, for an agent that works with the key of any one of them.
    vendors: Vec<String>,
    variables: BTreeMap<String, Text>,
    settings: BTreeMap<String, String>,
    defaults: BTreeMap<String, String>,
    /// `HOST/PATH-PATTERN`.
    quiet: Vec<String>,
}

/// What an agent preset holds beside its services.
#[derive(Clone, Debug)]
pub struct AgentPreset {
    pub preset: &'static str,
    /// The service preset that its API service builds on, if that takes a key.
    pub api: Option<&'static str>,
    /// The variable that usually holds that key.
    pub variable: Option<String>,
    /// The names of its commands.
    pub programs: Vec<String>,
    /// Service presets, of which the agent needs any one.
    pub vendors: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// Read-only files, by a path that is absolute or relative to the agent's home.
    pub settings: BTreeMap<String, String>,
    /// Files that a new home starts with.
    pub defaults: BTreeMap<String, String>,
}

/// An agent preset that a service of the policy names.
#[derive(Clone, Debug)]
pub struct ConfiguredAgent {
    pub agent: AgentPreset,
    pub service: Arc<str>,
    /// The other services that the preset adds.
    pub companions: Vec<Arc<str>>,
    /// The services whose secret is the agent's own key. One of them is enough.
    pub keyed_services: Vec<Arc<str>>,
}

/// An agent preset, split into its API service and the rest.
pub(super) struct ParsedAgent {
    pub agent: AgentPreset,
    pub api: PresetBlock,
    /// The companion services, each with its name in the preset.
    pub companions: Vec<(String, PresetBlock)>,
}

impl AgentPreset {
    pub fn all() -> impl Iterator<Item = Self> {
        (AGENT_PRESETS.iter()).filter_map(|preset| Some(parse_agent(preset).ok()?.agent))
    }
}

pub(super) fn parse_agent(preset: &'static Preset) -> Result<ParsedAgent, Diagnostic> {
    let name = preset.name;
    let file: AgentFile = yaml::parse(preset.yaml)?;
    let (mut api, mut others) = (PresetBlock::new(name, Default::default())?, Vec::new());
    // An agent that reaches only its vendors has a service with no host.
    (api.block.hosts.at, api.is_keyless) = (Some(Default::default()), true);
    for (key, block) in file.services.0 {
        let mut base = PresetBlock::new(name, block)?;
        base.takes_any_variable = true;
        base.is_keyless = *key != name
            || base.variable().is_none()
            || (base.block.auth.as_deref()).is_some_and(|auth| *auth != AuthSyntax::Inject);
        match *key == name {
            true => api = base,
            false => others.push((key.value, base)),
        }
    }
    api.quiet = file.quiet;
    let variables = file.variables.into_iter();
    let agent = AgentPreset {
        preset: name,
        api: api.vendor.filter(|_| !api.is_keyless),
        variable: api.variable().map(str::to_owned),
        programs: file.programs,
        vendors: file.vendors,
        variables: variables.map(|(name, value)| (name, value.0)).collect(),
        settings: file.settings,
        defaults: file.defaults,
    };
    Ok(ParsedAgent {
        agent,
        api,
        companions: others,
    })
}
