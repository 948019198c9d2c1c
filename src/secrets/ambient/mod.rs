//! What sources take from the user's environment and home, beyond what the policy names. `run`
//! keeps it from the sandbox, and `trust` shows it.

pub(super) mod aws;
pub(super) mod vault;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::spec::{AwsSpec, SecretSpecs, SourceSpec};
use aws::{AwsProfiles, ProfileSource};
use vault::VaultAccess;

/// Every user can read what is installed here, so it holds no secret.
const SYSTEM_FOLDERS: &[&str] = &["/bin", "/gnu", "/nix", "/sbin", "/snap", "/usr"];

#[derive(Default)]
pub struct AmbientInputs {
    /// Files and folders that hold credentials, or decide where they come from.
    pub secret_files: Vec<PathBuf>,
    /// Certificate files and folders.
    pub certificates: Vec<PathBuf>,
    /// The words of each `credential_process`. Its arguments may hold a secret.
    commands: Vec<Vec<String>>,
}

impl AmbientInputs {
    /// Reads nothing unless a secret uses Vault or the AWS chain.
    pub fn of(specs: &SecretSpecs) -> Self {
        let mut inputs = Self::default();
        let sources = || specs.secrets.values().map(|spec| &spec.source);
        for source in sources() {
            match source {
                SourceSpec::Aws(aws) if aws.uses_chain() => inputs.add_aws(aws),
                _ => {}
            }
        }
        if sources().any(|source| matches!(source, SourceSpec::Vault(_))) {
            let vault = VaultAccess::of(&specs.vault);
            let secret = [vault.home_token, vault.client_key].into_iter();
            inputs.secret_files.extend(secret.flatten());
            let certificates = [vault.ca_file, vault.ca_folder, vault.client_cert].into_iter();
            inputs.certificates.extend(certificates.flatten());
        }
        for paths in [&mut inputs.secret_files, &mut inputs.certificates] {
            paths.retain(|path| path != Path::new("/dev/null"));
            paths.sort();
            paths.dedup();
        }
        inputs
    }

    /// The program of each `credential_process`.
    pub fn programs(&self) -> impl Iterator<Item = &String> {
        self.commands.iter().filter_map(|words| words.first())
    }

    /// The folders whose contents decide what a `credential_process` does.
    pub fn command_folders(&self) -> Vec<PathBuf> {
        if self.commands.is_empty() {
            return Vec::new();
        }
        let named = self.commands.iter().flat_map(|words| paths_in(words));
        let real = named.flat_map(|path| [path.canonicalize().ok(), Some(path)]);
        let folders = real.flatten().filter_map(|path| match path.is_dir() {
            true => Some(path),
            false => Some(path.parent()?.into()),
        });
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        folders.chain(std::env::split_paths(&search_path)).collect()
    }

    fn add_aws(&mut self, spec: &AwsSpec) {
        self.secret_files.extend(aws::secret_files());
        self.certificates.extend(spec.sts.ca_file.clone());
        // Files that cannot be read name nothing, and the fetch says what is wrong with them.
        let Ok(profiles) = AwsProfiles::read(spec.profile.as_deref()) else {
            return;
        };
        self.certificates.extend(profiles.ca_bundle());
        match profiles.source() {
            Some((_, ProfileSource::WebIdentity(file))) => {
                self.secret_files.extend(std::path::absolute(file));
            }
            Some((_, ProfileSource::Process(command))) => {
                let words = shlex::split(command).unwrap_or_default();
                let private = paths_in(&words).filter(|path| may_hold_secret(path));
                self.secret_files.extend(private);
                self.commands.push(words);
            }
            _ => {}
        }
    }
}

/// A variable's value, unless it is blank.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The files that a command line may name: its program on PATH, and each absolute path in it, also
/// inside an argument such as `--config=/x` or the script of `sh -c`.
fn paths_in(words: &[String]) -> impl Iterator<Item = PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&search_path).filter_map(|folder| {
        let program = words.first()?;
        Some(folder.join(program))
    });
    let program = candidates.find(|path| path.is_file());
    let is_separator = |c: char| c.is_whitespace() || "=;&|<>()'\"".contains(c);
    let pieces = words.iter().flat_map(move |word| word.split(is_separator));
    let named = pieces.chain(words.iter().map(String::as_str));
    (named.map(PathBuf::from).chain(program)).filter(|path| path.is_absolute())
}

/// True for a user's own script or data file. The agent may need the AWS CLI itself.
fn may_hold_secret(path: &Path) -> bool {
    let is_installed = |real: PathBuf| SYSTEM_FOLDERS.iter().any(|it| real.starts_with(it));
    let is_binary = || {
        let mut magic = [0; 4];
        let read = File::open(path).and_then(|mut file| file.read_exact(&mut magic));
        read.is_ok() && &magic == b"\x7fELF"
    };
    path.is_file()
        && !path.ends_with("aws")
        && !path.canonicalize().is_ok_and(is_installed)
        && !is_binary()
}
