//! Which files the sandbox must not read or change, and the check that a reload keeps them safe.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::mpsc;

use crate::app::{AppOptions, PolicyValidator};
use crate::cli::acceptance::{Acceptance, PolicyExposure};
use crate::cli::flags::{DEFAULT_POLICY_FILE, GatewayFlags};
use crate::common::text::printable;
use crate::config::Config;
use crate::sandbox::files::{GatewayFiles, MountPlan};
use crate::secrets::AmbientInputs;

pub fn gateway_files(
    config: &Config,
    options: &AppOptions,
    flags: &GatewayFlags,
    log: &Path,
) -> anyhow::Result<GatewayFiles> {
    let mut files = policy_files(config);
    files.secret.insert(0, options.state_dir.clone());
    files.secret.extend(flags.private_files());
    let certificate = options.imported_ca.as_ref().map(|ca| ca.cert.clone());
    let roots = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let read_only = [log.to_owned()].into_iter().chain(certificate).chain(roots);
    files
        .read_only
        .extend(read_only.filter(|path| path.is_file()));
    // A later run in this folder would use these files, even if this run does not.
    let later = [DEFAULT_POLICY_FILE.into(), std::env::current_exe()?].into_iter();
    files
        .replaceable
        .extend(later.filter(|path: &PathBuf| path.is_file()));
    Ok(files)
}

/// Whether fetching a secret runs a program.
pub fn has_commands(config: &Config) -> bool {
    let ambient = AmbientInputs::of(&config.secrets).command_folders();
    !ambient.is_empty() || !config.secrets.command_folders().is_empty()
}

/// A secret's command runs outside the sandbox, so the sandbox must not be able to replace it.
pub fn check_commands(config: &Config, view: &MountPlan) -> anyhow::Result<()> {
    let processes = AmbientInputs::of(&config.secrets).command_folders();
    if let Some(folder) = processes.iter().find(|folder| view.can_create_in(folder)) {
        anyhow::bail!(
            "your AWS profile's `credential_process` runs outside the sandbox and would use `{}`, \
             which the sandbox can write to; keep its files and PATH out of the writable folders",
            printable(&folder.to_string_lossy())
        );
    }
    let folders = config.secrets.command_folders();
    match folders.iter().find(|folder| view.can_create_in(folder)) {
        None => Ok(()),
        Some(folder) => anyhow::bail!(
            "a `command` secret runs outside the sandbox and would use `{}`, which the sandbox can \
             write to; keep the policy, its scripts and PATH out of the writable folders",
            printable(&folder.to_string_lossy())
        ),
    }
}

/// Validates each reload. If the new policy relies on a file that the sandbox could already reach,
/// the reason is also sent to `breach`, which ends the run.
pub fn reload_validator(
    acceptance: Acceptance,
    view: Arc<MountPlan>,
    nested: bool,
    breach: mpsc::Sender<String>,
) -> PolicyValidator {
    Arc::new(move |config| {
        acceptance.check(config, |file| {
            let real = file.canonicalize().unwrap_or_else(|_| file.into());
            let is_in_writable =
                |path: &Path| path.parent().is_some_and(|dir| view.can_create_in(dir));
            match is_in_writable(file) || is_in_writable(&real) {
                true if nested => PolicyExposure::Writable,
                true => PolicyExposure::Covered,
                false => PolicyExposure::OutOfReach,
            }
        })?;
        let fits = check_commands(config, &view).and_then(|()| {
            match view.first_exposed(&policy_files(config)) {
                None => Ok(()),
                Some(path) => anyhow::bail!(
                    "the policy now names {}, which only a new run can protect",
                    printable(&path.to_string_lossy())
                ),
            }
        });
        fits.inspect_err(|why| drop(breach.try_send(why.to_string())))
    })
}

fn policy_files(config: &Config) -> GatewayFiles {
    let mut secret = config.private_files.clone();
    secret.extend(config.secrets.files().into_iter().map(PathBuf::from));
    let mut read_only = config.watched_files.clone();
    read_only.extend(config.secrets.programs());
    let ambient = AmbientInputs::of(&config.secrets);
    secret.extend(ambient.secret_files);
    let policies = config
        .files
        .iter()
        .chain(&config.outer_boundaries)
        .map(|(path, _)| path.clone());
    let replaceable = policies.chain(ambient.certificates).collect();
    GatewayFiles {
        secret,
        read_only,
        replaceable,
    }
}
