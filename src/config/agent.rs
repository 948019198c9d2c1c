//! The agent presets built into the binary: all that one coding agent needs, in several services.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::error::Fault;
use super::file::{self, Text, Upstream};
use super::preset::{self, Base, Preset};
use super::yaml::{self, At, Map};

macro_rules! agents {
    ($($name:literal),*) => {
        &[$(Preset { name: $name, yaml: include_str!(concat!("agents/", $name, ".yaml")) }),*]
    };
}

/// Of two presets for one program, the first is the usual one.
pub const AGENT_PRESETS: &[Preset] = agents![
    "claude-code",
    "codex",
    "gemini-cli",
    "opencode",
    "claude-code-login",
    "codex-login"
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    programs: Vec<String>,
    /// The one named as the preset is the API service, which alone gets the key.
    services: Map<file::Service>,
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
pub struct Agent {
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
    /// Files that it cannot change, by a path that is absolute or relative to its home.
    pub settings: BTreeMap<String, String>,
    /// Files that its home starts with.
    pub defaults: BTreeMap<String, String>,
}

/// An agent preset that a service of the policy names.
#[derive(Clone, Debug)]
pub struct AgentInUse {
    pub agent: Agent,
    pub service: Arc<str>,
    /// The other services that the preset brings.
    pub companions: Vec<Arc<str>>,
    /// The services whose secret is the agent's own key. One of them is enough.
    pub keyed: Vec<Arc<str>>,
}

/// A preset, taken apart.
pub(super) struct Parts {
    pub agent: Agent,
    pub api: Base,
    /// Each with its name in the preset.
    pub others: Vec<(String, Base)>,
}

impl Agent {
    pub fn all() -> impl Iterator<Item = Self> {
        (AGENT_PRESETS.iter()).filter_map(|preset| Some(parts(preset).ok()?.agent))
    }
}

pub(super) fn find(name: &str) -> Option<&'static Preset> {
    AGENT_PRESETS.iter().find(|preset| preset.name == name)
}

pub(super) fn parts(preset: &'static Preset) -> Result<Parts, Fault> {
    let name = preset.name;
    let file: File = yaml::parse(preset.yaml)?;
    let (mut api, mut others) = (Base::new(name, Default::default())?, Vec::new());
    // An agent that reaches only its vendors has a service with no host.
    (api.block.hosts.at, api.is_keyless) = (Some(Default::default()), true);
    for (key, block) in file.services.0 {
        let mut base = Base::new(name, block)?;
        base.takes_any_variable = true;
        base.is_keyless = *key != name
            || base.variable().is_none()
            || (base.block.auth.as_deref()).is_some_and(|auth| *auth != file::Auth::Inject);
        match *key == name {
            true => api = base,
            false => others.push((key.value, base)),
        }
    }
    api.quiet = file.quiet;
    let variables = file.variables.into_iter();
    let agent = Agent {
        preset: name,
        api: api.vendor.filter(|_| !api.is_keyless),
        variable: api.variable().map(str::to_owned),
        programs: file.programs,
        vendors: file.vendors,
        variables: variables.map(|(name, value)| (name, value.0)).collect(),
        settings: file.settings,
        defaults: file.defaults,
    };
    Ok(Parts { agent, api, others })
}

/// A service of the policy, with the preset's block that it starts from.
pub(super) struct Entry {
    pub name: At<String>,
    pub typed: file::Service,
    pub base: Option<Base>,
    /// The service that brought it. A role that has that one has this too.
    pub owner: Option<String>,
}

/// Looks up each service's preset, and adds the other services of an agent's. Those come last, so
/// that the policy's own rules for the same hosts decide first.
pub(super) fn expand(mut entries: Vec<Entry>) -> Result<(Vec<Entry>, Vec<AgentInUse>), Fault> {
    let (mut agents, mut added) = (Vec::new(), Vec::new());
    for entry in &mut entries {
        let Some(name) = &entry.typed.preset else {
            continue;
        };
        let Some(preset) = find(name) else {
            entry.base = Some(Base::of(name.read(|name| preset::find(name))?)?);
            continue;
        };
        let Parts { agent, api, others } = parts(preset)?;
        if let Some(secret) = entry.typed.secret.as_ref().filter(|_| api.is_keyless) {
            return Err(secret.at.fault(match agent.vendors.first() {
                Some(vendor) => format!(
                    "this preset takes no `secret`; give the key to a service for the model's \
                     vendor, such as `{vendor}: {{ preset: {vendor}, secret: NAME }}`"
                ),
                None => "this preset takes no `secret`, since the agent signs in itself".to_owned(),
            }));
        }
        entry.base = Some(api);
        let others = others.into_iter();
        let others: Vec<_> = (others.map(|(key, base)| companion(entry, &key, base))).collect();
        agents.push(AgentInUse {
            agent,
            service: entry.name.as_str().into(),
            companions: others.iter().map(|e| e.name.as_str().into()).collect(),
            keyed: Vec::new(),
        });
        added.extend(others);
    }
    for new in added {
        if let Some(taken) = entries.iter().find(|entry| *entry.name == *new.name) {
            let why = "an agent's preset brings a service of this name; choose another";
            return Err(taken.name.at.fault(why));
        }
        entries.push(new);
    }
    for in_use in &mut agents {
        let is_own = |entry: &&Entry| {
            let vendor = entry.base.as_ref().and_then(|base| base.vendor);
            *entry.name == *in_use.service
                || (in_use.agent.vendors.iter()).any(|name| Some(name.as_str()) == vendor)
        };
        let keyed = entries.iter().filter(|entry| entry.typed.secret.is_some());
        in_use.keyed = (keyed.filter(is_own).map(|e| e.name.as_str().into())).collect();
    }
    Ok((entries, agents))
}

/// It is reached and guarded as its owner is, but a client certificate is a credential and stays.
fn companion(owner: &Entry, key: &str, base: Base) -> Entry {
    let short = (key.strip_prefix(base.name)).map_or(key, |rest| rest.trim_start_matches('-'));
    let upstream = owner.typed.upstream.clone().map(|upstream| Upstream {
        client_cert: None,
        client_key: None,
        ..upstream
    });
    Entry {
        name: At {
            value: format!("{}.{short}", *owner.name),
            at: owner.name.at,
        },
        typed: file::Service {
            preset: owner.typed.preset.clone(),
            leak_guard: owner.typed.leak_guard.clone(),
            upstream,
            ..Default::default()
        },
        base: Some(base),
        owner: Some(owner.name.value.clone()),
    }
}
