//! An operator who is using one right, and the roles for which they have it.

use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq)]
pub enum RoleScope {
    All,
    Only(BTreeSet<String>),
}

pub struct Actor<'a> {
    /// For the audit log.
    pub name: &'a str,
    pub roles: RoleScope,
}

impl RoleScope {
    pub fn covers(&self, role: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(roles) => roles.contains(role),
        }
    }

    pub fn union(self, other: &Self) -> Self {
        match (self, other) {
            (Self::Only(one), Self::Only(other)) => Self::Only(&one | other),
            _ => Self::All,
        }
    }
}
