//! Compiles the typed settings, one block at a time, and collects the warnings.

mod approvals;
mod conditions;
mod credential;
pub mod files;
mod limits;
mod postgres;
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
use super::warnings::{catch_all, gaps, risks};
use super::{Config, Preset, Warning, presets};
use crate::common::spanned::{Diagnostic, Spanned};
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
    /// Resolves `NAME.FIELD` or `NAME`, even if that has several fields.
    pub fn secret(
        &mut self,
        reference: &Spanned<String>,
    ) -> Result<(Arc<str>, &'a SecretSpec), Diagnostic> {
        let specs = self.secrets;
        let (name, spec, field) = specs.resolve(reference).ok_or_else(|| {
            secrets::reference::unknown(reference, specs.secrets.keys().map(|name| &**name))
        })?;
        self.used.insert(name.clone());
        if field.is_none() {
            return Ok((name.clone(), spec));
        }
        let fields = Vec::from_iter(spec.fields.iter().map(String::as_str));
        reference.read(|_| secrets::reference::check_one_value(name, &fields, field))?;
        Ok((reference.as_str().into(), spec))
    }

    /// Like `secret`, where one value is needed.
    pub fn single_secret(
        &mut self,
        reference: &Spanned<String>,
    ) -> Result<(Arc<str>, &'a SecretSpec), Diagnostic> {
        let (name, spec) = self.secret(reference)?;
        if self.secrets.secrets.contains_key(&name) {
            let fields = Vec::from_iter(spec.fields.iter().map(String::as_str));
            reference.read(|_| secrets::reference::check_one_value(&name, &fields, None))?;
        }
        Ok((name, spec))
    }

    /// A secret that the gateway uses itself, outside any sandbox's request.
    pub fn gateway_secret(&mut self, name: &Spanned<String>) -> Result<Arc<str>, Diagnostic> {
        match self.single_secret(name)? {
            (_, spec) if spec.per_sandbox || spec.is_aws() => Err(name.error(
                "this needs a secret with one plain value, so not `per: sandbox` and not `aws`",
            )),
            _ if !secrets::hosts::bindings(self.secrets, name).is_empty() => Err(name.error(
                "a secret with `hosts` is only for services and other secrets, whose hosts are known",
            )),
            (name, _) => Ok(name),
        }
    }

    fn canary(&mut self, name: &Spanned<String>) -> Result<Arc<str>, Diagnostic> {
        match self.secret(name)?.1.fields.is_empty() {
            true => self.gateway_secret(name),
            false => Err(name.error("a canary is a secret of its own, without `fields`")),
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
    let block = file.block.read_each(parse_block)?;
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
        service::check_secret_hosts(&service, &secrets).map_err(|why| name.error(why))?;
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
        canaries: (canaries.map(|name| context.canary(name))).collect::<Result<_, _>>()?,
    };
    let mut used = context.used;
    let needed = secrets.secrets.values().flat_map(|spec| &spec.needs);
    let login = secrets.vault.needs().and_then(|it| secrets.resolve(it));
    used.extend(needed.chain(login.map(|(name, ..)| name)).cloned());
    risks::check_policy(&file, &services, &roles, &used, &mut warnings);
    gaps::check(&file, &services, &rules, &roles, &secrets, &mut warnings);
    catch_all::check(&services, &roles, &mut warnings);
    warnings.sort_by_key(|warning| warning.at);

    let services = services.into_iter().map(|service| service.value).collect();
    let at = file.roles.map(|roles| roles.at).unwrap_or_default();
    let policy = Policy::new(services, rules, roles, &block, settings)
        .map_err(|why| at.error(format!("the policy is too large: {why}")))?;
    let policy_file = files.digests.first().map(|(path, _)| &**path);
    for (name, _) in &file.secrets.0 {
        (secrets::binding::bind(&mut secrets, name, &policy, policy_file))
            .map_err(|why| name.error(why))?;
    }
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

fn parse_block(text: &str) -> Result<NamePattern, String> {
    let has_port = text.matches(':').count() == 1 || text.contains("]:");
    let has_path = (text.split_once('/')).is_some_and(|(_, length)| length.parse::<u8>().is_err());
    if has_port || has_path {
        return Err("`block` takes a host alone, and covers every scheme, port and path".into());
    }
    NamePattern::parse(text)
}
