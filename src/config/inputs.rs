//! Reads the files that a policy names, and records a digest of the bytes that were used.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Component, Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::text_file;
use crate::config::values;
use crate::net::upstream::ClientIdentity;

const LEAVES_FOLDER: &str = "this path leaves the policy's folder";
const MAX_FILE_SIZE: u64 = 8 << 20;
const MAX_TEAM_FILE_SIZE: u64 = 1 << 20;

/// A file's SHA-256.
pub type Digest = [u8; 32];
pub const UNREADABLE: Digest = [0; 32];
/// Stands for a text that was still changing, and so differs from whatever it settles to.
const POSTPONED: Digest = [1; 32];

/// All that a load looked at. The policy is to be loaded again when any of it changes.
#[derive(Clone, Default)]
pub struct PolicyInputs {
    files: BTreeMap<PathBuf, InputFile>,
    pub(super) patterns: Vec<FilePattern>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct InputFile {
    pub digest: Digest,
    /// A team's file, or one that only a team names.
    pub is_teams: bool,
}

#[derive(Clone)]
pub struct FilePattern(glob::Pattern);

#[derive(Default)]
pub struct PolicyFiles {
    /// The folder against which relative paths are resolved.
    pub folder: PathBuf,
    /// The files that were read, the policy first.
    pub digests: Vec<(PathBuf, Digest)>,
    pub inputs: PolicyInputs,
    pub private: Vec<PathBuf>,
    pub watched: Vec<PathBuf>,
    /// Whether a team's file is being compiled.
    pub is_for_team: bool,
    /// If present, a certificate or key with an absolute path may be missing, and is listed here.
    pub missing: Option<BTreeSet<PathBuf>>,
    roots: HashMap<PathBuf, Vec<CertificateDer<'static>>>,
}

impl PolicyInputs {
    pub fn files(&self) -> &BTreeMap<PathBuf, InputFile> {
        &self.files
    }

    pub fn has_teams(&self) -> bool {
        !self.patterns.is_empty() || self.files.values().any(|file| file.is_teams)
    }

    /// The same inputs as they are now, with any file that a pattern has come to match.
    pub fn read_again(&self) -> Self {
        let mut now = self.clone();
        for path in self.patterns.iter().flat_map(FilePattern::find) {
            let (digest, is_teams) = (UNREADABLE, true);
            now.files
                .entry(path)
                .or_insert(InputFile { digest, is_teams });
        }
        for (path, file) in &mut now.files {
            file.digest = read_bytes(path, file.is_teams).map_or(UNREADABLE, |it| sha256(&it));
        }
        now
    }

    pub fn set(&mut self, path: &Path, file: InputFile) {
        self.files.insert(path.into(), file);
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        self.patterns.extend(other.patterns);
    }

    pub(super) fn digest(&self, path: &Path) -> Option<Digest> {
        Some(self.files.get(path)?.digest)
    }

    pub(super) fn postpone(&mut self, path: &Path) {
        if let Some(file) = self.files.get_mut(path) {
            file.digest = POSTPONED;
        }
    }

    pub(super) fn add(&mut self, path: &Path, digest: Digest, is_teams: bool) {
        (self.files.entry(path.into())).or_insert(InputFile { digest, is_teams });
    }
}

impl FilePattern {
    /// Leaves out names that start with a dot, such as editors' files and Kubernetes' `..data`.
    const OPTIONS: glob::MatchOptions = glob::MatchOptions {
        case_sensitive: true,
        require_literal_separator: true,
        require_literal_leading_dot: true,
    };

    pub fn new(folder: &Path, relative: &Path) -> Result<Self, &'static str> {
        let folder = PathBuf::from(glob::Pattern::escape(&folder.to_string_lossy()));
        let text = folder.join(relative).to_string_lossy().into_owned();
        if relative.to_string_lossy().contains("**") {
            return Err("`**` could follow links without end; write a `*` for each folder");
        }
        glob::Pattern::new(&text).map(Self).map_err(|why| why.msg)
    }

    pub fn find(&self) -> Vec<PathBuf> {
        // With `require_literal_leading_dot`, the library panics at a name that is not UTF-8.
        let found = glob::glob(self.0.as_str()).into_iter().flatten().flatten();
        found
            .filter(|path| self.matches(path) && !path.is_dir())
            .collect()
    }

    pub fn matches(&self, path: &Path) -> bool {
        self.0.matches_path_with(path, Self::OPTIONS)
    }
}

impl PolicyFiles {
    pub fn read_policy(&mut self, file: &Path) -> io::Result<String> {
        // Symlinks are left unresolved: Kubernetes swaps the folder behind one.
        let mut path = std::path::absolute(file)?;
        let text = self.read(&path)?;
        path.pop();
        self.folder = path;
        Ok(text)
    }

    pub fn read_team(&mut self, path: &Path) -> io::Result<String> {
        self.is_for_team = true;
        let text = self.read(path);
        self.is_for_team = false;
        let text = text?;
        if text.len() as u64 > MAX_TEAM_FILE_SIZE {
            return Err(io::Error::other("an included file has at most 1 MiB"));
        }
        self.check_inside(path).map(|()| text)
    }

    /// A path that is written to lie in the policy's folder.
    pub fn relative_path(&self, text: &str) -> Result<PathBuf, &'static str> {
        let path = values::path(text, &self.folder)?;
        let relative = path.strip_prefix(&self.folder).map_err(|_| LEAVES_FOLDER)?;
        let is_plain = |part| matches!(part, Component::Normal(_));
        let relative =
            PathBuf::from_iter(relative.components().filter(|it| *it != Component::CurDir));
        relative
            .components()
            .all(is_plain)
            .then_some(())
            .ok_or(LEAVES_FOLDER)?;
        Ok(relative)
    }

    /// Follows links.
    pub fn check_inside(&self, path: &Path) -> io::Result<()> {
        match path
            .canonicalize()?
            .starts_with(self.folder.canonicalize()?)
        {
            true => Ok(()),
            false => Err(io::Error::other(
                "it is a link that leaves the policy's folder",
            )),
        }
    }

    pub fn is_policy(&self, path: &Path) -> bool {
        self.digests
            .first()
            .is_some_and(|(policy, _)| policy == path)
    }

    pub fn roots(
        &mut self,
        file: Option<&Spanned<String>>,
    ) -> Result<Vec<CertificateDer<'static>>, Diagnostic> {
        let Some(file) = file else {
            return Ok(Vec::new());
        };
        let path = self.path(file)?;
        if self.excuses(file) {
            // The path stands for the certificates, so that `diff` sees when it changes.
            return Ok(vec![file.as_bytes().to_vec().into()]);
        }
        file.read(|_| self.read_roots(path))
    }

    pub fn client_identity(
        &mut self,
        cert: &Spanned<String>,
        key: &Spanned<String>,
    ) -> Result<ClientIdentity, Diagnostic> {
        let chain = self.roots(Some(cert))?;
        let path = self.private_path(key)?;
        if self.excuses(key) || self.excuses(cert) {
            return key.read(|_| ClientIdentity::unusable(chain));
        }
        let fail = |why: &str| key.error(format!("cannot use {}: {why}", path.display()));
        let text = self.read(&path).map_err(|why| fail(&why.to_string()))?;
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes())
            .map_err(|_| fail("it holds no unencrypted private key in PEM form"))?;
        ClientIdentity::new(chain, key)
            .map_err(|why| fail(&format!("it does not go with `client_cert`: {why}")))
    }

    /// Whether the file may be one that exists only where the gateway runs.
    fn excuses(&mut self, written: &str) -> bool {
        let path = Path::new(written);
        let is_missing = path.is_absolute() && matches!(path.try_exists(), Ok(false));
        let missing = self.missing.as_mut().filter(|_| is_missing);
        missing.map(|missing| missing.insert(path.into())).is_some()
    }

    pub fn private_path(&mut self, file: &Spanned<String>) -> Result<PathBuf, Diagnostic> {
        let path = self.path(file)?;
        self.private.push(path.clone());
        Ok(path)
    }

    pub fn watched_path(&mut self, file: &Spanned<String>) -> Result<PathBuf, Diagnostic> {
        let path = self.path(file)?;
        self.watched.push(path.clone());
        Ok(path)
    }

    fn path(&self, file: &Spanned<String>) -> Result<PathBuf, Diagnostic> {
        file.read(|file| values::path(file, &self.folder))
    }

    /// Like `text_file::read`, but records the digest of the same bytes that it decodes.
    fn read(&mut self, path: &Path) -> io::Result<String> {
        let bytes = read_bytes(path, self.is_for_team);
        let digest = bytes.as_deref().map_or(UNREADABLE, sha256);
        let is_new = self.inputs.digest(path) != Some(digest);
        self.inputs.add(path, digest, self.is_for_team);
        let bytes = bytes?;
        self.digests
            .extend(is_new.then(|| (path.to_owned(), digest)));
        text_file::decode(&bytes)
    }

    /// The CA certificates in a PEM file, which is read once however many services name it.
    fn read_roots(&mut self, path: PathBuf) -> Result<Vec<CertificateDer<'static>>, String> {
        if let Some(roots) = self.roots.get(&path) {
            return Ok(roots.clone());
        }
        let fail = |why: &dyn std::fmt::Display| format!("cannot use {}: {why}", path.display());
        let text = self.read(&path).map_err(|why| fail(&why))?;
        let usable = |root: &CertificateDer| RootCertStore::empty().add(root.clone()).is_ok();
        let roots = CertificateDer::pem_slice_iter(text.as_bytes())
            .map(|root| root.ok().filter(usable))
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| fail(&"a certificate in it is damaged"))?;
        if roots.is_empty() {
            return Err(fail(&"it holds no `BEGIN CERTIFICATE` block"));
        }
        self.roots.insert(path, roots.clone());
        Ok(roots)
    }
}

/// A team must not be able to make the gateway wait on a pipe or a device.
fn read_bytes(path: &Path, is_teams: bool) -> io::Result<Vec<u8>> {
    if is_teams && !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    text_file::read_bytes(path, MAX_FILE_SIZE)
}

pub fn sha256(bytes: &[u8]) -> Digest {
    let mut sum = [0; 32];
    sum.copy_from_slice(digest(&SHA256, bytes).as_ref());
    sum
}
