//! Hides the ways round the other covers: folders that could not be searched, hard links, and the
//! host's sockets.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use super::covers::Covers;
use super::nofollow::{self, Folder};
use super::orders::Cover;
use super::survey::{Finding, Kind, Survey, is_cache};
use super::view::{Mount, View};

/// Of what the command will see.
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
    for finding in found
        .iter()
        .filter(|finding| !view.granted.contains_key(&finding.path))
    {
        let is_hidden = match finding.kind {
            // The command could make it readable, and then read what we could not search.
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
                && !view.granted.contains_key(&finding.path)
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

/// A datagram socket's attempt tells, and no server learns of it. A dead one stays the command's to
/// remove.
fn is_listening(path: &Path) -> bool {
    let attempt = Folder::around(path).and_then(|(folder, name)| {
        let socket = folder.handle(name)?;
        // Its own path may be too long for an address.
        UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
    });
    !attempt.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}
