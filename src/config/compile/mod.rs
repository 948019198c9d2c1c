//! Compiles the typed settings, one block at a time, and collects the warnings.

mod approvals;
mod conditions;
pub mod files;
mod limits;
mod roles;
mod rules;
mod run;
mod secrets;
mod service;
mod test_case;
mod tunnels;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::settings::{PolicySyntax, UnmatchedSyntax};
use super::warnings::{gaps, risks};
use super::{Config, Preset, Warning, presets};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::diagnostics::suggest;
use crate::policy::{NamePattern, Policy, PolicySettings, Unmatched};
use crate::secrets::{SecretSpec, SecretSpecs};
use files::PolicyFiles;
use limits::LimitCompiler;
use rules::RuleListCompiler;

pub struct CompileContext<'a> {
    pub secrets: &'a SecretSpecs,
    pub files: &'a mut PolicyFiles,
    /// The secrets that some block refers to.
    pub used: HashSet<Arc<str>>,
    pub limits: LimitCompiler,
}

impl<'a> CompileContext<'a> {
    pub fn secret(
        &mut self,
        name: &Spanned<String>,
    ) -> Result<(Arc<str>, &'a SecretSpec), Diagnostic> {
        let secrets = &self.secrets.secrets;
        let (name, spec) = secrets.get_key_value(name.as_str()).ok_or_else(|| {
            let advice = suggest(name, secrets.keys().map(|name| &**name));
            name.error(format!(
                "this takes a name from `secrets`, never a value, and this is not one; {advice}"
            ))
        })?;
        self.used.insert(name.clone());
        Ok((name.clone(), spec))
    }

    /// A secret that the gateway uses itself, outside any sandbox's request.
    pub fn gateway_secret(&mut self, name: &Spanned<String>) -> Result<Arc<str>, Diagnostic> {
        match self.secret(name)? {
            (_, spec) if spec.per_sandbox || spec.is_aws() => Err(name.error(
                "this needs a secret with one plain value, so not `per: sandbox` and not `aws`",
            )),
            (name, _) => Ok(name),
        }
    }
}

/// `path` names the policy file in warnings, and `digest` identifies the policy.
pub fn compile(
    mut file: PolicySyntax,
    flags: &[&'static Preset],
    mut files: PolicyFiles,
    path: Option<&Path>,
    digest: [u8; 32],
) -> Result<Config, Diagnostic> {
    if let Some(version) = file.version.as_ref().filter(|version| version.value != 1) {
        let why = "this Keystile reads `version: 1` only; a later version needs a newer one";
        return Err(version.error(why));
    }
    let block = file.block.read_each(blocked)?;
    let mut secrets = secrets::compile(&file.secrets, file.vault.as_ref(), &files.folder)?;
    let typed = std::mem::take(&mut file.services);
    let (entries, agents) = presets::expand(typed, flags, &mut secrets)?;
    let run = file.run.take().unwrap_or_default();
    let run = run::compile(&run, &files.folder, !agents.is_empty())?;

    let mut context = CompileContext {
        secrets: &secrets,
        files: &mut files,
        used: HashSet::new(),
        limits: LimitCompiler::default(),
    };
    let mut warnings = Vec::new();
    let mut rules = RuleListCompiler::default();
    let mut services = Vec::new();
    let mut companions = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let (name, mut typed) = (entry.name, entry.typed);
        let preset = presets::apply_preset(&mut typed, entry.base, &mut warnings)?;
        let service = service::compile(index, &name, &typed, &preset, &mut context)?;
        let service = Arc::new(service);
        companions.extend(entry.owner.map(|owner| (owner, service.clone())));
        risks::check_service(&service, name.at, &typed, &preset, &mut warnings);
        rules.add(&service, &typed, &preset, &mut warnings)?;
        services.push(Spanned {
            value: service,
            at: name.at,
        });
    }
    tunnels::check(&services, &mut warnings)?;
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
        Some(UnmatchedSyntax::Observe) => Unmatched::Observe,
        Some(UnmatchedSyntax::Ask) => Unmatched::Ask,
        Some(UnmatchedSyntax::Deny) | None => Unmatched::Deny,
    };
    let canaries = file.canaries.items.iter();
    let settings = PolicySettings {
        unmatched,
        approvals: approvals::compile(&file.approvals, &mut context)?,
        prices: limits::prices(&file.prices)?,
        canaries: (canaries.map(|name| context.gateway_secret(name))).collect::<Result<_, _>>()?,
    };
    let mut used = context.used;
    let needed = secrets.secrets.values().flat_map(|spec| &spec.needs);
    used.extend(needed.chain(secrets.vault.needs()).cloned());
    risks::check_policy(&file, &services, &roles, &used, &mut warnings);
    gaps::check(&file, &services, &rules, &roles, &secrets, &mut warnings);
    warnings.sort_by_key(|warning| warning.at);

    let services = services.into_iter().map(|service| service.value).collect();
    let at = file.roles.map(|roles| roles.at).unwrap_or_default();
    let policy = Policy::new(services, rules, roles, &block, settings)
        .map_err(|why| at.error(format!("the policy is too large: {why}")))?;
    let tests = (file.tests.items.into_iter()).map(|test| test_case::compile(test, &policy));
    let warnings = warnings
        .into_iter()
        .map(|diagnostic| Warning::new(diagnostic, path));
    Ok(Config {
        tests: tests.collect::<Result<_, _>>()?,
        policy,
        secrets,
        run,
        agents,
        warnings: warnings.collect(),
        sha256: hex::encode(digest),
        files: files.digests,
        private_files: files.private,
        watched_files: files.watched,
    })
}

fn blocked(text: &str) -> Result<NamePattern, String> {
    let has_port = text.matches(':').count() == 1 || text.contains("]:");
    if has_port || text.contains('/') {
        return Err("`block` takes a host alone, and covers every scheme, port and path".into());
    }
    NamePattern::parse(text)
}
