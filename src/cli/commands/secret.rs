//! `keystile secret`: keeps values in the store, and has gateways fetch a secret anew.

use std::io::{self, IsTerminal, Read, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use http::{Method, StatusCode};
use serde_json::{Value, json};

use crate::cli::admin_client::{error_status, percent_encode};
use crate::cli::flags::{AdminFlags, PolicyFlags};
use crate::cli::output::listing::{field, render_list};
use crate::cli::stored_secrets::{Removal, StoreFlags, announce_destinations, find_binding};
use crate::cli::{Outcome, runtime};
use crate::common::text::printable;
use crate::common::text_file;
use crate::config::PolicySource;
use crate::secrets::{StoredEntry, StoredKind, StoredSecrets, parse_stored_value};

const MAX_VALUE: usize = 64 * 1024;

/// Keep a key in the gateway's store, or have a secret fetched anew
#[derive(clap::Args)]
pub struct SecretArgs {
    #[command(subcommand)]
    command: SecretCommand,
}

#[derive(clap::Subcommand)]
enum SecretCommand {
    Set(SetArgs),
    List(ListArgs),
    /// Remove a stored value, or a login as `logout` does
    Remove(Removal),
    Refresh(RefreshArgs),
}

/// Store the value of a `stored` secret, from a hidden prompt or standard input
///
/// The value is encrypted, and can be used only for what this policy uses it for.
#[derive(clap::Args)]
struct SetArgs {
    /// The secret's name in the policy
    name: String,
    // Caught here, since clap's error would repeat the value.
    #[arg(hide = true)]
    value: Vec<String>,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    store: StoreFlags,
}

/// List the stored values and logins, but never a value itself
#[derive(clap::Args)]
struct ListArgs {
    /// List only those that this policy file gets [default: those of every project]
    #[arg(long, env = "KEYSTILE_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Print JSON
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
    #[command(flatten)]
    store: StoreFlags,
}

/// Have every replica drop a secret's value and fetch it anew, whatever its source
///
/// This asks the gateway at --admin, or else one that runs in the state folder. Exits with 1 if
/// that gateway cannot fetch the secret.
#[derive(clap::Args)]
struct RefreshArgs {
    /// The secret's name in the policy
    name: String,
    #[command(flatten)]
    admin: AdminFlags,
}

pub fn run(args: SecretArgs) -> anyhow::Result<Outcome> {
    match args.command {
        SecretCommand::Set(args) => set(&args),
        SecretCommand::List(args) => list(&args),
        SecretCommand::Remove(removal) => removal.run(&[StoredKind::Stored, StoredKind::Login]),
        SecretCommand::Refresh(args) => runtime::block_on(NonZeroUsize::MIN, refresh(&args)),
    }
}

fn set(args: &SetArgs) -> anyhow::Result<Outcome> {
    ensure!(
        args.value.is_empty() && !args.name.contains('='),
        "the value is never an argument, which other users and the shell's history can see; give \
         the name alone, and type the value or pipe it in"
    );
    let config = args.policy.source().load()?;
    let binding = find_binding(&config, &args.name, &[StoredKind::Stored])?;
    args.policy.require_acceptance(&config, &args.store.state)?;
    announce_destinations(binding)?;
    let name = &binding.name;
    let mut injections = (config.policy.services().iter()).flat_map(|it| it.injections());
    let is_injected = injections.any(|injection| injection.secret == *name);
    let value = read_value(name).and_then(|text| parse_stored_value(&text, is_injected));
    let value = value.context("the value was not stored")?;
    args.store.with_store(async |store| {
        let stored = StoredSecrets(store);
        stored.ensure_writable(binding).await?;
        stored.put(binding, &value, None).await
    })?;
    args.store.wait_for_gateways();
    println!("Stored `{name}`.");
    Ok(Outcome::Yes)
}

fn read_value(name: &str) -> anyhow::Result<String> {
    if io::stdin().is_terminal() {
        let value = rpassword::prompt_password(format!("Value of `{name}` (hidden): "))?;
        // The shell would run the rest of a pasted key, and keep it in its history.
        let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
        ensure!(
            !value.starts_with("-----BEGIN") && value.trim() != "{",
            "the prompt takes one line; pipe in a longer value"
        );
        return Ok(value);
    }
    let mut bytes = Vec::new();
    (io::stdin().take(MAX_VALUE as u64 + 1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_VALUE, "it is larger than 64 KiB");
    Ok(text_file::decode(&bytes)?)
}

fn list(args: &ListArgs) -> anyhow::Result<Outcome> {
    let config = args
        .policy
        .as_deref()
        .map(|file| PolicySource::of_file(file).load())
        .transpose()?;
    let mut entries = args.store.with_store(async |store| {
        let stored = StoredSecrets(store);
        let mut entries = stored.list().await?;
        if let Some(config) = &config {
            entries.clear();
            for binding in config.secrets.bindings() {
                entries.extend(stored.find(binding).await.ok());
            }
        }
        Ok(entries)
    })?;
    entries.sort_by_key(|entry| (entry.value.name.clone(), entry.value.set_at));
    let items = entries.iter().map(describe).collect();
    let columns = [
        "name",
        "source",
        "state",
        "set_at",
        "id",
        "policy",
        "destinations",
    ];
    io::stdout().write_all(render_list(items, &columns, args.json).as_bytes())?;
    Ok(Outcome::Yes)
}

fn describe(entry: &StoredEntry) -> Value {
    let record = &entry.value;
    let time = |time: SystemTime| humantime::format_rfc3339_seconds(time).to_string();
    json!({
        "name": record.name,
        "source": record.kind,
        "state": if record.is_expired() { "expired" } else { "set" },
        "set_at": time(record.set_at),
        "expires_at": record.expires_at.map(time),
        "id": entry.key,
        "policy": record.policy,
        "destinations": record.destinations,
    })
}

async fn refresh(args: &RefreshArgs) -> anyhow::Result<Outcome> {
    let path = format!("/v1/secrets/{}/refresh", percent_encode(&args.name));
    let mut answered = None;
    // Each project's gateway has its own secrets. One that has this name signals the others.
    for client in args.admin.clients_for_all_gateways()? {
        match client.call(Method::POST, &path, None).await {
            Err(error) if error_status(&error) == Some(StatusCode::NOT_FOUND) => {}
            response => {
                answered = Some(response?);
                break;
            }
        }
    }
    let Some(response) = answered else {
        eprintln!("the policy has no secret of that name");
        return Ok(Outcome::No);
    };
    let name = printable(&args.name);
    if response.get("error").is_some_and(Value::is_string) {
        let why = field(&response, "error");
        eprintln!("dropped the old value of `{name}`, but cannot fetch a new one: {why}");
        return Ok(Outcome::No);
    }
    println!("refreshed `{name}`; other replicas follow within a second");
    Ok(Outcome::Yes)
}
