//! Checks for missing secrets before the command starts. A missing key that the command depends on
//! stops the run; any other gets one warning.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;

use super::{Plan, agents};
use crate::app::App;
use crate::cli::output::announce;
use crate::common::text::printable;
use crate::config::{Agent, AgentInUse};
use crate::policy::Service;
use crate::secrets::{Missing, MissingSecrets, Name, Source};

/// Alternative secrets: any one of them is enough.
type Keys<'a> = BTreeSet<&'a Name>;

pub async fn check(plan: &Plan, app: &App) -> anyhow::Result<()> {
    let missing = app.give_up_on_missing_secrets().await;
    if missing.is_empty() {
        return Ok(());
    }
    let lacks = |keys: &Keys| !keys.is_empty() && keys.iter().all(|key| missing.contains_key(*key));
    let (own, all) = (own_keys(plan), keys(plan, |_| true));
    if !own.is_empty() && own.iter().all(lacks) {
        bail!(stop(plan, &own.into_iter().flatten().collect(), &missing));
    }
    if all.len() == 1 && lacks(&all) {
        bail!(stop(plan, &all, &missing));
    }
    let choosers = plan.agents().filter(|a| !a.agent.vendors.is_empty());
    let spare: Keys = (choosers.map(|agent| keys_of(plan, agent)))
        .filter(|keys| !lacks(keys))
        .flatten()
        .collect();
    let named = missing.iter().filter(|(name, _)| !spare.contains(name));
    let named: BTreeMap<_, _> = named.map(|(_, root)| (&root.name, root)).collect();
    for (name, root) in named {
        let cause = cause(plan, root);
        announce(&printable(&format!(
            "the secret `{name}` is missing ({cause}), so what needs it will be refused"
        )));
    }
    Ok(())
}

/// The alternative secrets for each agent preset that the command may use to reach its model.
fn own_keys(plan: &Plan) -> Vec<Keys<'_>> {
    let of = |agent| keys_of(plan, agent);
    let own: Vec<_> = agents::presets_of_command(plan).map(of).collect();
    match agents::known_presets(plan).next() {
        _ if !own.is_empty() => own,
        // A known agent without its preset: its key is the secret behind its usual variable.
        Some(Agent { variable, .. }) => vec![keys(plan, |service| {
            let mut names = service.placeholders.iter().flat_map(|p| &p.env);
            names.any(|name| Some(name) == variable.as_ref())
        })],
        // A shell or a wrapper may start any agent whose preset is in use.
        None => plan.agents().map(of).collect(),
    }
}

fn keys_of<'a>(plan: &'a Plan, agent: &AgentInUse) -> Keys<'a> {
    keys(plan, |service| agent.keyed.contains(&service.name))
}

/// The secrets that the sandbox's `wanted` services send.
fn keys(plan: &Plan, wanted: impl Fn(&Service) -> bool) -> Keys<'_> {
    let services = plan.services().iter();
    let credentials = services.filter(|s| wanted(s)).flat_map(|s| &s.credential);
    credentials.map(|credential| &credential.secret).collect()
}

fn stop(plan: &Plan, keys: &Keys, missing: &MissingSecrets) -> String {
    let roots = || keys.iter().filter_map(|key| missing.get(*key));
    let causes: Vec<_> = roots().map(|root| cause(plan, root)).collect();
    let fix = |root: &Missing| match source(plan, root)? {
        Source::Env(name) => Some(format!("`export {name}=...`")),
        Source::File(path) => Some(format!("put the key in {}", path.display())),
        _ => None,
    };
    let mut fixes: Vec<_> = roots().filter_map(fix).collect();
    let login = agents::known_presets(plan).find(|a| a.variable.is_none() && a.vendors.is_empty());
    fixes.extend(login.map(|login| format!("sign in with the preset `{}`", login.preset)));
    printable(&format!(
        "the key is missing, so the command was not started: {}. To fix it: {}",
        causes.join("; "),
        fixes.join(", or ")
    ))
}

/// Why a secret is missing, starting with its variable or file.
fn cause(plan: &Plan, root: &Missing) -> String {
    let place = match source(plan, root) {
        Some(Source::Env(name)) => format!("${name}"),
        Some(Source::File(path)) => path.display().to_string(),
        _ => String::new(),
    };
    match root.cause.starts_with(&place) {
        true => root.cause.to_string(),
        false => format!("{place}: {}", root.cause),
    }
}

fn source<'a>(plan: &'a Plan, root: &Missing) -> Option<&'a Source> {
    Some(&plan.config.secrets.secrets.get(&root.name)?.source)
}
