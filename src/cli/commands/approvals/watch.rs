//! `keystile approvals watch`: asks about each held request as it arrives.

use std::collections::HashSet;
use std::io::{self, Write};
use std::time::Duration;

use http::StatusCode;

use super::{approve, describe, reject, render, waiting};
use crate::cli::admin_client::error_status;
use crate::cli::flags::AdminFlags;
use crate::cli::output::listing::field;

const POLL: Duration = Duration::from_millis(500);
const PROMPT: &str =
    "[a]pprove, a 15m to grant the rule for a while, [r]eject with any reason, [s]kip, [q]uit: ";

#[derive(Debug, PartialEq)]
enum PromptChoice<'a> {
    Approve(Option<&'a str>),
    Reject(Option<&'a str>),
    Skip,
    Quit,
}

enum WatchStep {
    Continue,
    Skip,
    Quit,
}

/// Finds the gateway again for each call, since every `run` starts and stops its own.
pub async fn run(admin: &AdminFlags) -> anyhow::Result<()> {
    let mut skipped = HashSet::new();
    let mut status = String::new();
    loop {
        let found = async { anyhow::Ok(waiting(&admin.client_for_any_gateway()?).await?) }.await;
        let ids = found.iter().flatten().map(|approval| field(approval, "id"));
        if let Some(id) = ids.into_iter().find(|id| !skipped.contains(id)) {
            match prompt(admin, &id).await {
                Ok(WatchStep::Skip) => drop(skipped.insert(id)),
                Ok(WatchStep::Continue) => {}
                Ok(WatchStep::Quit) => return Ok(()),
                Err(error) => {
                    eprintln!("{error:#}");
                    tokio::time::sleep(POLL).await;
                }
            }
            status.clear();
            continue;
        }
        let now = match found {
            Ok(_) => "Waiting for requests. Ctrl-C ends.".into(),
            Err(error) if error_status(&error) == Some(StatusCode::UNAUTHORIZED) => {
                return Err(error);
            }
            Err(error) => format!("Waiting for a gateway: {error:#}"),
        };
        if now != status {
            eprintln!("{now}");
            status = now;
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn prompt(admin: &AdminFlags, id: &str) -> anyhow::Result<WatchStep> {
    let mut out = io::stdout();
    let approval = describe(&admin.client_for_any_gateway()?, id).await?;
    write!(out, "\n{}", render(&approval))?;
    loop {
        // Discard typed-ahead input, so that it cannot answer the prompt.
        let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
        write!(out, "{PROMPT}")?;
        out.flush()?;
        let mut line = String::new();
        if io::stdin().read_line(&mut line)? == 0 {
            return Ok(WatchStep::Quit);
        }
        let done = match parse_choice(&line) {
            None => continue,
            Some(PromptChoice::Quit) => return Ok(WatchStep::Quit),
            Some(PromptChoice::Skip) => return Ok(WatchStep::Skip),
            Some(PromptChoice::Approve(time)) => {
                approve(&admin.client_for_any_gateway()?, id, time).await?
            }
            Some(PromptChoice::Reject(reason)) => {
                reject(&admin.client_for_any_gateway()?, id, reason).await?
            }
        };
        out.write_all(done.as_bytes())?;
        return Ok(WatchStep::Continue);
    }
}

fn parse_choice(line: &str) -> Option<PromptChoice<'_>> {
    let (word, rest) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
    let rest = Some(rest.trim()).filter(|rest| !rest.is_empty());
    Some(match word.to_ascii_lowercase().as_str() {
        "a" | "approve" | "y" | "yes" => PromptChoice::Approve(rest),
        "r" | "reject" | "n" | "no" => PromptChoice::Reject(rest),
        "s" | "skip" => PromptChoice::Skip,
        "q" | "quit" => PromptChoice::Quit,
        _ => return None,
    })
}
