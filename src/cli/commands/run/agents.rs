//! Applies the policy's agent presets to a run: their variables and files, and advice on which to
//! use.

use std::collections::BTreeMap;
use std::path::Path;

use super::RunPlan;
use crate::cli::output::announce;
use crate::config::{AgentPreset, ConfiguredAgent};
use crate::policy::Service;
use crate::sandbox::{Additions, GeneratedFile, Placement};
use crate::secrets::{MissingSecrets, SourceSpec};

/// Suggests a preset if the command is a known agent whose preset is not in use.
pub fn suggest_preset(plan: &RunPlan) {
    if presets_of_command(plan).next().is_some() {
        return;
    }
    let mut presets = known_presets(plan);
    let Some(usual) = presets.next() else {
        return;
    };
    let (program, name) = (command(plan), usual.preset);
    let login =
        (presets.next()).map(|other| format!(" (`{}` to sign in without a key)", other.preset));
    let how = match plan.config.files.is_empty() {
        true => format!("pass `--preset {name}`"),
        false => format!("give it a service with `preset: {name}`"),
    };
    let login = login.unwrap_or_default();
    announce(&format!(
        "{program} has a preset with all that it needs: {how}{login}"
    ));
}

/// Without isolation, only the variables are used.
pub fn additions(plan: &RunPlan, missing: &MissingSecrets) -> Additions {
    let mut agents: Vec<_> = plan.agents().collect();
    // Where two presets set the same thing, the command's own wins, and then the first.
    agents.sort_by_key(|in_use| !is_command(&in_use.agent, plan));
    let (mut variables, mut files) = (BTreeMap::new(), BTreeMap::new());
    for agent in agents.iter().rev().map(|in_use| &in_use.agent) {
        variables.extend(agent.variables.iter().cloned());
        for (list, placement) in [
            (&agent.defaults, Placement::Default),
            (&agent.settings, Placement::ReadOnly),
        ] {
            files.extend(list.iter().map(|(path, text)| (path, (text, placement))));
        }
    }
    variables.extend(unused_placeholders(plan, missing).map(|name| (name.clone(), String::new())));
    let file = |(path, (text, placement)): (&String, (&String, Placement))| GeneratedFile {
        path: path.strip_prefix("~/").unwrap_or(path).into(),
        content: text.clone().into(),
        placement,
    };
    Additions {
        variables: variables.into_iter().collect(),
        files: files.into_iter().map(file).collect(),
    }
}

/// The placeholder variables of vendors that have no key. A multi-vendor agent would mistake such a
/// placeholder for a key, and might pick that vendor.
fn unused_placeholders<'a>(
    plan: &'a RunPlan,
    missing: &'a MissingSecrets,
) -> impl Iterator<Item = &'a String> {
    let is_vendor = |name| {
        plan.agents()
            .any(|a| !a.agent.vendors.is_empty() && a.keyed_services.contains(name))
    };
    let services = plan.services().iter();
    let unused = services
        .filter(move |service| is_vendor(&service.name) && lacks_key(plan, service, missing));
    unused
        .flat_map(|service| &service.placeholders)
        .flat_map(|placeholder| &placeholder.env)
}

fn lacks_key(plan: &RunPlan, service: &Service, missing: &MissingSecrets) -> bool {
    let secrets = &plan.config.secrets.secrets;
    let mut specs = (service.injections().iter()).filter_map(|it| secrets.get(&it.secret));
    let is_key = |value: &str| {
        !value.trim().is_empty() && service.placeholders.iter().all(|p| p.value != value)
    };
    specs.any(|spec| match &spec.source {
        SourceSpec::Env(name) => !std::env::var(name).is_ok_and(|value| is_key(&value)),
        SourceSpec::File(path) => !path.metadata().is_ok_and(|file| file.len() > 0),
        _ => (spec.binding.as_ref()).is_some_and(|it| missing.contains_key(&it.name)),
    })
}

/// The built-in presets for the command, in use or not. The first is the usual one.
pub(super) fn known_presets(plan: &RunPlan) -> impl Iterator<Item = AgentPreset> {
    AgentPreset::all().filter(|agent| is_command(agent, plan))
}

pub(super) fn presets_of_command(plan: &RunPlan) -> impl Iterator<Item = &ConfiguredAgent> {
    plan.agents()
        .filter(|in_use| is_command(&in_use.agent, plan))
}

fn is_command(agent: &AgentPreset, plan: &RunPlan) -> bool {
    agent.programs.iter().any(|name| name == command(plan))
}

fn command(plan: &RunPlan) -> &str {
    let name = Path::new(&plan.program).file_name();
    name.and_then(|name| name.to_str()).unwrap_or_default()
}
