//! A boundary: a second policy, without secrets or roles, that must let a request out too.

use std::path::PathBuf;
use std::sync::Arc;

use super::Policy;

/// Starts the name of each service of a boundary. No name in a policy can have its colon.
pub const BOUNDARY_PREFIX: &str = "boundary:";

#[derive(Clone)]
pub struct Boundary {
    pub file: PathBuf,
    /// `None` if the file cannot be used, which refuses every request.
    pub policy: Option<Arc<Policy>>,
}

impl Policy {
    pub fn with_boundaries(self, boundaries: Vec<Boundary>) -> Self {
        Self { boundaries, ..self }
    }

    pub fn boundaries(&self) -> &[Boundary] {
        &self.boundaries
    }

    /// This policy, and then each boundary's.
    pub fn and_boundaries(&self) -> impl Iterator<Item = &Self> + Clone {
        let boundaries = self.boundaries.iter();
        std::iter::once(self).chain(boundaries.filter_map(|it| it.policy.as_deref()))
    }
}
