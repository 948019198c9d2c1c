//! Ubuntu's restriction of user namespaces, and the profile that lifts it for this program.

use std::fs;
use std::os::unix::ffi::OsStrExt;

const SYSCTL: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
const PROFILE: &str = include_str!("../../../deploy/apparmor/keystile");
const USUAL_PATHS: &str = "/usr/{,local/}bin/keystile";
const FILE: &str = "/etc/apparmor.d/keystile";

/// Advice for the user, if the restriction is on.
pub fn advice() -> Option<String> {
    if fs::read_to_string(SYSCTL).ok()?.trim() != "1" {
        return None;
    }
    // `?` matches any byte, so none needs quoting for AppArmor or the shell.
    let plain = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
        true => char::from(byte),
        false => '?',
    };
    let program = std::env::current_exe().ok()?;
    let path: String = program.as_os_str().as_bytes().iter().map(plain).collect();
    let rules = (PROFILE.lines()).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let lines: String = rules.map(|line| format!(" '{}'", line.trim())).collect();
    let lines = lines.replace(USUAL_PATHS, &path);
    Some(format!(
        "bubblewrap could not make the sandbox: AppArmor withholds user namespaces on this system. \
         This command installs a profile that grants them to keystile and what it starts:\n\n  \
         printf '%s\\n'{lines} | sudo tee {FILE} && sudo apparmor_parser -r {FILE}\n"
    ))
}
