//! The two backends behind one set of calls, each of which also checks that no data was lost.

use super::embedded::SqliteBackend;
use super::error::StoreError;
use super::record::{
    BackendResult, LossStatus, StoreChanges, StoreEntry, StoreWrite, WatermarkCheck,
};
use super::remote::RedisBackend;

pub enum Backend {
    Embedded(SqliteBackend),
    Remote(RedisBackend),
}

impl Backend {
    /// The suffix of the local copy's file name, since a state folder may serve several stores.
    pub fn suffix(&self) -> &str {
        match self {
            Self::Embedded(_) => "",
            Self::Remote(backend) => &backend.suffix,
        }
    }

    pub async fn close(&self) {
        match self {
            Self::Embedded(backend) => backend.close().await,
            Self::Remote(backend) => backend.close().await,
        }
    }

    pub async fn get(
        &self,
        check: &WatermarkCheck,
        kind: &'static str,
        key: &str,
    ) -> BackendResult<Option<StoreEntry<String>>> {
        match self {
            Self::Embedded(backend) => backend.get(check, kind, key).await,
            Self::Remote(backend) => backend.get(check, kind, key).await,
        }
    }

    /// The new revision, if the precondition held.
    pub async fn write(
        &self,
        check: &WatermarkCheck,
        write: StoreWrite,
    ) -> BackendResult<Option<u64>> {
        match self {
            Self::Embedded(backend) => backend.write(check, write).await,
            Self::Remote(backend) => backend.write(check, write).await,
        }
    }

    pub async fn changes(
        &self,
        check: &WatermarkCheck,
        kind: &'static str,
        since: Option<u64>,
    ) -> BackendResult<StoreChanges<String>> {
        match self {
            Self::Embedded(backend) => backend.changes(check, kind, since).await,
            Self::Remote(backend) => backend.changes(check, kind, since).await,
        }
    }

    pub async fn check_for_loss(&self, check: &WatermarkCheck) -> Result<LossStatus, StoreError> {
        match self {
            Self::Embedded(backend) => backend.check_for_loss(check).await,
            Self::Remote(backend) => backend.check_for_loss(check).await,
        }
    }

    /// Clears the flag of a loss.
    pub async fn accept(&self, check: &WatermarkCheck) -> Result<(), StoreError> {
        match self {
            Self::Embedded(backend) => backend.accept().await,
            Self::Remote(backend) => backend.accept(check).await,
        }
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, StoreError> {
        match self {
            Self::Embedded(backend) => backend.is_running(owner).await,
            Self::Remote(backend) => backend.is_running(owner).await,
        }
    }
}
