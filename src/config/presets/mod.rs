//! Expands `--preset` flags and agent presets into the full list of services.
//! The YAML files beside this one are the service presets.

mod agent;
mod merge;

use std::collections::HashSet;

use super::preset_catalog::{self, Preset, find_agent};
use super::settings::{ServiceSyntax, UpstreamSyntax};
use crate::common::spanned::{Diagnostic, Map, Position, Spanned};
use crate::secrets::{SecretSpec, SecretSpecs};
use agent::{ParsedAgent, parse_agent};
use merge::PresetBlock;

pub use agent::{AgentPreset, ConfiguredAgent};
pub use merge::{Inherited, apply_preset};

/// A service of the policy, with the preset's block that it starts from.
pub struct ServiceEntry {
    pub name: Spanned<String>,
    pub typed: ServiceSyntax,
    pub base: Option<PresetBlock>,
    /// The agent's service that added this one. A role that has the owner has this service too.
    pub owner: Option<String>,
}

/// Lists the policy's own services, then those of the `--preset` flags, then those that agent
/// presets add. A flag's secret is added to `secrets`.
pub fn expand(
    services: Map<ServiceSyntax>,
    flags: &[&'static Preset],
    secrets: &mut SecretSpecs,
) -> Result<(Vec<ServiceEntry>, Vec<ConfiguredAgent>), Diagnostic> {
    let mut entries = entries(services);
    add_presets(flags, &mut entries, secrets)?;
    resolve(entries)
}

/// As `expand`, for a file to which no flag adds.
pub fn expand_services(
    services: Map<ServiceSyntax>,
) -> Result<(Vec<ServiceEntry>, Vec<ConfiguredAgent>), Diagnostic> {
    resolve(entries(services))
}

fn entries(services: Map<ServiceSyntax>) -> Vec<ServiceEntry> {
    let entry = |(name, typed)| ServiceEntry {
        name,
        typed,
        base: None,
        owner: None,
    };
    services.0.into_iter().map(entry).collect()
}

/// Adds a service for each flag, and for each vendor of an agent that has no service yet.
fn add_presets(
    presets: &[&'static Preset],
    entries: &mut Vec<ServiceEntry>,
    secrets: &mut SecretSpecs,
) -> Result<(), Diagnostic> {
    let (mut seen, mut vendors) = (HashSet::new(), Vec::new());
    for preset in presets.iter().filter(|preset| seen.insert(preset.name)) {
        let base = match find_agent(preset.name) {
            Some(_) => {
                let parts = parse_agent(preset)?;
                vendors.extend((parts.agent.vendors.into_iter()).map(|name| (preset.name, name)));
                parts.api
            }
            None => PresetBlock::of(preset)?,
        };
        add_preset(&base, None, entries, secrets)?;
    }
    for (owner, name) in vendors {
        let is_it = |e: &ServiceEntry| *e.name == name || e.typed.preset.as_deref() == Some(&name);
        if !entries.iter().any(is_it) {
            let preset =
                preset_catalog::find(&name).map_err(|why| Position::default().error(why))?;
            let base = PresetBlock {
                takes_any_variable: true,
                ..PresetBlock::of(preset)?
            };
            add_preset(&base, Some(owner), entries, secrets)?;
        }
    }
    Ok(())
}

/// `--preset NAME` stands for a service of that name, whose secret is in its placeholder's variable.
fn add_preset(
    preset: &PresetBlock,
    owner: Option<&str>,
    entries: &mut Vec<ServiceEntry>,
    secrets: &mut SecretSpecs,
) -> Result<(), Diagnostic> {
    let name = preset.name;
    let at = Position::default();
    let text = |value: &str| Spanned {
        value: value.to_owned(),
        at,
    };
    let fail = |why: &str| at.error(format!("--preset {name}: {why}"));
    if entries.iter().any(|other| *other.name == name) {
        return Err(fail("the policy already has a service of this name"));
    }
    if preset.block.hosts.at.is_none() {
        return Err(fail(&format!(
            "it has rules but no hosts, since those differ from team to team; \
             `keystile init --preset {name}` writes a policy that names them"
        )));
    }
    let variable = preset.variable();
    if let Some(variable) = variable {
        let spec = SecretSpec::env(variable);
        let entry = secrets.secrets.entry(variable.into());
        if *entry.or_insert_with(|| spec.clone()) != spec {
            return Err(fail(&format!("the policy has another secret `{variable}`")));
        }
    }
    let service = ServiceSyntax {
        preset: Some(text(name)),
        secret: variable.map(text),
        ..Default::default()
    };
    entries.push(ServiceEntry {
        name: text(name),
        typed: service,
        base: None,
        owner: owner.map(str::to_owned),
    });
    Ok(())
}

/// Looks up each service's preset, and appends an agent preset's companion services. They come
/// last, so that the policy's own rules for the same hosts match first.
fn resolve(
    mut entries: Vec<ServiceEntry>,
) -> Result<(Vec<ServiceEntry>, Vec<ConfiguredAgent>), Diagnostic> {
    let (mut agents, mut added) = (Vec::new(), Vec::new());
    for entry in &mut entries {
        let Some(name) = &entry.typed.preset else {
            continue;
        };
        let Some(preset) = find_agent(name) else {
            entry.base = Some(PresetBlock::of(
                name.read(|name| preset_catalog::find(name))?,
            )?);
            continue;
        };
        let ParsedAgent {
            agent,
            api,
            companions: others,
        } = parse_agent(preset)?;
        if api.is_keyless && entry.typed.has_secret() {
            let secret = entry.typed.secret.as_ref().unwrap_or(name);
            return Err(secret.error(match agent.vendors.first() {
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
        agents.push(ConfiguredAgent {
            agent,
            service: entry.name.as_str().into(),
            companions: others.iter().map(|e| e.name.as_str().into()).collect(),
            keyed_services: Vec::new(),
        });
        added.extend(others);
    }
    for new in added {
        if let Some(taken) = entries.iter().find(|entry| *entry.name == *new.name) {
            let why = "an agent's preset brings a service of this name; choose another";
            return Err(taken.name.error(why));
        }
        entries.push(new);
    }
    for in_use in &mut agents {
        let is_own = |entry: &&ServiceEntry| {
            let vendor = entry.base.as_ref().and_then(|base| base.vendor);
            *entry.name == *in_use.service
                || (in_use.agent.vendors.iter()).any(|name| Some(name.as_str()) == vendor)
        };
        let keyed = entries.iter().filter(|entry| entry.typed.has_secret());
        in_use.keyed_services = (keyed.filter(is_own).map(|e| e.name.as_str().into())).collect();
    }
    Ok((entries, agents))
}

/// A companion inherits its owner's `upstream`, `leak_guard` and `enforce`, but not the client
/// certificate, which is a credential.
fn companion(owner: &ServiceEntry, key: &str, base: PresetBlock) -> ServiceEntry {
    let short = (key.strip_prefix(base.name)).map_or(key, |rest| rest.trim_start_matches('-'));
    let upstream = owner.typed.upstream.clone().map(|upstream| UpstreamSyntax {
        client_cert: None,
        client_key: None,
        ..upstream
    });
    ServiceEntry {
        name: Spanned {
            value: format!("{}.{short}", *owner.name),
            at: owner.name.at,
        },
        typed: ServiceSyntax {
            preset: owner.typed.preset.clone(),
            leak_guard: owner.typed.leak_guard.clone(),
            enforce: owner.typed.enforce.clone(),
            upstream,
            ..Default::default()
        },
        base: Some(base),
        owner: Some(owner.name.value.clone()),
    }
}
