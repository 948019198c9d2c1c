//! What a preset or a toolchain needs in the sandbox beyond the user's own files.

use std::path::PathBuf;

#[derive(Default)]
pub struct Additions {
    /// The user's `--env` overrides these.
    pub variables: Vec<(String, String)>,
    pub files: Vec<GeneratedFile>,
}

pub struct GeneratedFile {
    /// Absolute, or relative to the sandbox's home. It need not exist on the host.
    pub path: PathBuf,
    pub content: Vec<u8>,
    pub placement: Placement,
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize, serde::Serialize)]
pub enum Placement {
    /// Mounted read-only for this run.
    ReadOnly,
    /// Written into a writable folder that is discarded after the run, even in a kept home.
    Temporary,
    /// Written into home unless the file exists already. The program may then change it.
    Default,
}

impl Additions {
    pub fn extend(&mut self, other: Self) {
        self.variables.extend(other.variables);
        self.files.extend(other.files);
    }
}
