//! The sandbox's network namespace, as `run` uses it from outside.

pub(super) fn run_helper() -> anyhow::Result<()> {
    super::helper::enter("net").map(drop)
}
