//! What browsers and package managers need in the sandbox beyond the variables of `keystile env`.

use std::path::Path;

use crate::jail::Additions;
use crate::policy::Policy;

pub fn additions(_policy: &Policy, _role: &str, _state_dir: &Path) -> anyhow::Result<Additions> {
    Ok(Additions::default())
}
