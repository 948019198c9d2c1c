//! What the policy and the flags mean for the jail.

use std::path::{Path, PathBuf};

use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::app::Options;
use crate::cli::gateway_flags::GatewayFlags;
use crate::config::{Config, Source};
use crate::jail::files::{Guarded, View};
use crate::text::printable;

pub fn guarded(
    config: &Config,
    options: &Options,
    flags: &GatewayFlags,
    log: &Path,
) -> anyhow::Result<Guarded> {
    let Guarded {
        mut secret,
        mut fixed,
    } = named_by(config);
    secret.insert(0, options.state_dir.clone());
    secret.extend(flags.private_files());
    let others = [
        log.to_owned(),
        // A later run in this folder would read these, whatever this one does.
        PathBuf::from("keystile.yaml"),
        std::env::current_exe()?,
    ];
    let certificate = options.imported_ca.as_ref().map(|ca| ca.cert.clone());
    let roots = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let others = others.into_iter().chain(certificate).chain(roots);
    fixed.extend(others.filter(|path| path.is_file()));
    Ok(Guarded { secret, fixed })
}

/// A secret's command runs outside the jail, so the sandbox must have no say in what that is.
pub fn check_commands(config: &Config, view: &View) -> anyhow::Result<()> {
    let folders = config.secrets.command_folders();
    match folders.iter().find(|folder| view.can_plant_in(folder)) {
        None => Ok(()),
        Some(folder) => anyhow::bail!(
            "a `command` secret runs outside the sandbox and would use `{}`, which the sandbox can \
             write to; keep the policy, its scripts and PATH out of the writable folders",
            printable(&folder.to_string_lossy())
        ),
    }
}

/// Ends, with the reason, once a reloaded policy names a file that the jail leaves open.
pub async fn outgrown(view: &View, source: Source, reloaded: &Notify) -> String {
    loop {
        reloaded.notified().await;
        let source = source.clone();
        let Ok(Ok(config)) = spawn_blocking(move || source.load()).await else {
            continue;
        };
        if let Err(why) = check_commands(&config, view) {
            return why.to_string();
        }
        if let Some(path) = view.exposed(&named_by(&config)) {
            return format!(
                "the policy now names {}, which only a new run can protect",
                printable(&path.to_string_lossy())
            );
        }
    }
}

fn named_by(config: &Config) -> Guarded {
    let mut secret = config.private_files.clone();
    secret.extend(config.secrets.files().into_iter().map(PathBuf::from));
    let mut fixed = config.watched_files.clone();
    fixed.extend(config.files.iter().map(|(path, _)| path.clone()));
    fixed.extend(config.secrets.programs());
    Guarded { secret, fixed }
}
