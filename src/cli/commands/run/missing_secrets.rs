//! Checks for missing secrets before the command starts. A missing key that the command depends on
//! stops the run; any other gets one warning.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;

use super::{RunPlan, agents};
use crate::app::App;
use crate::cli::output::announce;
use crate::common::text::printable;
use crate::config::{AgentPreset, ConfiguredAgent};
use crate::policy::Service;
use crate::secrets::{MissingSecret, MissingSecrets, SecretName, SourceSpec};

/// Alternative secrets: any one of them is enough.
type KeyAlternatives<'a> = BTreeSet<&'a SecretName>;

pub async fn check(plan: &RunPlan, app: &App) -> anyhow::Result<MissingSecrets> {
    let missing = app.give_up_on_missing_secrets().await;
    if missing.is_empty() {
        return Ok(missing);
    }
    let all_missing = |keys: &KeyAlternatives| {
        !keys.is_empty() && keys.iter().all(|key| missing.contains_key(*key))
    };
    let (own, all) = (command_keys(plan), keys(plan, |_| true));
    if !own.is_empty() && own.iter().all(all_missing) {
        let own = own.into_iter().flatten().collect();
        bail!(fatal_message(plan, &own, &missing));
    }
    if all.len() == 1 && all_missing(&all) {
        bail!(fatal_message(plan, &all, &missing));
    }
    let multi_vendor_agents = plan.agents().filter(|a| !a.agent.vendors.is_empty());
    let optional: KeyAlternatives = (multi_vendor_agents.map(|agent| keys_of(plan, agent)))
        .filter(|keys| !all_missing(keys))
        .flatten()
        .collect();
    let named = missing.iter().filter(|(name, _)| !optional.contains(name));
    let named: BTreeMap<_, _> = named.map(|(_, root)| (&root.name, root)).collect();
    for (name, root) in named {
        let cause = cause(plan, root);
        announce(&printable(&match &root.unset {
            Some(unset) => format!("{unset}. Until then, what needs it will be refused"),
            None => {
                format!(
                    "the secret `{name}` is missing ({cause}), so what needs it will be refused"
                )
            }
        }));
    }
    Ok(missing)
}

/// The alternative secrets for each agent preset that the command may use to reach its model.
fn command_keys(plan: &RunPlan) -> Vec<KeyAlternatives<'_>> {
    let of = |agent| keys_of(plan, agent);
    let own: Vec<_> = agents::presets_of_command(plan).map(of).collect();
    match agents::known_presets(plan).next() {
        _ if !own.is_empty() => own,
        // A known agent without its preset: its key is the secret behind its usual variable.
        Some(AgentPreset { variable, .. }) => vec![keys(plan, |service| {
            let mut names = service.placeholders.iter().flat_map(|p| &p.env);
            names.any(|name| Some(name) == variable.as_ref())
        })],
        // A shell or a wrapper may start any agent whose preset is in use.
        None => plan.agents().map(of).collect(),
    }
}

fn keys_of<'a>(plan: &'a RunPlan, agent: &ConfiguredAgent) -> KeyAlternatives<'a> {
    keys(plan, |service| agent.keyed_services.contains(&service.name))
}

/// The secrets that the sandbox's `wanted` services send.
fn keys(plan: &RunPlan, wanted: impl Fn(&Service) -> bool) -> KeyAlternatives<'_> {
    let services = plan.services().iter();
    let injections = services.filter(|s| wanted(s)).flat_map(|s| s.injections());
    let entries = injections.filter_map(|it| plan.config.secrets.resolve(&it.secret));
    entries.map(|(name, ..)| name).collect()
}

fn fatal_message(plan: &RunPlan, keys: &KeyAlternatives, missing: &MissingSecrets) -> String {
    let roots = || keys.iter().filter_map(|key| missing.get(*key));
    let causes: Vec<_> = roots().map(|root| cause(plan, root)).collect();
    let fix = |root: &MissingSecret| match source(plan, root)? {
        SourceSpec::Env(name) => Some(format!("`export {name}=...`")),
        SourceSpec::File(path) => Some(format!("put the key in {}", path.display())),
        _ => root.unset.as_ref().map(|it| format!("`{}`", it.command)),
    };
    let mut fixes: Vec<_> = roots().filter_map(fix).collect();
    if plan.config.files.is_empty() {
        fixes.push("keep it in the store, with `keystile init --stored --preset ...`".into());
    }
    let login = agents::known_presets(plan).find(|a| a.variable.is_none() && a.vendors.is_empty());
    fixes.extend(login.map(|login| format!("sign in with the preset `{}`", login.preset)));
    printable(&format!(
        "the key is missing, so the command was not started: {}. To fix it: {}",
        causes.join("; "),
        fixes.join(", or ")
    ))
}

/// Why a secret is missing, starting with its variable or file.
fn cause(plan: &RunPlan, root: &MissingSecret) -> String {
    if let Some(unset) = &root.unset {
        return format!("`{}` {}", unset.name, unset.why);
    }
    let place = match source(plan, root) {
        Some(SourceSpec::Env(name)) => format!("${name}"),
        Some(SourceSpec::File(path)) => path.display().to_string(),
        _ => String::new(),
    };
    match root.cause.starts_with(&place) {
        true => root.cause.to_string(),
        false => format!("{place}: {}", root.cause),
    }
}

fn source<'a>(plan: &'a RunPlan, root: &MissingSecret) -> Option<&'a SourceSpec> {
    Some(&plan.config.secrets.secrets.get(&root.name)?.source)
}
