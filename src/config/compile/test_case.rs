//! Compiles an entry of the policy's `tests`.

use http::{HeaderMap, HeaderName, HeaderValue};

use super::teams::TeamTests;
use super::{CompileError, FileKind, Sources};
use crate::common::spanned::{Diagnostic, List, Spanned};
use crate::config::diagnostics::suggest;
use crate::config::explain::{DryRun, DryRunSandbox, TestCase};
use crate::config::settings::TestSyntax;
use crate::policy::Policy;

/// Returns the tests, and an error for each of the policy's own that a team has made unusable.
pub fn compile_all(
    own: List<TestSyntax>,
    of_teams: TeamTests,
    policy: &Policy,
    sources: &Sources,
) -> Result<(Vec<TestCase>, Vec<Diagnostic>), CompileError> {
    let (mut tests, mut unusable, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for test in own.items {
        let is_own = |name: &Spanned<String>| policy.role(name).is_some_and(|it| it.team.is_none());
        let depends_on_teams = !sources.teams.is_empty()
            && (test.role.as_ref())
                .map_or(only_role(policy, sources.kind).is_none(), |it| !is_own(it));
        // A team must not switch the test off by adding a parameter.
        let lacks = |name: &String| test.params.0.iter().all(|(given, _)| **given != *name);
        let role = test.role.as_ref().and_then(|name| policy.role(name));
        let team = role
            .filter(|it| it.params.iter().any(lacks))
            .and_then(|it| it.team.as_ref());
        if let Some(team) = sources.teams.iter().find(|it| Some(&it.name) == team) {
            let why = format!(
                "the policy's own test on line {} lacks a parameter of its role",
                test.at.line
            );
            faults.push((team.number, test.at.error(why)));
            continue;
        }
        match compile(test, policy, sources.kind) {
            Ok(test) => tests.push(test),
            Err(fault) if depends_on_teams => unusable.push(fault),
            Err(fault) => return Err(fault.into()),
        }
    }
    for (team, own) in of_teams {
        for test in own.items {
            match compile(test, policy, FileKind::Team(team)) {
                Ok(test) => tests.push(test),
                Err(fault) => faults.push((team.number, fault)),
            }
        }
    }
    match faults.is_empty() {
        true => Ok((tests, unusable)),
        false => Err(CompileError::Teams(faults)),
    }
}

fn own_roles<'a>(policy: &'a Policy, kind: FileKind) -> Vec<&'a str> {
    let (team, roles) = (kind.team(), policy.roles().iter());
    (roles
        .filter(|role| role.team == team)
        .map(|role| &*role.name))
    .collect()
}

fn only_role<'a>(policy: &'a Policy, kind: FileKind) -> Option<&'a str> {
    match own_roles(policy, kind)[..] {
        [only] => Some(only),
        _ => None,
    }
}

fn compile(
    Spanned { value: test, at }: Spanned<TestSyntax>,
    policy: &Policy,
    kind: FileKind,
) -> Result<TestCase, Diagnostic> {
    let mut headers = HeaderMap::new();
    for (name, value) in &test.headers.0 {
        let name = name.read(|name| name.parse::<HeaderName>())?;
        let value = value.read(|value| value.0.parse::<HeaderValue>())?;
        (headers.try_append(name, value)).map_err(|_| at.error("too many headers"))?;
    }
    let (method, url) = test.request.read(|request| {
        (request.trim().split_once(char::is_whitespace))
            .ok_or("a test's request is a method and a URL: `GET https://api.example.com/v1`")
    })?;
    let data = match test.data {
        None => String::new(),
        Some(serde_json::Value::String(text)) => text,
        Some(structure) => structure.to_string(),
    };
    let after = Vec::from_iter(
        test.after
            .items
            .into_iter()
            .map(|name| kind.service_name(&name)),
    );
    let dry_run =
        (test.request).read(|_| DryRun::parse(method, url.trim(), headers, data.into_bytes()))?;
    let params = (test.params.0.into_iter()).map(|(name, text)| (name.value, text.0));
    let role = test.role.as_ref().map(|role| role.as_str());
    let role_at = test.role.as_ref().map_or(at, |role| role.at);
    let role = role.or_else(|| only_role(policy, kind));
    let is_own = |name| {
        policy
            .role(name)
            .is_some_and(|role| role.team == kind.team())
    };
    if matches!(kind, FileKind::Team(_)) && !role.is_some_and(is_own) {
        let advice = suggest(
            role.unwrap_or_default(),
            own_roles(policy, kind).into_iter(),
        );
        return Err(role_at.error(format!("a test names a `role` of its own file; {advice}")));
    }
    let sandbox = DryRunSandbox::new(policy, role, params.collect(), &after);
    Ok(TestCase {
        sandbox: sandbox.map_err(|why| role_at.error(why))?.enforcing_all(),
        team: kind.team(),
        line: at.line,
        request: test.request.value,
        dry_run,
        expect: test.expect,
        rule: test.rule.map(|rule| kind.service_name(&rule)),
    })
}
