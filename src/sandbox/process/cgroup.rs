//! A cgroup that caps the memory of the whole sandbox.
//!
//! It has two levels. The limit is set on the parent and the processes are in the child, so that a
//! nested sandbox, which can mount its own cgroup, still cannot change the limit.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const MOUNT: &str = "/sys/fs/cgroup";
const CHILD_CGROUP: &str = "sandbox";

/// Removes the cgroup once its input closes, so also after `kill -9`. It retries while processes
/// die.
const REMOVE_SCRIPT: &str = r#"read -r _; n=0
while [ -d "$0" ] && ! find "$0" -depth -type d -delete && [ $((n += 1)) -lt 600 ]; do sleep 0.1; done"#;

pub struct Cgroup {
    folder: PathBuf,
    /// The file that counts `oom_kill`.
    events: PathBuf,
    remover: Child,
}

/// Where a new cgroup can have the memory controller.
#[derive(Debug, PartialEq)]
enum CgroupLocation {
    Version1(PathBuf),
    /// In version 2 a cgroup with processes cannot pass a controller down, unless it is the root.
    /// So the new one is usually a sibling of `own`.
    Version2 {
        parent: PathBuf,
        own: PathBuf,
    },
}

impl Cgroup {
    pub fn create(bytes: u64) -> io::Result<Self> {
        let listing = fs::read_to_string("/proc/self/cgroup")?;
        let location =
            CgroupLocation::find(Path::new(MOUNT), &listing).ok_or(io::ErrorKind::NotFound)?;
        let name = format!("keystile-{:016x}", fastrand::u64(..));
        let (folder, events) = match &location {
            CgroupLocation::Version1(own) => {
                (own.join(name), format!("{CHILD_CGROUP}/memory.oom_control"))
            }
            CgroupLocation::Version2 { parent, .. } => (parent.join(name), "memory.events".into()),
        };
        let remover = Command::new("/bin/sh")
            .args(["-c", REMOVE_SCRIPT])
            .arg(&folder)
            .process_group(0)
            .env_clear()
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let cgroup = Self {
            remover,
            events: folder.join(events),
            folder,
        };
        fs::create_dir(&cgroup.folder)?;
        location.limit(&cgroup.folder, bytes)?;
        fs::create_dir(cgroup.folder.join(CHILD_CGROUP))?;
        Ok(cgroup)
    }

    /// Opens `cgroup.procs`. A process joins the cgroup by writing `0` to it.
    pub(super) fn open_procs(&self) -> io::Result<File> {
        let path = self.folder.join(CHILD_CGROUP).join("cgroup.procs");
        File::options().write(true).open(path)
    }

    pub(super) fn oom_kills(&self) -> u64 {
        let events = fs::read_to_string(&self.events).unwrap_or_default();
        let mut lines = events.lines();
        (lines.find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())).unwrap_or(0)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // `wait` closes the remover's input first, which sets it off.
        let _ = self.remover.wait();
    }
}

impl CgroupLocation {
    /// `listing` is /proc/self/cgroup.
    fn find(mount: &Path, listing: &str) -> Option<Self> {
        let path_after = |marker| Some(listing.split_once(marker)?.1.lines().next().unwrap_or(""));
        if let Some(path) = path_after(":memory:/") {
            return Some(Self::Version1(mount.join("memory").join(path)));
        }
        let own = mount.join(path_after("0::/")?);
        let parent = own.ancestors().take(2).find(|folder| {
            let controllers = fs::read_to_string(folder.join("cgroup.subtree_control"));
            controllers.is_ok_and(|list| list.split_whitespace().any(|name| name == "memory"))
        })?;
        Some(Self::Version2 {
            parent: parent.to_owned(),
            own,
        })
    }

    fn limit(&self, folder: &Path, bytes: u64) -> io::Result<()> {
        let set = |name, value: &str| fs::write(folder.join(name), value);
        // Not every kernel counts swap, and not every controller is on.
        let set_if_there = |name, value: &str| match folder.join(name).exists() {
            true => set(name, value),
            false => Ok(()),
        };
        let Self::Version2 { own, .. } = self else {
            set("memory.limit_in_bytes", &bytes.to_string())?;
            return set_if_there("memory.memsw.limit_in_bytes", &bytes.to_string());
        };
        // The command must not escape the limits of the cgroup that it leaves.
        let inherited = |name| fs::read_to_string(own.join(name)).ok();
        for name in ["cpu.max", "pids.max", "memory.high"] {
            inherited(name).map_or(Ok(()), |value| set_if_there(name, &value))?;
        }
        let ceiling = inherited("memory.max").and_then(|text| text.trim().parse().ok());
        let bytes = bytes.min(ceiling.unwrap_or(u64::MAX));
        set("memory.max", &bytes.to_string())?;
        set_if_there("memory.swap.max", "0")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_version_2_the_new_cgroup_is_a_sibling_that_keeps_the_limits() {
        let mount = tempfile::tempdir().unwrap();
        let parent = mount.path().join("app.slice");
        let (own, new) = (parent.join("term.scope"), parent.join("new"));
        let write = |folder: &Path, name, text| {
            fs::create_dir_all(folder).unwrap();
            fs::write(folder.join(name), text).unwrap();
        };
        let find = || CgroupLocation::find(mount.path(), "0::/app.slice/term.scope\n");
        write(mount.path(), "cgroup.subtree_control", "memory pids\n");
        write(&parent, "cgroup.subtree_control", "pids\n");
        assert_eq!(find(), None);

        write(&parent, "cgroup.subtree_control", "memory pids\n");
        write(&own, "memory.max", "500\n");
        write(&own, "pids.max", "70\n");
        write(&new, "pids.max", "max\n");
        let location = find().unwrap();
        assert_eq!(location, CgroupLocation::Version2 { parent, own });
        let read = |name| fs::read_to_string(new.join(name)).unwrap();
        for (asked, set) in [(400, "400"), (600, "500")] {
            location.limit(&new, asked).unwrap();
            assert_eq!([read("memory.max"), read("pids.max")], [set, "70\n"]);
        }
    }
}
