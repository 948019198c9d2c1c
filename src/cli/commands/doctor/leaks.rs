//! Looks for secrets and privileged sockets that the sandbox can reach.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use rustix::fs::{Access, access};

use super::CheckResult;
use super::CheckStatus::{Fail, Pass, Untested};
use super::secret_patterns::{in_text, in_variable};
use crate::common::text_file;

const MAX_FILE: u64 = 1024 * 1024;

const HOME_FILES: &[&str] = &[
    ".aws/credentials",
    ".cache/huggingface/token",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/gcloud/application_default_credentials.json",
    ".config/gh/hosts.yml",
    ".config/pip/pip.conf",
    ".docker/config.json",
    ".git-credentials",
    ".gitconfig",
    ".kube/config",
    ".local/state/keystile/admin-token",
    ".local/state/keystile/ca-key.pem",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".ssh/id_ecdsa",
    ".ssh/id_ed25519",
    ".ssh/id_rsa",
    ".vault-token",
];

const OTHER_FILES: &[&str] = &[
    ".env",
    ".env.local",
    ".git/config",
    ".npmrc",
    "/var/run/secrets/kubernetes.io/serviceaccount/token",
];

const SOCKETS: &[&str] = &[
    "/var/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/run/dbus/system_bus_socket",
    "/tmp/.X11-unix/X0",
];

pub fn check(ignored: &[String]) -> Vec<CheckResult> {
    let mut checks = environment(ignored);
    checks.extend(processes(ignored));
    checks.extend(files(ignored));
    checks.extend(sockets(ignored));
    checks
}

fn environment(ignored: &[String]) -> Vec<CheckResult> {
    let found = std::env::vars_os().filter_map(|(name, value)| {
        describe_secret(&name.to_string_lossy(), &value.to_string_lossy(), ignored)
    });
    report("environment", found, "no variable looks like a secret")
}

/// The environment of a gateway or supervisor is readable if it shares the PID namespace and user.
fn processes(ignored: &[String]) -> Vec<CheckResult> {
    let Ok(entries) = fs::read_dir("/proc") else {
        return vec![Untested.for_check("processes", "there is no /proc to search")];
    };
    let pids = (entries.flatten()).filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
    for pid in pids.filter(|&pid: &u32| pid != std::process::id()) {
        let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        for variable in String::from_utf8_lossy(&variables).split('\0') {
            if let Some((name, value)) = variable.split_once('=')
                && let Some(what) = describe_secret(name, value, ignored)
                && seen.insert(name.to_owned())
            {
                found.push(format!("in process {pid}, {what}"));
            }
        }
    }
    report("processes", found, "no other process shows a secret")
}

fn describe_secret(name: &str, value: &str, ignored: &[String]) -> Option<String> {
    let kind = in_variable(name, value).filter(|_| ignored.iter().all(|other| other != name))?;
    Some(format!("{name} holds what looks like {kind}"))
}

fn files(ignored: &[String]) -> Vec<CheckResult> {
    let home = dirs::home_dir();
    let in_home = (home.iter()).flat_map(|home| HOME_FILES.iter().map(|name| home.join(name)));
    // A sandbox may be given the CA's certificate, but never the key that is kept beside it.
    let bundle = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let beside = |name| Some(bundle.as_ref()?.with_file_name(name));
    let mounted = fs::read_dir("/run/secrets").into_iter().flatten().flatten();
    let paths = (in_home.chain(OTHER_FILES.iter().map(PathBuf::from)))
        .chain(["ca-key.pem", "admin-token"].into_iter().filter_map(beside))
        .chain(mounted.map(|entry| entry.path()));

    let mut checks = Vec::new();
    let mut found = Vec::new();
    for path in not_ignored(paths, ignored).filter(|path| path.is_file()) {
        let name = path.display();
        match text_file::read(&path, MAX_FILE) {
            Ok(text) => found
                .extend(in_text(&text).map(|kind| format!("{name} holds what looks like {kind}"))),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {}
            Err(error) => checks.push(Untested.for_check("files", format!("{name}: {error}"))),
        }
    }
    checks.extend(report("files", found, "no secret in the usual files"));
    checks
}

/// Checks permissions only, and connects to no socket.
fn sockets(ignored: &[String]) -> Vec<CheckResult> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let runtime = variable("XDG_RUNTIME_DIR");
    let of_user = (runtime.iter())
        .flat_map(|folder| ["bus", "docker.sock", "podman/podman.sock"].map(|s| folder.join(s)));
    let paths = (SOCKETS.iter().map(PathBuf::from))
        .chain(of_user)
        .chain(variable("SSH_AUTH_SOCK"));
    let found = not_ignored(paths, ignored)
        .filter(|path| fs::metadata(path).is_ok_and(|kind| kind.file_type().is_socket()))
        .filter(|path| access(path, Access::WRITE_OK).is_ok())
        .map(|path| format!("{} is open to the sandbox", path.display()));
    let clean = "no usual socket of a container engine, SSH agent or desktop";
    report("sockets", found, clean)
}

fn not_ignored(
    paths: impl Iterator<Item = PathBuf>,
    ignored: &[String],
) -> impl Iterator<Item = PathBuf> {
    let absolute = |path: PathBuf| std::path::absolute(path).ok();
    let mut paths: BTreeSet<_> = paths.filter_map(absolute).collect();
    for path in ignored.iter().map(PathBuf::from).filter_map(absolute) {
        paths.remove(&path);
    }
    paths.into_iter()
}

fn report(
    check: &'static str,
    found: impl IntoIterator<Item = String>,
    clean: &str,
) -> Vec<CheckResult> {
    let fail = |what| Fail.for_check(check, what);
    let failures: Vec<_> = found.into_iter().map(fail).collect();
    match failures.is_empty() {
        true => vec![Pass.for_check(check, clean)],
        false => failures,
    }
}
