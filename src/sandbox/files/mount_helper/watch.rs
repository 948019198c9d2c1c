//! Restores an overmount when the host replaces the file under it, as editors and git do on saving.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::io::Errno;

use super::mounts::{Mounter, fd_path};
use crate::sandbox::display_path;
use crate::sandbox::files::host_fs::RawPath;
use crate::sandbox::files::host_fs::nofollow::Folder;
use crate::sandbox::files::mount_request::Overmount;

/// A program that saves a file by deleting and recreating it does both within this time.
const ONE_SAVE: Duration = Duration::from_secs(1);

pub struct OvermountWatch {
    pub events: OwnedFd,
    /// By the watch descriptor of its folder, and its name.
    watched: HashMap<(i32, OsString), WatchedMount>,
}

struct WatchedMount {
    path: RawPath,
    folder: Folder,
    overmount: Overmount,
    state: SaveState,
}

#[derive(Clone, Copy, PartialEq)]
enum SaveState {
    Intact,
    Removed(Instant),
    /// Recreated, and its writer has not closed it yet.
    Saving,
    Saved,
    /// More happened than one save explains, so the command may have written to it.
    Doubtful,
}

impl OvermountWatch {
    pub fn new() -> anyhow::Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        Ok(Self {
            events: events.context("cannot watch files; raise fs.inotify.max_user_instances")?,
            watched: HashMap::new(),
        })
    }

    pub fn add(
        &mut self,
        mounts: &Mounter,
        path: &Path,
        overmount: Overmount,
    ) -> anyhow::Result<()> {
        let (folder, name) = match Folder::open_parent(path) {
            // Removed since it was found.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            found => found?,
        };
        let changes =
            WatchFlags::MOVE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE;
        let id = inotify::add_watch(&self.events, fd_path(&folder.0), changes)
            .context("cannot watch its folder; raise fs.inotify.max_user_watches")?;
        let watched = WatchedMount {
            path: path.into(),
            folder,
            overmount,
            state: SaveState::Intact,
        };
        if !matches!(watched.overmount, Overmount::Vital) {
            watched.mount(mounts)?;
        }
        self.watched.insert((id, name.into()), watched);
        Ok(())
    }

    /// An error says why the run cannot go on.
    pub fn restore_detached(&mut self, mounts: &Mounter) -> anyhow::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&self.events, &mut buffer);
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::INTR) => continue,
                event => event.context("cannot watch the protected files")?,
            };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                for watched in self.watched.values_mut() {
                    watched.state = SaveState::Doubtful;
                    watched.restore(mounts)?;
                }
            } else if let Some(name) = event.file_name()
                && let name = OsStr::from_bytes(name.to_bytes())
                && let Some(watched) = self.watched.get_mut(&(event.wd(), name.into()))
            {
                watched.state = watched.state.after(event.events());
                if !event.events().contains(ReadFlags::CLOSE_WRITE) {
                    watched.restore(mounts)?;
                }
            }
        }
    }

    pub fn replaced_paths(&self) -> impl Iterator<Item = RawPath> {
        (self.watched.values())
            .filter(|watched| watched.state == SaveState::Saved)
            .map(|watched| watched.path.clone())
    }
}

impl WatchedMount {
    fn restore(&self, mounts: &Mounter) -> anyhow::Result<()> {
        let name = self.path.file_name().unwrap_or_default();
        let mount_of = |name: &OsStr| {
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
            statx(&self.folder.0, name, flags, StatxFlags::MNT_ID).map(|found| found.stx_mnt_id)
        };
        let path = display_path(&self.path);
        if mount_of(name) == mount_of("".as_ref()) {
            (self.mount(mounts)).with_context(|| format!("cannot protect {path} any longer"))?;
        }
        ensure!(
            !matches!(self.overmount, Overmount::Vital),
            "{path} was replaced from outside, which lifts its protection. Check it before the \
             next run. To change it during a run, write it in place, or keep it outside the \
             command's folders"
        );
        Ok(())
    }

    fn mount(&self, mounts: &Mounter) -> io::Result<()> {
        let name = self.path.file_name().unwrap_or_default();
        match mounts.mount_over(&self.folder, name, &self.overmount) {
            // It is mounted over when it reappears.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

impl SaveState {
    fn after(self, event: ReadFlags) -> Self {
        let is = |flags: ReadFlags| event.intersects(flags);
        match self {
            Self::Doubtful => self,
            _ if is(ReadFlags::DELETE | ReadFlags::MOVED_FROM) => Self::Removed(Instant::now()),
            Self::Removed(at) if at.elapsed() > ONE_SAVE => Self::Doubtful,
            _ if is(ReadFlags::ISDIR) => Self::Doubtful,
            _ if is(ReadFlags::CREATE) => Self::Saving,
            _ if is(ReadFlags::MOVED_TO) => Self::Saved,
            Self::Saving => Self::Saved,
            Self::Intact => self,
            Self::Saved | Self::Removed(_) => Self::Doubtful,
        }
    }
}
