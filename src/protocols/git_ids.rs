//! git's object ids, and what is proved about them. A buffered body carries that to the policy.

use std::collections::HashSet;
use std::fmt;

use aws_lc_rs::digest::{Context, SHA256};

/// SHA-1 or SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ObjectId {
    Sha1([u8; 20]),
    Sha256([u8; 32]),
}

impl ObjectId {
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        (bytes.try_into().map(Self::Sha1))
            .or_else(|_| bytes.try_into().map(Self::Sha256))
            .ok()
    }

    pub fn from_hex(text: impl AsRef<[u8]>) -> Option<Self> {
        let mut bytes = [0; 32];
        let bytes = bytes.get_mut(..text.as_ref().len() / 2)?;
        hex::decode_to_slice(text, bytes).ok()?;
        Self::from_bytes(bytes)
    }

    /// `None` if the commit is part of a SHA-1 collision, since its id could then stand for a
    /// commit with other parents.
    pub fn of_commit(content: &[u8], id_length: usize) -> Option<Self> {
        let header = format!("commit {}\0", content.len());
        if id_length == 20 {
            let mut hasher = sha1dc::Hasher::new();
            hasher.update(header.as_bytes());
            hasher.update(content);
            return Some(Self::Sha1(hasher.finalize().ok()?.into()));
        }
        let mut hasher = Context::new(&SHA256);
        hasher.update(header.as_bytes());
        hasher.update(content);
        Self::from_bytes(hasher.finish().as_ref())
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Sha1(bytes) => bytes,
            Self::Sha256(bytes) => bytes,
        }
    }

    /// The id of no object, which stands for a ref that does not exist.
    pub fn is_zero(&self) -> bool {
        self.as_bytes().iter().all(|&byte| byte == 0)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RefUpdate {
    pub old: ObjectId,
    pub new: ObjectId,
}

/// The updates whose new commit descends from their old one.
#[derive(Clone, Default)]
pub struct FastForwards(HashSet<RefUpdate>);

impl FastForwards {
    /// Without proof, to learn whether a proof would change the verdict.
    pub fn assumed(updates: &[RefUpdate]) -> Self {
        Self(updates.iter().copied().collect())
    }

    pub fn contains(&self, update: &RefUpdate) -> bool {
        self.0.contains(update)
    }

    pub(super) fn insert(&mut self, update: RefUpdate) {
        self.0.insert(update);
    }
}
