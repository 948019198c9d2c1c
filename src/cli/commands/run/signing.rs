//! Checks the key of `run.sign` before the command starts.

use anyhow::anyhow;

use super::RunPlan;
use crate::app::App;
use crate::cli::output::announce;
use crate::sandbox::files::CommitSigning;
use crate::secrets::CommitSigningKey;

pub async fn prepare(plan: &RunPlan, app: &App) -> anyhow::Result<Option<CommitSigning>> {
    let Some(name) = plan.config.policy.signing_key() else {
        return Ok(None);
    };
    if !plan.isolated {
        announce("with no isolation, git signs as your own settings say, and not with `run.sign`");
        return Ok(None);
    }
    // If the secret has no value now, each attempt to sign will say so.
    let value = app.listeners().snapshot().keyring.value(name).await.ok();
    let key = value.as_ref().map(CommitSigningKey::parse).transpose();
    let key = key.map_err(|why| anyhow!("`run.sign`: the secret `{name}` {why}"))?;
    Ok(Some(CommitSigning {
        public_key: key.map(|key| key.public_key()),
    }))
}
