//! The running gateway's CA: it caches the certificates that `signer` issues, and
//! follows changes to the CA's files.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use moka::sync::Cache;
use rcgen::KeyPair;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SigningKey};

use super::signer::{DAY, SigningCa};
use super::state_dir::{self, CA_FILE, KEY_FILE, LockedStateDir};
use crate::net::tls::{TlsError, TrustRoots, pem};

const CACHED_LEAVES: u64 = 1024;
/// Well within a leaf's life, for clients whose clock is ahead.
const REMINT_AFTER: Duration = DAY;

/// The files of a CA that the operator supplies.
#[derive(Clone)]
pub struct ImportedCa {
    /// A root, or an intermediate with its chain.
    pub cert: PathBuf,
    pub key: PathBuf,
}

pub struct CertificateAuthority {
    state_dir: PathBuf,
    imported: Option<ImportedCa>,
    /// Made at first use, so that the start does not wait for the random generator's seeding.
    leaf_key: OnceLock<LeafKey>,
    origin_roots: TrustRoots,
    current: ArcSwap<ActiveCa>,
}

/// One key for all leaves. It never leaves memory.
struct LeafKey {
    pair: KeyPair,
    handshake: Arc<dyn SigningKey>,
}

/// Replaced whole, so that no leaf outlives its signer in the cache.
struct ActiveCa {
    material: CaMaterial,
    signer: SigningCa,
    /// Set once the signer has passed its self-test. It mints nothing before.
    tested: OnceLock<()>,
    leaves: Cache<String, CachedLeaf>,
}

/// The content of the CA's files at one moment, not yet validated.
#[derive(PartialEq)]
struct CaMaterial {
    /// The signer's certificate, with any chain.
    certificates: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    /// For a generated CA, the signer with its predecessors and successors.
    generations: Option<Vec<CertificateDer<'static>>>,
}

#[derive(Clone)]
struct CachedLeaf {
    minted: SystemTime,
    key: Arc<CertifiedKey>,
}

impl CertificateAuthority {
    /// Loads and checks the imported CA, or else the generated one, which is created on first use.
    /// Then writes the trust bundles to the state directory.
    pub fn open(state_dir: &Path, imported: Option<&ImportedCa>) -> Result<Self, TlsError> {
        Self::open_at(state_dir, imported, SystemTime::now)
    }

    /// A certificate for a host name or an IP literal.
    pub fn leaf(&self, host: &str) -> Result<Arc<CertifiedKey>, TlsError> {
        self.leaf_at(host, SystemTime::now())
    }

    pub fn has_leaf(&self, host: &str) -> bool {
        self.current.load().leaves.contains_key(host)
    }

    /// Picks up a rotation, the end of an overlap, or replaced files, and returns whether the
    /// signer changed. On an error the last good CA stays in use. This does blocking I/O.
    pub fn refresh(&self) -> Result<bool, TlsError> {
        self.refresh_at(SystemTime::now)
    }

    /// When the signer, or a certificate above it, expires.
    pub fn expires(&self) -> SystemTime {
        self.current.load().signer.expires()
    }

    #[cfg(test)]
    pub fn certificates(&self) -> Vec<CertificateDer<'static>> {
        self.current.load().own_certificates()
    }

    /// The system's roots as they were at the start, without the certificates whose keys we hold.
    pub fn origin_roots(&self) -> TrustRoots {
        self.origin_roots.clone()
    }

    /// The clock is read under the lock, so that what another process wrote is never in the future.
    pub(super) fn open_at(
        state_dir: &Path,
        imported: Option<&ImportedCa>,
        clock: impl Fn() -> SystemTime,
    ) -> Result<Self, TlsError> {
        let locked = LockedStateDir::new(state_dir)?;
        match imported {
            Some(imported) => imported.check_not_overwritten(state_dir)?,
            None => locked.ensure_key_file(clock())?,
        }
        let current = ActiveCa::load(state_dir, imported, clock())?;
        let leaf_key = OnceLock::new();
        // The test of a CA that we made can wait for its first leaf.
        if imported.is_some() {
            let tested = current.self_test(LeafKey::get_or_make(&leaf_key)?, clock());
            tested.map_err(|why| unusable(state_dir, imported, why))?;
        }
        let system_roots = locked.publish(current.published())?;
        Ok(Self {
            state_dir: state_dir.to_owned(),
            imported: imported.cloned(),
            leaf_key,
            origin_roots: TrustRoots::new(system_roots, &current.own_certificates()),
            current: ArcSwap::from_pointee(current),
        })
    }

    /// Returns the key for the leaves of `ca`, once that has passed its self-test.
    fn tested_leaf_key(&self, ca: &ActiveCa, now: SystemTime) -> Result<&LeafKey, TlsError> {
        let key = LeafKey::get_or_make(&self.leaf_key)?;
        (ca.self_test(key, now))
            .map_err(|why| unusable(&self.state_dir, self.imported.as_ref(), why))?;
        Ok(key)
    }

    /// Leaves age by the wall clock, since the monotonic clock stops while a laptop sleeps.
    pub(super) fn leaf_at(
        &self,
        host: &str,
        now: SystemTime,
    ) -> Result<Arc<CertifiedKey>, TlsError> {
        let current = self.current.load();
        if let Some(leaf) = current.leaves.get(host)
            && (now.duration_since(leaf.minted)).is_ok_and(|age| age < REMINT_AFTER)
            && now < current.signer.expires()
        {
            return Ok(leaf.key);
        }
        let LeafKey { pair, handshake } = self.tested_leaf_key(&current, now)?;
        let chain = current.signer.mint(host, pair, now)?;
        let key = Arc::new(CertifiedKey::new(chain, handshake.clone()));
        let leaf = CachedLeaf {
            minted: now,
            key: key.clone(),
        };
        current.leaves.insert(host.to_owned(), leaf);
        Ok(key)
    }

    pub(super) fn refresh_at(&self, clock: impl Fn() -> SystemTime) -> Result<bool, TlsError> {
        let (dir, imported) = (self.state_dir.as_path(), self.imported.as_ref());
        let before = self.current.load_full();
        if CaMaterial::read(dir, imported, clock())? == before.material {
            return Ok(false);
        }
        let locked = LockedStateDir::new(dir)?;
        let after = ActiveCa::load(dir, imported, clock())?;
        self.tested_leaf_key(&after, clock())?;
        locked.publish(after.published())?;
        let changed = after.signer.chain() != before.signer.chain();
        self.current.store(Arc::new(after));
        Ok(changed)
    }
}

impl LeafKey {
    fn get_or_make(cell: &OnceLock<Self>) -> Result<&Self, TlsError> {
        if let Some(key) = cell.get() {
            return Ok(key);
        }
        let pair = KeyPair::generate()?;
        let handshake = any_supported_type(&PrivateKeyDer::Pkcs8(pair.serialized_der().into()))?;
        Ok(cell.get_or_init(|| Self { pair, handshake }))
    }
}

impl ImportedCa {
    fn check_not_overwritten(&self, state_dir: &Path) -> Result<(), TlsError> {
        let Ok(published) = fs::canonicalize(state_dir.join(CA_FILE)) else {
            return Ok(());
        };
        let overwritten = |path: &&PathBuf| fs::canonicalize(path).is_ok_and(|p| p == published);
        match [&self.cert, &self.key].into_iter().find(overwritten) {
            Some(path) => Err(TlsError::file(
                path,
                "the gateway writes this file; keep an imported CA outside the state folder",
            )),
            None => Ok(()),
        }
    }
}

impl ActiveCa {
    fn load(
        state_dir: &Path,
        imported: Option<&ImportedCa>,
        now: SystemTime,
    ) -> Result<Self, TlsError> {
        let material = CaMaterial::read(state_dir, imported, now)?;
        let signer = SigningCa::new(&material.certificates, &material.key, now);
        let signer = signer.map_err(|why| unusable(state_dir, imported, why))?;
        Ok(Self {
            material,
            signer,
            tested: OnceLock::new(),
            leaves: Cache::new(CACHED_LEAVES),
        })
    }

    fn self_test(&self, leaf_key: &LeafKey, now: SystemTime) -> Result<(), String> {
        if self.tested.get().is_none() {
            self.signer.self_test(&leaf_key.pair, now)?;
            let _ = self.tested.set(());
        }
        Ok(())
    }

    /// The trusted certificates whose keys we hold. The root above an imported intermediate is not
    /// among them: it also vouches for the organisation's real servers.
    fn own_certificates(&self) -> Vec<CertificateDer<'static>> {
        let signer = || self.signer.chain().iter().take(1).cloned().collect();
        self.material.generations.clone().unwrap_or_else(signer)
    }

    fn published(&self) -> &[CertificateDer<'static>] {
        (self.material.generations.as_deref()).unwrap_or(self.signer.chain())
    }
}

fn unusable(state_dir: &Path, imported: Option<&ImportedCa>, why: String) -> TlsError {
    match imported {
        Some(imported) => TlsError::file(&imported.cert, why),
        None => TlsError::file(
            &state_dir.join(KEY_FILE),
            format!("{why}; if the clock is right, run `keystile ca rotate --overlap 0s`"),
        ),
    }
}

impl CaMaterial {
    fn read(
        state_dir: &Path,
        imported: Option<&ImportedCa>,
        now: SystemTime,
    ) -> Result<Self, TlsError> {
        if let Some(imported) = imported {
            return Ok(Self {
                certificates: pem::read_certificates(&imported.cert)?,
                key: pem::read_key(&imported.key)?,
                generations: None,
            });
        }
        let key_file = state_dir::read_key_file(state_dir)?;
        let signer = key_file.signer(now);
        Ok(Self {
            certificates: vec![signer.certificate.clone()],
            key: signer.key.clone_key().into(),
            generations: Some(key_file.trusted(now)),
        })
    }
}
