//! Secrets that waiting will not bring: a variable or a file that gives no usable value.

use std::collections::BTreeMap;

use super::Name;
use super::slot::Cause;

/// The target of the warning about one, which `run` words itself.
pub const MISSING_TARGET: &str = "keystile::missing";

#[derive(Clone)]
pub struct Missing {
    /// The secret whose variable or file is at fault: the one asked about, or one that it needs.
    pub name: Name,
    pub cause: Cause,
}

pub type MissingSecrets = BTreeMap<Name, Missing>;
