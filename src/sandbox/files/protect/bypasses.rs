//! Masks the ways around the other overmounts: folders that could not be scanned, hard links, and
//! the host's sockets.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use super::overmounts::Covers;
use crate::sandbox::files::host_fs::nofollow;
use crate::sandbox::files::mount_request::Cover;
use crate::sandbox::files::plan::{Mount, View};
use crate::sandbox::files::scan::{Finding, Kind, Survey, is_cache};

/// Scans the command's folders, and keeps the results that are visible in the sandbox.
pub fn survey(view: &View, inodes: &HashSet<u64>) -> anyhow::Result<Vec<Finding>> {
    let survey = Survey {
        enters: &|path| {
            !matches!(view.mounts.get(path), Some(Mount::Scratch)) && !view.concealed.contains(path)
        },
        unlocks: false,
        inodes,
        is_cache: &|root| view.opened.contains(root) && is_cache(root, &view.working),
    };
    let mut found = survey.of(view.surveyed())?;
    found.retain(|finding| view.shows(&finding.path));
    Ok(found)
}

pub fn cover(covers: &mut Covers, found: &[Finding]) -> anyhow::Result<()> {
    let view = covers.view;
    let is_granted = |finding: &Finding| view.granted.contains_key(&finding.path);
    for finding in found.iter().filter(|finding| !is_granted(finding)) {
        let is_hidden = match finding.kind {
            // The command could make it readable, and then read files that were not scanned.
            Kind::Unreadable | Kind::TooDeep => {
                view.lets_write(&finding.path) && is_mine(&finding.path)
            }
            Kind::Socket => is_listening(&finding.path),
            _ => false,
        };
        if is_hidden {
            covers.all.insert(finding.path.clone(), Cover::Hidden);
        }
    }
    let linked = covers.hard_linked();
    if !linked.is_empty() {
        for finding in survey(view, &linked.keys().copied().collect())? {
            if let Kind::HardLink(inode) = finding.kind
                && let Some(cover) = linked.get(&inode)
                && !is_granted(&finding)
            {
                covers.all.entry(finding.path).or_insert(cover.clone());
            }
        }
    }
    Ok(())
}

fn is_mine(path: &Path) -> bool {
    nofollow::metadata(path).is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}

/// Probes with a datagram socket, which no server notices. A dead socket is not masked, so that the
/// command can remove it.
fn is_listening(path: &Path) -> bool {
    let attempt = nofollow::open_path(path).and_then(|socket| {
        // Its own path may be too long for an address.
        UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
    });
    !attempt.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}
