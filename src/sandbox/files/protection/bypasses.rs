//! Masks the ways around the other overmounts: folders that could not be scanned, hard links, and
//! the host's sockets.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use super::overmounts::Overmounts;
use crate::sandbox::files::host_fs::nofollow;
use crate::sandbox::files::mount_request::Overmount;
use crate::sandbox::files::plan::{Mount, MountPlan};
use crate::sandbox::files::scan::{EntryKind, FolderScan, ScannedEntry, is_cache};

/// Scans the command's folders, and keeps the results that are visible in the sandbox.
pub fn scan(plan: &MountPlan, inodes: &HashSet<u64>) -> anyhow::Result<Vec<ScannedEntry>> {
    let scan = FolderScan {
        descends_into: &|path| {
            !matches!(plan.mounts.get(path), Some(Mount::Tmpfs))
                && !plan.secret_paths.contains(path)
        },
        restores_access: false,
        inodes,
        is_cache: &|root| plan.unprotected.contains(root) && is_cache(root, &plan.working),
    };
    let mut found = scan.run(plan.scan_roots())?;
    found.retain(|finding| plan.is_visible(&finding.path));
    Ok(found)
}

pub fn protect(overmounts: &mut Overmounts, found: &[ScannedEntry]) -> anyhow::Result<()> {
    let plan = overmounts.plan;
    let is_granted = |finding: &ScannedEntry| plan.granted.contains_key(&finding.path);
    for finding in found.iter().filter(|finding| !is_granted(finding)) {
        let is_hidden = match finding.kind {
            // The command could make it readable, and then read files that were not scanned.
            EntryKind::Unreadable | EntryKind::TooDeep => {
                plan.is_writable(&finding.path) && is_owned_by_user(&finding.path)
            }
            EntryKind::Socket => is_listening(&finding.path),
            _ => false,
        };
        if is_hidden {
            let path = finding.path.clone();
            overmounts.all.insert(path, Overmount::Hidden);
        }
    }
    let linked = overmounts.hard_linked();
    if !linked.is_empty() {
        for finding in scan(plan, &linked.keys().copied().collect())? {
            if let EntryKind::HardLink(inode) = finding.kind
                && let Some(overmount) = linked.get(&inode)
                && !is_granted(&finding)
            {
                let entry = overmounts.all.entry(finding.path);
                entry.or_insert(overmount.clone());
            }
        }
    }
    Ok(())
}

fn is_owned_by_user(path: &Path) -> bool {
    nofollow::metadata(path).is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}

/// Probes with a datagram socket, which no server notices. A dead socket is not masked, so that the
/// command can remove it.
#[expect(clippy::disallowed_methods, reason = "a local probe with no data")]
fn is_listening(path: &Path) -> bool {
    let attempt = nofollow::open_path(path).and_then(|socket| {
        // Its own path may be too long for an address.
        UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
    });
    !attempt.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}
