//! `keystile diff`: reports what a new policy newly allows.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use serde::Serialize;

use crate::cli::Outcome;

use crate::cli::output::print_report;
use crate::common::text::printable;
use crate::config::PolicySource;
use crate::policy::HostPattern;
use crate::policy::analysis::{self, ExampleVerdict, PolicyChange};
use crate::secrets::{SecretSpec, SecretSpecs, SourceSpec};

/// Say what a new policy allows that the old one did not
///
/// Compares meaning, not text, and needs no secret and no network. Exits with 1 if anything widens
/// or may widen, and with 2 if a policy cannot be used or the comparison gave up.
#[derive(clap::Args)]
pub struct DiffArgs {
    /// The policy file as it was
    old: PathBuf,
    /// The policy file as it would be
    new: PathBuf,
    /// Print the report as JSON
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

#[derive(Serialize)]
struct DiffReport {
    ok: bool,
    complete: bool,
    changes: Vec<PolicyChange>,
}

pub fn run(args: DiffArgs) -> anyhow::Result<Outcome> {
    let folder = std::path::absolute(&args.new)?.with_file_name("");
    let load = |file| PolicySource::of_file(file).load_for_review();
    let (old, new) = (load(&args.old)?, load(&args.new)?);
    let same = |before: &str, after: &str| same_source(&old.secrets, before, &new.secrets, after);
    let mut diff = analysis::diff(&old.policy, &new.policy, &same);
    let change = |(certain, reason)| PolicyChange {
        certain,
        reason,
        role: None,
        example: None,
    };
    match [&old, &new].map(|config| config.policy.and_boundaries().nth(1)) {
        [Some(old), Some(new)] => {
            let outer = analysis::diff(old, new, &|_, _| true);
            diff.is_complete &= outer.is_complete;
            diff.changes
                .extend(outer.changes.into_iter().map(|it| PolicyChange {
                    reason: format!("in the boundary: {}", it.reason),
                    ..it
                }));
        }
        [Some(_), None] => diff
            .changes
            .push(change((true, "`boundary` is gone".into()))),
        [None, _] => {}
    }
    // Fetching a secret sends the ones that it needs to its source, even if no rule uses it.
    for (name, spec) in &new.secrets.secrets {
        let is_local = matches!(spec.source, SourceSpec::Env(_) | SourceSpec::File(_));
        let sends = !spec.needs.is_empty() || !is_local;
        if sends && !old.secrets.secrets.keys().any(|before| same(before, name)) {
            let reason = format!("the secret `{name}` is fetched in a new way");
            diff.changes.push(change((false, reason)));
        }
        let bound = (old.secrets.secrets.get(name)).and_then(|old| old.hosts.as_ref());
        let is_kept = |old: &Vec<HostPattern>| {
            (spec.hosts.as_ref()).is_some_and(|new| new.iter().all(|it| it.is_within(old)))
        };
        if !bound.is_none_or(is_kept) {
            let reason = format!("the `hosts` of the secret `{name}` let it go to more hosts");
            diff.changes.push(change((false, reason)));
        }
    }
    let run_changes = new.run.widenings(&old.run, &folder).into_iter();
    diff.changes.extend(run_changes.map(change));
    let report = DiffReport {
        ok: diff.is_complete && diff.changes.is_empty(),
        complete: diff.is_complete,
        changes: diff.changes,
    };
    print_report(&report, args.json, print)?;
    ensure!(
        report.complete,
        "gave up: the rules overlap in too many ways to compare, so more may widen than is listed"
    );
    Ok(report.ok.into())
}

fn same_source(old: &SecretSpecs, before: &str, new: &SecretSpecs, after: &str) -> bool {
    let SecretSpecs { secrets: _, vault } = new;
    let (Some((_, was, old_field)), Some((_, spec, field))) =
        (old.resolve(before), new.resolve(after))
    else {
        return false;
    };
    let SecretSpec {
        source,
        per_sandbox,
        params,
        needs,
        // The refresh interval does not change the value.
        ttl: _,
        // Compared by name.
        hosts: _,
        // Follows from the services, which are compared apart.
        binding: _,
        fields,
    } = spec;
    (source, *per_sandbox, params, needs) == (&was.source, was.per_sandbox, &was.params, &was.needs)
        && field == old_field
        && (field.is_some() || *fields == was.fields)
        && (!matches!(source, SourceSpec::Vault(_)) || *vault == old.vault)
        && needs.iter().all(|name| same_source(old, name, new, name))
}

fn print(report: &DiffReport, out: &mut impl Write) -> io::Result<()> {
    for change in &report.changes {
        let label = if change.certain {
            "widens"
        } else {
            "may widen"
        };
        let role = change.role.as_ref().map(|role| format!("role {role}: "));
        let title = format!("{label}: {}{}", role.unwrap_or_default(), change.reason);
        writeln!(out, "{}", printable(&title))?;
        let Some(example) = &change.example else {
            continue;
        };
        let mut request = format!("{} {}", example.method, example.url);
        request.extend((example.params.iter()).map(|(name, value)| format!(" ({name}={value})")));
        if !example.confirmed {
            request.push_str(" (under some conditions)");
        }
        writeln!(out, "  {}", printable(&request))?;
        writeln!(out, "  old: {}", describe(&example.old))?;
        writeln!(out, "  new: {}", describe(&example.new))?;
    }
    let certain = report.changes.iter().filter(|c| c.certain).count();
    match report.changes.len() {
        _ if report.ok => writeln!(out, "no change: nothing is newly allowed"),
        0 => Ok(()),
        all => writeln!(out, "widens: {certain}; may widen: {}", all - certain),
    }
}

fn describe(verdict: &ExampleVerdict) -> String {
    let mut text = verdict.verdict.to_owned();
    text.extend(verdict.rule.iter().map(|rule| format!(" by {rule}")));
    text.extend((verdict.secret.iter()).map(|name| format!(", with the secret {name}")));
    printable(&text)
}
