//! What browsers and package managers need in the sandbox beyond the variables of `keystile env`.

use super::Plan;
use crate::app::App;
use crate::jail::Additions;

/// Only under isolation.
pub fn additions(_plan: &Plan, _app: &App) -> anyhow::Result<Additions> {
    Ok(Additions::default())
}
