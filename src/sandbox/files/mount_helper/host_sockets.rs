//! Masks the host's Unix sockets in the folders that the sandbox sees. A read-only mount does not
//! stop a connection.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{AtFlags, fstat, statat};

use super::mounts::Mounter;
use crate::sandbox::files::host_fs::nofollow::Folder;
use crate::sandbox::files::host_fs::{RawPath, resolve};
use crate::sandbox::files::mount_request::Overmount;

pub struct HostSockets {
    table: File,
    host_root: File,
    /// Each socket's inode number and name, from the last reading of the table.
    seen: HashSet<Vec<u8>>,
    pub given: Vec<RawPath>,
}

impl HostSockets {
    /// Call it before this process enters the sandbox's mount namespace.
    pub fn open() -> anyhow::Result<Self> {
        Ok(Self {
            table: File::open("/proc/net/unix").context("cannot list the host's sockets")?,
            host_root: File::open("/")?,
            seen: HashSet::new(),
            given: Vec::new(),
        })
    }

    /// A socket may have been renamed since it was bound, so its whole folder is searched.
    pub fn mask_new(&mut self, mounts: &Mounter) -> anyhow::Result<()> {
        let mut table = Vec::new();
        self.table.rewind()?;
        self.table.read_to_end(&mut table)?;
        let named = table.split(|&byte| byte == b'\n').filter_map(|line| {
            let name = memchr::memmem::find(line, b" /")?;
            let inode = memchr::memrchr(b' ', line.get(..name)?)?;
            Some((line.get(inode..)?, line.get(name + 1..)?))
        });
        let named: Vec<_> = named.collect();
        let folders: HashSet<PathBuf> = (named.iter())
            .filter(|(socket, _)| !self.seen.contains(*socket))
            .filter_map(|(_, name)| resolve(Path::new(OsStr::from_bytes(name)).parent()?).ok())
            .map(|folder| folder.real)
            .collect();
        self.seen = named.iter().map(|(socket, _)| socket.to_vec()).collect();
        for path in folders {
            (self.mask_in(&path, mounts)).context("cannot hide a socket of the host's")?;
        }
        Ok(())
    }

    fn mask_in(&self, path: &Path, mounts: &Mounter) -> io::Result<()> {
        let Ok(folder) = Folder::open(path) else {
            return Ok(());
        };
        let inside = fstat(&folder.0)?;
        let relative = path.strip_prefix("/").unwrap_or(path);
        let is_the_hosts = statat(&self.host_root, relative, AtFlags::empty())
            .is_ok_and(|host| (host.st_dev, host.st_ino) == (inside.st_dev, inside.st_ino));
        if !is_the_hosts {
            return Ok(());
        }
        for entry in folder.entries().unwrap_or_default() {
            let is_socket =
                (folder.metadata(&entry.name)).is_ok_and(|it| it.file_type().is_socket());
            if is_socket && !self.given.contains(&path.join(&entry.name).into()) {
                match mounts.mount_over(&folder, &entry.name, &Overmount::Hidden) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    other => other?,
                }
            }
        }
        Ok(())
    }
}
