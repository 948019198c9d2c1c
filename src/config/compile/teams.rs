//! Compiles the included files, each apart from the others and within what it was given.

use std::collections::HashSet;

use super::definitions::{Definitions, PlacedService};
use super::limits::LimitCompiler;
use super::{CompileContext, CompileError, FileKind, Sources, check_version};
use crate::common::spanned::{Diagnostic, List};
use crate::config::diagnostics::suggest;
use crate::config::settings::{IncludeSyntax, TeamSyntax, TestSyntax};
use crate::config::teams::TeamFile;
use crate::config::teams::claims::{self, Owners};
use crate::config::{presets, yaml};

/// The sum, over a team's roles, of their hosts and rules.
const MAX_ENTRIES: usize = 100_000;
const MAX_LOGINS: usize = 256;

pub type TeamTests<'a> = Vec<(&'a TeamFile, List<TestSyntax>)>;

/// Checks that `include` gives only what the policy has.
pub fn check_grants(
    include: &List<IncludeSyntax>,
    policy: &Definitions,
    context: &mut CompileContext,
) -> Result<(), Diagnostic> {
    for entry in &include.items {
        let IncludeSyntax::Long(entry) = &entry.value else {
            continue;
        };
        for name in &entry.secrets.items {
            context.secret(name)?;
        }
        for name in &entry.connectors.items {
            super::connectors::check_known(name, context)?;
        }
        for name in &entry.deciders.items {
            context.decider(name)?;
        }
        let names = || policy.services.iter().map(|service| &*service.name);
        let mut given = entry.services.items.iter();
        if let Some(name) = given.find(|name| !names().any(|it| it == name.as_str())) {
            let advice = suggest(name, names());
            return Err(name.error(format!("the policy itself has no such service; {advice}")));
        }
    }
    Ok(())
}

/// Adds the teams to the policy's own definitions. Returns their tests, and who now owns what.
pub fn add<'a>(
    all: &mut Definitions,
    sources: &Sources<'a>,
    context: &mut CompileContext<'a, '_>,
) -> Result<(TeamTests<'a>, Owners), CompileError> {
    let (mut teams, mut tests) = (Definitions::default(), Vec::new());
    let (mut faults, mut absent) = (Vec::new(), Vec::new());
    let folder = context.files.folder.clone();
    for team in sources.teams {
        let first_index = all.services.len() + teams.services.len();
        (context.kind, context.limits) = (FileKind::Team(team), LimitCompiler::default());
        (context.files.folder, context.files.is_for_team) = (team.path.with_file_name(""), true);
        match (team.text.as_ref()).map(|text| compile(team, text, first_index, all, context)) {
            Some(Ok((definitions, own_tests))) => {
                teams.append(definitions);
                tests.push((team, own_tests));
                continue;
            }
            Some(Err(fault)) => faults.push((team.number, fault)),
            None => {}
        }
        absent.push(&*team.name);
    }
    (context.files.folder, context.files.is_for_team) = (folder, false);
    all.append(teams);
    warn_of_unused(all, sources);

    let lost = claims::lost(&all.claims, sources.owners, &absent).into_iter();
    faults.extend(lost.map(|fault| (fault.at.file, fault)));
    match faults.is_empty() {
        true => Ok((tests, claims::owners(&all.claims, sources.owners, &absent))),
        false => Err(CompileError::Teams(faults)),
    }
}

fn compile(
    team: &TeamFile,
    text: &str,
    first_index: usize,
    policy: &Definitions,
    context: &mut CompileContext,
) -> Result<(Definitions, List<TestSyntax>), Diagnostic> {
    let typed: TeamSyntax = yaml::parse_file(text, team.number)?;
    check_version(&typed.version)?;
    team.grants.check_keys(&typed)?;
    let (entries, agents) = presets::expand_services(typed.services)?;
    let mut own = Definitions {
        first_index,
        agents,
        ..Definitions::default()
    };
    let given = given_services(team, policy);
    own.add_services(entries, &given, context)?;
    own.add_roles(&typed.roles, &given, policy, context)?;
    check_size(&own, policy)?;
    Ok((own, typed.tests))
}

fn given_services(team: &TeamFile, policy: &Definitions) -> Vec<PlacedService> {
    let names = &team.grants.services;
    let companions = policy
        .companions
        .iter()
        .filter(|(owner, _)| names.contains(owner));
    let companions = HashSet::<_>::from_iter(companions.map(|(_, service)| service.index));
    let is_given =
        |it: &&PlacedService| names.contains(&*it.name) || companions.contains(&it.index);
    policy.services.iter().filter(is_given).cloned().collect()
}

fn check_size(own: &Definitions, policy: &Definitions) -> Result<(), Diagnostic> {
    let mut entries = 0;
    for role in &own.roles {
        for service in &role.services {
            entries +=
                service.hosts.len() + own.rules_of(service).len() + policy.rules_of(service).len();
        }
        if entries > MAX_ENTRIES {
            let why = "this file's roles add up to more than 100,000 hosts and rules";
            return Err(role.error(why));
        }
    }
    match own
        .claims
        .iter()
        .filter(|it| it.claim.is_range())
        .nth(MAX_LOGINS)
    {
        Some(it) => Err(it
            .claim
            .error("a file has at most 256 networks and subjects in `identify`")),
        None => Ok(()),
    }
}

fn warn_of_unused(all: &mut Definitions, sources: &Sources) {
    if all.roles.is_empty() && sources.teams.is_empty() {
        return;
    }
    let used = all.roles.iter().flat_map(|role| &role.services);
    let companions = all.companions.iter().map(|(_, service)| service);
    let used = HashSet::<_>::from_iter(used.chain(companions).map(|service| service.index));
    for service in all.services.iter().filter(|it| !used.contains(&it.index)) {
        let why = format!("no role has the service `{}`", service.name);
        all.warnings.push(service.error(why));
    }
}
