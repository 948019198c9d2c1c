//! `keystile explain`: shows the policy's verdict on one request.

use std::io::{self, Write};

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Serialize;

use crate::cli::Outcome;
use crate::cli::flags::PolicyFlags;
use crate::cli::output::print_report;
use crate::common::text::printable;
use crate::config::{DryRun, DryRunSandbox, Explanation, Verdict, team_path};

/// Say what the gateway would do with a request, and which rule decides
///
/// Sends nothing and needs no secret. Exits with 0 if the request would go out, and with 1 if it
/// would be refused or held for approval.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  keystile explain GET https://api.github.com/repos/acme/app
  keystile explain POST https://api.example.com/v1/jobs -H 'X-Team: search'
  keystile explain POST https://api.example.com/v1/refunds --data amount=500 --role support
  keystile explain GET wss://api.example.com/v1/live
  keystile explain CONNECT git.example.com:22
  keystile explain CONNECT postgres://db.example.com:5432/orders")]
pub struct ExplainArgs {
    /// The request's method, or CONNECT for a tunnel or a database
    method: String,
    /// The request's URL, or HOST:PORT for a tunnel
    url: String,
    /// A header of the request (repeatable)
    #[arg(short = 'H', long = "header", env = "KEYSTILE_HEADER")]
    #[arg(value_name = "NAME: VALUE")]
    #[arg(hide_env_values = true)]
    headers: Vec<String>,
    /// The request's body, or @FILE. For a git push: `push REF` or `delete REF`
    #[arg(short, long, env = "KEYSTILE_DATA", hide_env_values = true)]
    data: Option<String>,
    /// A service that the sandbox has already used (repeatable)
    #[arg(long, env = "KEYSTILE_AFTER", value_name = "SERVICE")]
    #[arg(value_delimiter = ',')]
    after: Vec<String>,
    /// The role of the sandbox that sends it [default: the policy's only role]
    #[arg(long, env = "KEYSTILE_ROLE")]
    role: Option<String>,
    /// A value for one of the role's parameters (repeatable)
    #[arg(long = "param", env = "KEYSTILE_PARAM", value_name = "NAME=VALUE")]
    #[arg(value_parser = param, value_delimiter = ',')]
    params: Vec<(String, String)>,
    #[command(flatten)]
    policy: PolicyFlags,
    /// Print the report as JSON
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

#[derive(Serialize)]
struct ExplainReport<'a> {
    #[serde(flatten)]
    explanation: Explanation<'a>,
    /// The policy file that the explanation's `line` refers to.
    file: Option<String>,
}

pub fn run(args: ExplainArgs) -> anyhow::Result<Outcome> {
    let data = args.data.unwrap_or_default();
    let data = match data.strip_prefix('@') {
        Some(path) => {
            std::fs::read(path).with_context(|| format!("cannot read {}", printable(path)))?
        }
        None => data.into_bytes(),
    };
    let dry_run = DryRun::parse(&args.method, &args.url, headers(&args.headers)?, data)
        .context("cannot read the request")?;
    let source = args.policy.source();
    let policy = source.load_for_review()?.policy;
    let params = args.params.into_iter().collect();
    let sandbox = DryRunSandbox::new(&policy, args.role.as_deref(), params, &args.after)
        .map_err(anyhow::Error::msg)?;
    let outcome = dry_run.judge(&policy, &sandbox);
    let explanation = outcome.explain(&policy, dry_run.note(&policy, &sandbox));
    let file = match explanation.team {
        Some(team) => Some(team_path(source.file.as_deref(), team)),
        None => source.file,
    };
    let file = (explanation.boundary.clone()).or(file.map(|file| file.display().to_string()));
    let file = explanation.line.and(file);
    let report = ExplainReport { explanation, file };
    print_report(&report, args.json, print)?;
    Ok(match outcome.verdict() {
        Verdict::Allow | Verdict::Observe => Outcome::Yes,
        Verdict::Ask | Verdict::Deny => Outcome::No,
    })
}

fn param(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn headers(lines: &[String]) -> anyhow::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for line in lines {
        let parsed = line.split_once(':').and_then(|(name, value)| {
            let name: HeaderName = name.parse().ok()?;
            Some((name, value.trim().parse::<HeaderValue>().ok()?))
        });
        let (name, value) = parsed.context("-H takes a header as `NAME: VALUE`")?;
        headers.try_append(name, value)?;
    }
    Ok(headers)
}

fn print(report: &ExplainReport, out: &mut impl Write) -> io::Result<()> {
    let (file, report) = (report.file.as_ref(), &report.explanation);
    let in_file = file.zip(report.line);
    let location = (in_file.map(|(file, line)| format!("{file}:{line}")))
        .or_else(|| Some(format!("preset {}", report.preset?)));
    let rule = (report.rule.zip(location)).map(|(rule, location)| format!("{rule} ({location})"));
    let refusal = (report.status.zip(report.code)).map(|(status, code)| format!("{status} {code}"));
    let verdict = report.verdict.to_string();
    let deciders = Some(report.deciders.join(", ")).filter(|names| !names.is_empty());
    let rows = [
        ("verdict", Some(verdict.as_str())),
        ("service", report.service),
        ("rule", rule.as_deref()),
        ("pattern", report.pattern),
        ("auth", report.auth),
        ("secret", report.secret),
        ("decider", deciders.as_deref()),
        ("refusal", refusal.as_deref()),
        ("message", report.message.as_deref()),
        ("note", report.note.as_deref()),
    ];
    for (label, value) in rows {
        if let Some(value) = value {
            writeln!(out, "{label:8} {}", printable(value))?;
        }
    }
    Ok(())
}
