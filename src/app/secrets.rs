//! What `run` asks of the gateway's secrets before the command starts.

use super::App;
use crate::mask::Masker;

impl App {
    /// Finds every secret that has been read so far, canaries apart.
    pub fn secrets(&self) -> Masker {
        self.admin
            .gateway
            .snapshot
            .load()
            .leak_guard()
            .secrets
            .clone()
    }
}
