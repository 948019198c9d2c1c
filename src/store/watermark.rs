//! Detection of lost data: each call to a backend names the latest write that its caller has seen.

use super::error::Error;

/// Names a write. A store that has this one has all before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Watermark {
    /// The revision at which the store began.
    pub first: u64,
    /// The connection that made it, if known. A later write by another cannot pass for it.
    pub writer: String,
    pub revision: u64,
}

#[derive(Clone, Default)]
pub struct Check {
    pub seen: Watermark,
    /// Fail with `Error::Lost` if the store lacks that write, or is flagged.
    pub is_strict: bool,
    /// The caller's, as in `Cursor`.
    pub epoch: u64,
}

pub struct Standing {
    pub latest: Watermark,
    /// It has the write that was seen.
    pub is_intact: bool,
    /// The revision at which a loss was flagged, until that is accepted.
    pub loss: Option<u64>,
}

/// With the store's latest write.
pub type Answer<T> = Result<(T, Watermark), Error>;

impl Watermark {
    /// Nothing had been written, so nothing can be lost.
    pub fn is_blank(&self) -> bool {
        self.revision == self.first
    }
}
