//! `keystile login` and `keystile logout`: OAuth logins whose tokens stay with the gateway.

use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::builder::BoolishValueParser;

use crate::cli::Outcome;
use crate::cli::flags::{NetworkFlags, PolicyFlags, parse_positive_duration};
use crate::cli::stored_secrets::{Removal, StoreFlags, announce_destinations, find_binding};
use crate::common::text::{printable, truncate};
use crate::secrets::{
    LoginPrompt, LoginRefused, SignIn, SourceSpec, StoredKind, StoredSecrets, fetch_value,
};

/// The most of a server's text that is shown.
const MAX_MESSAGE: usize = 2000;

/// Sign in for a `login` secret, by browser or device code
///
/// The tokens are kept encrypted in the store, where gateways refresh them. Exits with 1 if the
/// login is refused or abandoned.
#[derive(clap::Args)]
pub struct LoginArgs {
    /// The secret's name in the policy
    name: String,
    /// Sign in with a code on any device, as from a machine with no browser
    #[arg(long, env = "KEYSTILE_LOGIN_DEVICE", value_parser = BoolishValueParser::new())]
    device: bool,
    /// Only print the URL
    #[arg(long, env = "KEYSTILE_NO_BROWSER", value_parser = BoolishValueParser::new())]
    no_browser: bool,
    /// How long to wait for you to sign in
    #[arg(
        long,
        env = "KEYSTILE_LOGIN_TIMEOUT",
        value_name = "D",
        default_value = "10m"
    )]
    #[arg(value_parser = parse_positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    network: NetworkFlags,
}

/// Remove a login, and revoke it if its server can
///
/// Exits with 1 if there is no login, or if it was removed but its revocation failed.
#[derive(clap::Args)]
pub struct LogoutArgs {
    #[command(flatten)]
    removal: Removal,
}

pub fn run(args: LoginArgs) -> anyhow::Result<Outcome> {
    let config = args.policy.source().load()?;
    let binding = find_binding(&config, &args.name, &[StoredKind::Login])?;
    let source = (config.secrets.secrets.get(&binding.name)).map(|spec| &spec.source);
    let Some(SourceSpec::Login(spec)) = source else {
        bail!("`{}` is not a `login` secret", binding.name);
    };
    args.policy.require_acceptance(&config, &args.store.state)?;
    announce_destinations(binding)?;
    let dialer = args.network.dialer()?;
    let outcome = args.store.with_store(async |store| {
        let stored = StoredSecrets(store);
        stored.ensure_writable(binding).await?;
        let (specs, policy) = (&config.secrets, &config.policy);
        let sign_in = SignIn {
            spec,
            client_secret: match &spec.client_secret {
                Some(name) => Some(fetch_value(name, specs, policy, &dialer, store).await?),
                None => None,
            },
            dialer: &dialer,
            by_device: args.device,
            timeout: args.timeout,
            prompt: if args.no_browser { show } else { show_and_open },
        };
        let issued = tokio::select! {
            issued = sign_in.run() => issued,
            _ = tokio::signal::ctrl_c() => Err(LoginRefused("it was interrupted".into()).into()),
        };
        let issued = match issued {
            Ok(issued) => issued,
            Err(error) => return report_failure(&error),
        };
        issued.save(stored, binding).await?;
        println!("Signed in for `{}`.", binding.name);
        if let Some(end) = issued.expires_at {
            let end = humantime::format_rfc3339_seconds(end);
            println!("The server gave no refresh token, so the login ends at {end}.");
        }
        Ok(Outcome::Yes)
    })?;
    args.store.wait_for_gateways();
    Ok(outcome)
}

pub fn logout(args: LogoutArgs) -> anyhow::Result<Outcome> {
    args.removal.run(&[StoredKind::Login])
}

fn report_failure(error: &anyhow::Error) -> anyhow::Result<Outcome> {
    let why = printable(truncate(&format!("{error:#}"), MAX_MESSAGE));
    let message = format!("not signed in, and nothing was stored: {why}");
    if !error.is::<LoginRefused>() {
        return Err(anyhow!(message));
    }
    eprintln!("{message}");
    Ok(Outcome::No)
}

fn show(prompt: LoginPrompt) {
    match prompt {
        LoginPrompt::Open(url) => {
            eprintln!("Sign in at:\n\n  {}\n", printable(url.as_str()));
            eprintln!("Waiting for a browser on this machine. From elsewhere, use --device.");
        }
        LoginPrompt::EnterCode(url, code) => {
            eprintln!("On any device, open:\n\n  {}\n", printable(url.as_str()));
            eprintln!("and enter the code {}", printable(truncate(code, 100)));
        }
    }
}

/// The launcher would pass any other scheme to whichever program claims it. If it fails, the user
/// still has the printed URL.
fn show_and_open(prompt: LoginPrompt) {
    if let LoginPrompt::Open(url) = &prompt
        && url.scheme() == "https"
    {
        let _ = open::that_detached(url.as_str());
    }
    show(prompt);
}
