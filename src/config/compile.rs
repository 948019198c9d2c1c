//! Turns a typed policy into a compiled one, with the checks that span services.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::agent::{self, AgentInUse, Entry};
use super::context::Context;
use super::error::{Fault, Position};
use super::file::{self, File};
use super::files::Files;
use super::preset::{self, Base};
use super::rules::Rules;
use super::run::RunSettings;
use super::yaml::At;
use super::{Preset, Test, approvals, gaps, limits, risks, roles, secrets, service};
use crate::policy::{HostMap, HostPattern, Names, Policy, Service, Settings, Unmatched};
use crate::secrets::{Spec, Specs};

pub struct Compiled {
    pub policy: Policy,
    pub secrets: Specs,
    pub run: RunSettings,
    pub agents: Vec<AgentInUse>,
    pub tests: Vec<Test>,
    pub warnings: Vec<Fault>,
}

pub fn compile(
    mut file: File,
    presets: &[&'static Preset],
    folder: &Path,
    files: &mut Files,
) -> Result<Compiled, Fault> {
    if let Some(version) = file.version.as_ref().filter(|version| version.value != 1) {
        let why = "this Keystile reads `version: 1` only; a later version needs a newer one";
        return Err(version.at.fault(why));
    }
    let block = file
        .block
        .items
        .iter()
        .map(|name| name.read(|n| blocked(n)));
    let block = block.collect::<Result<Vec<_>, _>>()?;
    let mut secrets = secrets::compile(&file.secrets, file.vault.as_ref(), folder)?;
    let typed = std::mem::take(&mut file.services.0).into_iter();
    let mut entries: Vec<_> = (typed.map(|(name, typed)| Entry {
        name,
        typed,
        base: None,
        owner: None,
    }))
    .collect();
    add_presets(presets, &mut entries, &mut secrets)?;
    let (entries, agents) = agent::expand(entries)?;
    let run = (file.run.take().unwrap_or_default()).compile(folder, !agents.is_empty())?;

    let mut context = Context {
        secrets: &secrets,
        folder,
        files,
        used: HashSet::new(),
        counters: Default::default(),
    };
    let mut warnings = Vec::new();
    let mut rules = Rules::default();
    let mut services = Vec::new();
    let mut companions = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let (name, mut typed) = (entry.name, entry.typed);
        let preset = service::apply_preset(&mut typed, entry.base, &mut warnings)?;
        let service = service::compile(index, &name, &typed, &preset, &mut context)?;
        let service = Arc::new(service);
        companions.extend(entry.owner.map(|owner| (owner, service.clone())));
        risks::of_service(&service, name.at, &typed, &preset, &mut warnings);
        rules.add(&service, &typed, &preset, &mut warnings)?;
        services.push(At {
            value: service,
            at: name.at,
        });
    }
    check_tunnels(&services, &mut warnings)?;
    let rules = rules.finish(&services)?;
    let roles = roles::compile(
        file.roles.as_ref(),
        &services,
        &companions,
        &rules,
        &mut context,
        &mut warnings,
    )?;
    let unmatched = match file.unmatched.as_deref() {
        Some(file::Unmatched::Observe) => Unmatched::Observe,
        Some(file::Unmatched::Ask) => Unmatched::Ask,
        Some(file::Unmatched::Deny) | None => Unmatched::Deny,
    };
    let settings = Settings {
        unmatched,
        approvals: approvals::compile(&file.approvals, &mut context)?,
        prices: limits::prices(&file.prices)?,
        canaries: (file
            .canaries
            .items
            .iter()
            .map(|name| context.gateway_secret(name)))
        .collect::<Result<_, _>>()?,
    };
    let needed = secrets.secrets.values().flat_map(|spec| &spec.needs);
    context
        .used
        .extend(needed.chain(secrets.vault.needs()).cloned());
    risks::of_policy(&file, &services, &roles, &context.used, &mut warnings);
    gaps::find(&file, &services, &rules, &roles, &secrets, &mut warnings);
    warnings.sort_by_key(|warning| warning.at);

    let services = services.into_iter().map(|service| service.value).collect();
    let at = file.roles.map(|roles| roles.at).unwrap_or_default();
    let policy = Policy::new(services, rules, roles, &block, settings)
        .map_err(|why| at.fault(format!("the policy is too large: {why}")))?;
    let tests = (file.tests.items.into_iter()).map(|test| Test::compile(test, &policy));
    Ok(Compiled {
        tests: tests.collect::<Result<_, _>>()?,
        policy,
        secrets,
        run,
        agents,
        warnings,
    })
}

fn blocked(text: &str) -> Result<Names, String> {
    let has_port = text.matches(':').count() == 1 || text.contains("]:");
    if has_port || text.contains('/') {
        return Err("`block` takes a host alone, and covers every scheme, port and path".into());
    }
    Names::parse(text)
}

/// An agent's preset brings those of its vendors that nothing else does.
fn add_presets(
    presets: &[&'static Preset],
    entries: &mut Vec<Entry>,
    secrets: &mut Specs,
) -> Result<(), Fault> {
    let (mut seen, mut vendors) = (HashSet::new(), Vec::new());
    for preset in presets.iter().filter(|preset| seen.insert(preset.name)) {
        let base = match agent::find(preset.name) {
            Some(_) => {
                let parts = agent::parts(preset)?;
                vendors.extend((parts.agent.vendors.into_iter()).map(|name| (preset.name, name)));
                parts.api
            }
            None => Base::of(preset)?,
        };
        add_preset(&base, None, entries, secrets)?;
    }
    for (owner, name) in vendors {
        let is_it = |e: &Entry| *e.name == name || e.typed.preset.as_deref() == Some(&name);
        if !entries.iter().any(is_it) {
            let preset = preset::find(&name).map_err(|why| Position::default().fault(why))?;
            let base = Base {
                takes_any_variable: true,
                ..Base::of(preset)?
            };
            add_preset(&base, Some(owner), entries, secrets)?;
        }
    }
    Ok(())
}

/// `--preset NAME` stands for a service of that name, whose secret is in its placeholder's variable.
fn add_preset(
    preset: &Base,
    owner: Option<&str>,
    entries: &mut Vec<Entry>,
    secrets: &mut Specs,
) -> Result<(), Fault> {
    let name = preset.name;
    let at = Position::default();
    let text = |value: &str| At {
        value: value.to_owned(),
        at,
    };
    let fail = |why: &str| at.fault(format!("--preset {name}: {why}"));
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
        let spec = Spec::env(variable);
        let entry = secrets.secrets.entry(variable.into());
        if *entry.or_insert_with(|| spec.clone()) != spec {
            return Err(fail(&format!("the policy has another secret `{variable}`")));
        }
    }
    let service = file::Service {
        preset: Some(text(name)),
        secret: variable.map(text),
        ..Default::default()
    };
    entries.push(Entry {
        name: text(name),
        typed: service,
        base: None,
        owner: owner.map(str::to_owned),
    });
    Ok(())
}

/// A tunnel to an inspected host would get round its rules.
fn check_tunnels(services: &[At<Arc<Service>>], warnings: &mut Vec<Fault>) -> Result<(), Fault> {
    if !services.iter().any(|service| service.tunnel) {
        return Ok(());
    }
    let entries = || (services.iter()).flat_map(|s| s.hosts.iter().map(move |host| (s, host)));
    let mut tunnels = HostMap::<(_, &HostPattern)>::default();
    let mut inspected = HostMap::default();
    for entry @ (service, host) in entries() {
        match service.tunnel {
            true => tunnels.insert(&host.names, entry),
            false => inspected.insert(&host.names, entry),
        }
    }
    let mut warned = HashSet::new();
    for (service, host) in entries() {
        let opposite = if service.tunnel { &inspected } else { &tunnels };
        for &(other, other_host) in opposite.meeting(&host.names) {
            let (tunnel, ruled) = match service.tunnel {
                true => (service, other),
                false => (other, service),
            };
            let (name, ruled) = (&tunnel.name, &ruled.name);
            if host.port == other_host.port {
                return Err(tunnel.at.fault(format!(
                    "the tunnel `{name}` would get round the rules of `{ruled}`: \
                     {host} overlaps {other_host}; a host is either tunnelled or inspected"
                )));
            }
            if warned.insert(tunnel.index) {
                warnings.push(tunnel.at.fault(format!(
                    "the tunnel `{name}` reaches a host of `{ruled}` on another port, \
                     where no rule applies and no secret is masked"
                )));
            }
        }
    }
    Ok(())
}
