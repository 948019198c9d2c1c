//! What the policy's agent presets mean for a run.

use super::Plan;
use crate::jail::Additions;

/// Names the right preset, if the command is an agent whose own is not in use.
pub fn advise(_plan: &Plan) {}

/// Without isolation, only the variables are used.
pub fn additions(_plan: &Plan) -> Additions {
    Additions::default()
}
