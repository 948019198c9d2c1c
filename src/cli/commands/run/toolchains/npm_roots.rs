//! npm's own CA file. npm parses it anew for each connection, and with the system's roots in it
//! that adds half a second to an install. The gateway signs all that it intercepts, so they are
//! left out until the policy has a tunnel.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use parking_lot::Mutex;

use crate::net::tls;
use crate::policy::Policy;
use crate::sandbox::RUNTIME_DIR;

pub const FILE: &str = "npm-ca.pem";

pub struct NpmRoots {
    /// On the host.
    file: PathBuf,
    /// Until it has been added.
    bundle: Mutex<Option<PathBuf>>,
}

impl NpmRoots {
    /// Call it once the CA is open. The root above an imported CA may be among the system's.
    pub fn create(file: PathBuf, state_dir: &Path, is_imported: bool) -> anyhow::Result<Self> {
        let bundle = Mutex::new(Some(state_dir.join(tls::BUNDLE_FILE)));
        let roots = Self { file, bundle };
        match is_imported {
            true => roots.add_bundle()?,
            false => roots.append(&state_dir.join(tls::CA_FILE))?,
        }
        Ok(roots)
    }

    /// Call it with each policy before that takes effect.
    pub fn update(&self, policy: &Policy) -> anyhow::Result<()> {
        match policy.services().iter().any(|service| service.tunnel) {
            true => self.add_bundle(),
            false => Ok(()),
        }
    }

    fn add_bundle(&self) -> anyhow::Result<()> {
        let mut bundle = self.bundle.lock();
        bundle.iter().try_for_each(|bundle| self.append(bundle))?;
        *bundle = None;
        Ok(())
    }

    /// The sandbox's mount is of this inode, and npm may be reading it.
    fn append(&self, source: &Path) -> anyhow::Result<()> {
        let append = |roots: Vec<u8>| {
            File::options()
                .append(true)
                .open(&self.file)?
                .write_all(&roots)
        };
        (fs::read(source).and_then(append)).context("cannot write npm's CA file")
    }
}

pub fn variable() -> (String, String) {
    ("NPM_CONFIG_CAFILE".into(), format!("{RUNTIME_DIR}/{FILE}"))
}
