//! The two backends behind one set of calls, each of which also checks that no data was lost.

use super::embedded::Embedded;
use super::error::Error;
use super::record::{Changes, Entry, Write};
use super::remote::Remote;
use super::watermark::{Answer, Check, Standing};

pub enum Backend {
    Embedded(Embedded),
    Remote(Remote),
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
        check: &Check,
        kind: &'static str,
        key: &str,
    ) -> Answer<Option<Entry<String>>> {
        match self {
            Self::Embedded(backend) => backend.get(check, kind, key).await,
            Self::Remote(backend) => backend.get(check, kind, key).await,
        }
    }

    /// The new revision, if the expectation held.
    pub async fn write(&self, check: &Check, write: Write) -> Answer<Option<u64>> {
        match self {
            Self::Embedded(backend) => backend.write(check, write).await,
            Self::Remote(backend) => backend.write(check, write).await,
        }
    }

    pub async fn changes(
        &self,
        check: &Check,
        kind: &'static str,
        since: Option<u64>,
    ) -> Answer<Changes<String>> {
        match self {
            Self::Embedded(backend) => backend.changes(check, kind, since).await,
            Self::Remote(backend) => backend.changes(check, kind, since).await,
        }
    }

    pub async fn review(&self, check: &Check) -> Result<Standing, Error> {
        match self {
            Self::Embedded(backend) => backend.review(check).await,
            Self::Remote(backend) => backend.review(check).await,
        }
    }

    /// Clears the flag of a loss.
    pub async fn accept(&self, check: &Check) -> Result<(), Error> {
        match self {
            Self::Embedded(backend) => backend.accept().await,
            Self::Remote(backend) => backend.accept(check).await,
        }
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, Error> {
        match self {
            Self::Embedded(backend) => backend.is_running(owner).await,
            Self::Remote(backend) => backend.is_running(owner).await,
        }
    }
}
