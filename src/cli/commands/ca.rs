//! `keystile ca`: makes, shows and rotates the interception CA.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::cli::Outcome;
use crate::cli::flags::{CaFlags, StateFlags};
use crate::common::text::printable;
use crate::net::tls::{self, CaSummary};

/// Manage the CA that signs the certificates which sandboxes see
#[derive(clap::Args)]
pub struct CaArgs {
    #[command(subcommand)]
    action: CaCommand,
    #[command(flatten)]
    state: StateFlags,
    /// Print the report as JSON
    #[arg(long, env = "KEYSTILE_JSON", global = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

#[derive(clap::Subcommand)]
enum CaCommand {
    /// Make the CA unless there is one, or check an imported one, and write the bundles
    Init(CaFlags),
    /// Show the certificates that sandboxes are told to trust
    Show(CaFlags),
    /// Add a new CA, which is trusted at once and signs after an overlap
    ///
    /// A running gateway follows without a restart. Give every sandbox the new bundle before the
    /// overlap ends. To rotate an imported CA, replace its files instead.
    Rotate {
        /// How long the old CA goes on signing; 0s drops it at once, as after a leak
        #[arg(long, env = "KEYSTILE_OVERLAP", value_name = "DURATION")]
        #[arg(default_value = "24h")]
        #[arg(value_parser = humantime::parse_duration)]
        overlap: Duration,
    },
}

pub fn run(args: CaArgs) -> anyhow::Result<Outcome> {
    let dir = args.state.dir()?;
    let imported = match args.action {
        CaCommand::Init(ca) => {
            tls::init(&dir, ca.imported().as_ref())?;
            ca.imported()
        }
        CaCommand::Show(ca) => ca.imported(),
        CaCommand::Rotate { overlap } => {
            tls::rotate(&dir, overlap, SystemTime::now())?;
            None
        }
    };
    let certificates = tls::describe(&dir, imported.as_ref(), SystemTime::now())?;
    if args.json {
        writeln!(io::stdout(), "{:#}", as_json(&dir, &certificates))?;
    } else {
        write_text(&mut io::stdout(), &dir, &certificates)?;
    }
    Ok(Outcome::Yes)
}

fn as_json(dir: &Path, certificates: &[CaSummary]) -> serde_json::Value {
    let certificates = certificates.iter().map(|ca| {
        json!({
            "subject": ca.subject,
            "sha256": ca.sha256,
            "status": ca.status,
            "expires_at": date(ca.expires),
            "signs_from": ca.signs_from.map(date),
            "trusted_until": ca.trusted_until.map(date),
        })
    });
    json!({
        "ca_file": dir.join(tls::CA_FILE).to_string_lossy(),
        "bundle_file": dir.join(tls::BUNDLE_FILE).to_string_lossy(),
        "java_store_file": dir.join(tls::JAVA_STORE_FILE).to_string_lossy(),
        "certificates": certificates.collect::<Vec<_>>(),
    })
}

fn write_text(out: &mut impl Write, dir: &Path, certificates: &[CaSummary]) -> io::Result<()> {
    for ca in certificates {
        writeln!(out, "{} ({})", printable(&ca.subject), ca.status)?;
        writeln!(out, "  SHA-256        {}", ca.sha256)?;
        for (label, time) in [
            ("signs from", ca.signs_from),
            ("trusted until", ca.trusted_until),
            ("expires", Some(ca.expires)),
        ] {
            if let Some(time) = time {
                writeln!(out, "  {label:15}{}", date(time))?;
            }
        }
        writeln!(out)?;
    }
    for (label, name) in [
        ("Certificate", tls::CA_FILE),
        ("With system roots", tls::BUNDLE_FILE),
        ("For Java", tls::JAVA_STORE_FILE),
    ] {
        let path = printable(&dir.join(name).to_string_lossy());
        writeln!(out, "{label:19}{path}")?;
    }
    Ok(())
}

fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
