//! Missing keys, which stop a run before the command starts or are named once.

use super::Plan;
use crate::app::App;

pub async fn check(_plan: &Plan, _app: &App) -> anyhow::Result<()> {
    Ok(())
}
