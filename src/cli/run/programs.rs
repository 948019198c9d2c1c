//! Records the programs that the command starts.

use std::path::Path;

use super::Plan;
use crate::app::App;

pub fn recorder(_plan: &Plan, _app: &App) -> impl Fn(&Path) {
    |_| {}
}
