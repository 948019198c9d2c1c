//! Detection of lost data: each call to a backend names the latest write that its caller has seen.

use super::error::Error;

/// Identifies a write. A store that has this write has all earlier ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Watermark {
    /// The revision at which the store began.
    pub first: u64,
    /// The connection that made the write, if known, so that another's write cannot be mistaken for
    /// it.
    pub writer: String,
    pub revision: u64,
}

#[derive(Clone, Default)]
pub struct WatermarkCheck {
    pub seen: Watermark,
    /// Fail with `Error::Lost` if the store lacks the write `seen`, or has a loss flagged.
    pub is_strict: bool,
    /// The caller's epoch, as in `ChangeCursor`.
    pub epoch: u64,
}

pub struct LossStatus {
    pub latest: Watermark,
    /// The store has the write that the caller had seen.
    pub is_intact: bool,
    /// The revision at which a loss was flagged, until that is accepted.
    pub loss: Option<u64>,
}

/// A backend call's result, with the store's latest write.
pub type BackendResult<T> = Result<(T, Watermark), Error>;

impl Watermark {
    /// Nothing had been written, so nothing can be lost.
    pub fn is_blank(&self) -> bool {
        self.revision == self.first
    }
}
