//! Compiles the typed settings, one block at a time, and collects the warnings.

mod approvals;
mod boundary;
mod conditions;
mod connectors;
mod context;
mod credential;
mod deciders;
mod definitions;
mod limits;
mod postgres;
mod roles;
mod rules;
mod run;
mod secrets;
mod service;
mod teams;
mod test_case;
mod tunnels;

use std::collections::HashSet;
use std::sync::Arc;

pub use context::FileKind;

use super::inputs::PolicyFiles;
use super::settings::{PolicySyntax, UnmatchedSyntax};
use super::teams::TeamFile;
use super::teams::claims::Owners;
use super::warnings::{catch_all, gaps, risks};
use super::{ConfiguredAgent, Preset, RunSettings, TestCase, presets};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::policy::{ConnectorTokens, NamePattern, Policy, PolicySettings, Unmatched};
use crate::secrets::SecretSpecs;
use context::CompileContext;
use definitions::Definitions;
use limits::LimitCompiler;

/// What one policy is made of.
pub struct Sources<'a> {
    pub kind: FileKind<'a>,
    pub flags: &'a [&'static Preset],
    pub teams: &'a [TeamFile],
    pub owners: &'a Owners,
}

pub struct Compiled {
    pub policy: Policy,
    pub secrets: SecretSpecs,
    pub run: RunSettings,
    pub agents: Vec<ConfiguredAgent>,
    pub tests: Vec<TestCase>,
    /// The policy's own tests that name a role which no team has now.
    pub unusable_tests: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    pub owners: Owners,
}

pub enum CompileError {
    Policy(Diagnostic),
    /// Each with the number of the team's file. Without those texts, the rest may compile.
    Teams(Vec<(u32, Diagnostic)>),
}

impl From<Diagnostic> for CompileError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Policy(diagnostic)
    }
}

pub fn compile(
    mut file: PolicySyntax,
    sources: &Sources,
    files: &mut PolicyFiles,
) -> Result<Compiled, CompileError> {
    check_version(&file.version)?;
    let is_boundary = matches!(sources.kind, FileKind::Boundary);
    let boundary_warnings = is_boundary.then(|| boundary::check(&file)).transpose()?;
    let block = file.block.read_each(parse_block)?;
    let mut secrets = secrets::compile(&file.secrets, file.vault.as_ref(), &files.folder)?;
    let typed = std::mem::take(&mut file.services);
    let (entries, agents) = presets::expand(typed, sources.flags, &mut secrets)?;
    let typed_run = file.run.take().unwrap_or_default();
    let run = run::compile(&typed_run, &files.folder, !agents.is_empty())?;
    let mut context = CompileContext {
        kind: sources.kind,
        secrets: &secrets,
        files,
        used: HashSet::new(),
        limits: LimitCompiler::default(),
        deciders: Vec::new(),
        connectors: ConnectorTokens::new(),
    };
    context.connectors = connectors::compile(&file, &mut context)?;
    context.deciders = deciders::compile(&file.deciders, &mut context)?;
    let is_anonymous = file.roles.is_none() && file.include.at.is_none();
    let mut all = Definitions {
        agents,
        ..Definitions::default()
    };
    all.add_services(entries, &[], &mut context)?;
    all.add_policy_roles(&file, &mut context)?;
    let canaries = file.canaries.items.iter();
    let settings = PolicySettings {
        is_anonymous,
        unmatched: match file.unmatched.as_deref() {
            Some(UnmatchedSyntax::Observe) => Unmatched::Observe,
            Some(UnmatchedSyntax::Ask) => Unmatched::Ask,
            Some(UnmatchedSyntax::Deny) | None => Unmatched::Deny,
        },
        approvals: approvals::compile(&file.approvals, &mut context)?,
        prices: limits::prices(&file.prices)?,
        canaries: (canaries.map(|name| context.canary(name))).collect::<Result<_, _>>()?,
        deciders: context.deciders.clone(),
        connectors: context.connectors.clone(),
        signing_key: (typed_run
            .sign
            .as_ref()
            .map(|name| context.gateway_secret(name)))
        .transpose()?,
    };
    teams::check_grants(&file.include, &all, &mut context)?;
    let (team_tests, owners) = teams::add(&mut all, sources, &mut context)?;

    let mut used = context.used;
    let needed = secrets.secrets.values().flat_map(|spec| &spec.needs);
    let login = secrets.vault.needs().and_then(|it| secrets.resolve(it));
    used.extend(needed.chain(login.map(|(name, ..)| name)).cloned());
    let Definitions {
        services,
        rules,
        roles,
        agents,
        mut warnings,
        ..
    } = all;
    let all_services = Vec::from_iter(services.iter().map(|it| it.value.clone()));
    // The services that one sandbox can have together.
    let mut sets = Vec::from_iter(roles.iter().map(|role| &role.services[..]));
    sets.extend(is_anonymous.then_some(&all_services[..]));
    risks::check_policy(&file, &services, &sets, &used, &mut warnings);
    gaps::check(
        &file,
        &services,
        &rules,
        &roles,
        &sets,
        &secrets,
        &mut warnings,
    );
    catch_all::check(&services, &sets, &mut warnings);
    let mut warnings = boundary_warnings.unwrap_or(warnings);
    warnings.sort_by_key(|warning| warning.at);

    let roles = roles
        .into_iter()
        .map(|role| role.value)
        .collect::<Vec<Arc<_>>>();
    let at = file.roles.map(|roles| roles.at).unwrap_or_default();
    let policy = Policy::new(all_services, rules, roles, &block, settings)
        .map_err(|why| at.error(format!("the policy is too large: {why}")))?;
    let context = secrets::binding::BindingContext {
        policy: &policy,
        include: &file.include,
        files,
    };
    for (name, _) in &file.secrets.0 {
        (secrets::binding::bind(&mut secrets, name, &context)).map_err(|why| name.error(why))?;
    }
    let (tests, unusable_tests) = test_case::compile_all(file.tests, team_tests, &policy, sources)?;
    Ok(Compiled {
        policy,
        secrets,
        run,
        agents,
        tests,
        unusable_tests,
        warnings,
        owners,
    })
}

fn check_version(version: &Option<Spanned<u32>>) -> Result<(), Diagnostic> {
    let why = "this Keystile reads `version: 1` only; a later version needs a newer one";
    let other = version.as_ref().filter(|version| version.value != 1);
    other.map_or(Ok(()), |version| Err(version.error(why)))
}

fn parse_block(text: &str) -> Result<NamePattern, String> {
    let has_port = text.matches(':').count() == 1 || text.contains("]:");
    let has_path = (text.split_once('/')).is_some_and(|(_, length)| length.parse::<u8>().is_err());
    if has_port || has_path {
        return Err("`block` takes a host alone, and covers every scheme, port and path".into());
    }
    NamePattern::parse(text)
}
