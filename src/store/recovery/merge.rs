//! Puts the local copy's records back into a store that has lost data.
//!
//! Each replica has its own copy, which may be out of date. A merge may therefore only remove
//! access, which makes it safe to repeat in any order.

use std::collections::{BTreeSet, HashMap};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::local_copy::CopyRow;
use crate::store::record::{Precondition, StoreEntry, StoreWrite};
use crate::store::{Store, StoreError};

/// The rule for merging the records of one kind.
pub struct MergeRule {
    pub(super) kind: &'static str,
    /// `None` for a kind that is not copied.
    decide: Option<MergeFn>,
    is_permanent: fn(&str) -> bool,
}

type MergeFn = Box<dyn Fn(MergeVersions<&str>) -> serde_json::Result<Option<String>> + Send + Sync>;

/// One record, as the copy and the store have it.
pub struct MergeVersions<'a, T> {
    pub key: &'a str,
    /// `None` if it was deleted after the version in the store.
    pub copy: Option<T>,
    pub stored: Option<T>,
    /// The copy's version was written after the store's.
    pub copy_is_newer: bool,
}

impl MergeRule {
    /// `decide` returns the record that the store is to hold, or `None` to delete it.
    pub fn with<T: Serialize + DeserializeOwned + 'static>(
        kind: &'static str,
        decide: fn(MergeVersions<T>) -> Option<T>,
    ) -> Self {
        let decide = move |versions: MergeVersions<&str>| {
            let versions = MergeVersions {
                key: versions.key,
                copy: versions.copy.map(serde_json::from_str).transpose()?,
                stored: versions.stored.map(serde_json::from_str).transpose()?,
                copy_is_newer: versions.copy_is_newer,
            };
            let decided = decide(versions);
            decided.as_ref().map(serde_json::to_string).transpose()
        };
        let decide = Some(Box::new(decide) as MergeFn);
        Self {
            decide,
            ..Self::discard(kind)
        }
    }

    /// A result whose JSON passes this test never expires. Others keep the later expiry.
    pub fn permanent_if(mut self, is_permanent: fn(&str) -> bool) -> Self {
        self.is_permanent = is_permanent;
        self
    }

    /// The newer version wins, and nothing is deleted.
    pub fn newest(kind: &'static str) -> Self {
        Self::with::<serde_json::Value>(kind, |versions| match versions.copy_is_newer {
            true => versions.copy.or(versions.stored),
            false => versions.stored.or(versions.copy),
        })
    }

    /// Deletes the records. For single-use grants, which may have been used since.
    pub fn discard(kind: &'static str) -> Self {
        Self {
            kind,
            decide: None,
            is_permanent: |_| false,
        }
    }

    pub(super) fn is_copied(&self) -> bool {
        self.decide.is_some()
    }

    /// `copy` has every change up to the revision `listed`, and some up to `seen`.
    pub(super) async fn apply(
        &self,
        store: &Store,
        copy: &HashMap<String, CopyRow>,
        listed: u64,
        seen: u64,
    ) -> Result<(), StoreError> {
        let all = store.raw_changes(self.kind, None).await?.put;
        let mut all: HashMap<_, _> = all.into_iter().map(|e| (e.key.clone(), e)).collect();
        let keys: BTreeSet<_> = all.keys().chain(copy.keys()).cloned().collect();
        let known = if self.is_copied() { listed } else { seen };
        for key in keys {
            let mut stored = all.remove(&key);
            while let Some(write) = self.plan(&key, copy.get(&key), stored.as_ref(), known)? {
                if store.write(write).await?.is_some() {
                    break;
                }
                stored = store.raw_get(self.kind, &key).await?;
            }
        }
        Ok(())
    }

    /// A record up to the revision `known` that the copy lacks was deleted.
    fn plan(
        &self,
        key: &str,
        row: Option<&CopyRow>,
        stored: Option<&StoreEntry<String>>,
        known: u64,
    ) -> Result<Option<StoreWrite>, StoreError> {
        let is_live = |row: &&CopyRow| row.expires.is_none_or(|end| SystemTime::now() < end);
        let live = row.filter(is_live).filter(|row| row.value.is_some());
        let revision = stored.map(|entry| entry.revision);
        let copy_is_newer = revision <= Some(row.map_or(known, |row| row.revision));
        if live.is_none() && (stored.is_none() || !copy_is_newer) {
            return Ok(None);
        }
        let versions = MergeVersions {
            key,
            copy: live.and_then(|row| row.value.as_deref()),
            stored: stored.map(|entry| &*entry.value),
            copy_is_newer,
        };
        let (kind, before) = (self.kind, versions.stored);
        let value = self.decide.as_ref().map_or(Ok(None), |f| f(versions));
        let key = key.to_owned();
        let Ok(value) = value else {
            return Err(StoreError::Record { kind, key });
        };
        let ends = (live.map(|row| row.expires).into_iter()).chain(stored.map(|e| e.expires));
        let ends: Option<Vec<_>> = ends.collect();
        let ends = ends.filter(|_| !value.as_deref().is_some_and(self.is_permanent));
        Ok((value.as_deref() != before).then(|| StoreWrite {
            kind,
            key,
            expect: revision.map_or(Precondition::Absent, Precondition::Revision),
            value,
            expires: ends.and_then(|ends| ends.into_iter().max()),
        }))
    }
}
