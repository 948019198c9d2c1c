//! `keystile check`: validates the policy and runs its tests.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::Serialize;

use crate::cli::Outcome;
use crate::cli::flags::{NetworkFlags, PolicyFlags};
use crate::cli::output::print_report;
use crate::cli::runtime::block_on;
use crate::cli::stored_secrets::StoreFlags;
use crate::common::text::printable;
use crate::config::{Config, TestCase, Verdict, Warning, team_path};
use crate::policy::Team;
use crate::policy::analysis::{past_boundaries, unused_rules};
use crate::secrets::{SecretUnset, probe};

/// Validate the policy, warn of risky rules and run its tests
///
/// Needs no secret and no network, unless --live is given. Exits with 1 if a test or a secret fails,
/// and with 2 if the policy cannot be used.
#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    policy: PolicyFlags,
    /// Also fetch each secret once, and report its state and lifetime but never its value
    #[arg(long, env = "KEYSTILE_LIVE", value_parser = clap::builder::BoolishValueParser::new())]
    live: bool,
    /// Exit with 1 on a warning too
    #[arg(long, env = "KEYSTILE_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,
    /// Print the report as JSON
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
    #[command(flatten, next_help_heading = "With --live")]
    network: NetworkFlags,
    #[command(flatten)]
    store: StoreFlags,
}

#[derive(Serialize)]
struct CheckReport<'a, P> {
    ok: bool,
    file: Option<String>,
    sha256: &'a str,
    services: usize,
    rules: usize,
    secrets: usize,
    warnings: &'a [Warning],
    tests: Vec<TestResult<'a>>,
    live: Vec<P>,
    /// The secrets that wait for `secret set` or `login`. With --live, they fail in `live` instead.
    unset: Vec<SecretUnset>,
    /// Certificates and keys that are taken to exist where the gateway runs.
    missing_files: &'a BTreeSet<PathBuf>,
}

#[derive(Serialize)]
struct TestResult<'a> {
    file: Option<String>,
    line: u32,
    request: &'a str,
    passed: bool,
    expect: Verdict,
    expect_rule: Option<&'a str>,
    verdict: Verdict,
    rule: Option<String>,
    /// Why the request was refused, if it was.
    reason: Option<String>,
}

pub fn run(args: CheckArgs) -> anyhow::Result<Outcome> {
    let source = args.policy.source();
    let mut config = source.load_for_review()?;
    let path = |team: &Team| match team {
        Some(team) => Some(team_path(source.file.as_deref(), team)),
        None => source.file.clone(),
    };
    if args.live {
        args.policy.require_acceptance(&config, &args.store.state)?;
    }
    let found = unused_rules(&config.policy)
        .into_iter()
        .chain(past_boundaries(&config.policy));
    let found = found.map(|it| Warning::on_line(path(&it.team).as_deref(), it.line, it.message));
    config.warnings.extend(Vec::from_iter(found));
    let tests = config.tests.iter();
    let tests = Vec::from_iter(tests.map(|it| run_test(it, path(&it.team), &config)));
    let live = match args.live {
        true => {
            let (specs, policy) = (&config.secrets, &config.policy);
            let fetch = async |store| Ok(probe(specs, policy, args.network.dialer()?, store).await);
            match specs.bindings().next() {
                Some(_) => (args.store).with_store(async |it| fetch(Some(it.clone())).await)?,
                None => block_on(NonZeroUsize::MIN, fetch(None))?,
            }
        }
        false => Vec::new(),
    };
    let report = CheckReport {
        ok: !live.iter().any(|secret| secret.failed())
            && (!args.live || config.missing_files.is_empty())
            && tests.iter().all(|test| test.passed)
            && (!args.strict || config.warnings.is_empty()),
        missing_files: &config.missing_files,
        file: source.file.as_ref().map(|file| file.display().to_string()),
        sha256: &config.sha256,
        services: config.policy.services().len(),
        rules: (config.policy.rules().chunk_by(|a, b| a.name == b.name)).count(),
        secrets: config.secrets.secrets.len(),
        warnings: &config.warnings,
        tests,
        live,
        unset: match args.live {
            true => Vec::new(),
            false => args.store.unset_secrets(&config),
        },
    };
    print_report(&report, args.json, print)?;
    Ok(report.ok.into())
}

fn run_test<'a>(test: &'a TestCase, file: Option<PathBuf>, config: &Config) -> TestResult<'a> {
    let outcome = test.dry_run.judge(&config.policy, &test.sandbox);
    TestResult {
        file: file.map(|file| file.display().to_string()),
        line: test.line,
        request: &test.request,
        passed: test.accepts(&outcome),
        expect: test.expect,
        expect_rule: test.rule.as_deref(),
        verdict: outcome.verdict(),
        rule: outcome.rule().map(str::to_owned),
        reason: outcome.0.err().map(|refusal| refusal.to_string()),
    }
}

fn print(report: &CheckReport<impl Display>, out: &mut impl Write) -> io::Result<()> {
    let file = printable(report.file.as_deref().unwrap_or("presets"));
    for warning in report.warnings {
        writeln!(out, "warning: {warning}")?;
    }
    for path in report.missing_files {
        let path = printable(&path.to_string_lossy());
        writeln!(
            out,
            "note: {path} is not on this machine, and must be where the gateway runs"
        )?;
    }
    for unset in &report.unset {
        writeln!(out, "note: {unset}")?;
    }
    for probe in &report.live {
        writeln!(out, "{}", printable(&probe.to_string()))?;
    }
    let failed: Vec<_> = report.tests.iter().filter(|test| !test.passed).collect();
    for test in &failed {
        let by = |rule: Option<&str>| rule.map(|rule| format!(" by {}", printable(rule)));
        let request = printable(test.request);
        let file = printable(test.file.as_deref().unwrap_or_default());
        writeln!(out, "failed: {file}:{}: {request}", test.line)?;
        writeln!(
            out,
            "  expected {}{}, got {}{}",
            test.expect,
            by(test.expect_rule).unwrap_or_default(),
            test.verdict,
            by(test.rule.as_deref()).unwrap_or_default(),
        )?;
        if let Some(reason) = &test.reason {
            writeln!(out, "  {}", printable(reason))?;
        }
    }
    let tests = match report.tests.len() {
        0 => "no tests".to_owned(),
        all => format!("{} of {} passed", all - failed.len(), count(all, "test")),
    };
    writeln!(
        out,
        "{file}: {}, {}, {}; {}; {tests}",
        count(report.services, "service"),
        count(report.rules, "rule"),
        count(report.secrets, "secret"),
        count(report.warnings.len(), "warning"),
    )
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
