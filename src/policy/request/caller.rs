//! The sandbox that a verdict is for.

use std::sync::Arc;

use crate::common::{Params, Sandbox};

/// Under a policy without `roles`, the role is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Caller<'a> {
    pub role: &'a str,
    pub params: &'a Params,
    /// The services that the sandbox has used. Only those that some `after` names are listed.
    pub marks: &'a [Arc<str>],
}

#[cfg(test)]
impl Caller<'static> {
    pub fn anonymous() -> Self {
        static NONE: Params = Params::new();
        Self {
            role: crate::common::ANONYMOUS,
            params: &NONE,
            marks: &[],
        }
    }
}

/// Leaves `marks` empty, since those come from the store.
impl<'a> From<&'a Sandbox> for Caller<'a> {
    fn from(sandbox: &'a Sandbox) -> Self {
        Self {
            role: &sandbox.role,
            params: &sandbox.params,
            marks: &[],
        }
    }
}
