//! What browsers and package managers need in the sandbox beyond the variables of `keystile env`.

mod browsers;
mod mirrors;
mod system_roots;

use std::path::PathBuf;

use super::Plan;
use crate::app::App;
use crate::net::tls;
use crate::sandbox::files::View;
use crate::sandbox::{Additions, GeneratedFile, Placement};

/// Not used with `--no-isolation`.
pub fn additions(plan: &Plan, app: &App, view: &View) -> anyhow::Result<Additions> {
    let ours = tls::read_certificates(&plan.state_dir.join(tls::CA_FILE))?;
    let mut all = system_roots::additions(&plan.state_dir, &ours)?;
    all.extend(browsers::additions(&ours, plan.nested)?);
    all.extend(mirrors::additions(plan, app, view));
    Ok(all)
}

fn file(
    path: impl Into<PathBuf>,
    content: impl Into<Vec<u8>>,
    placement: Placement,
) -> GeneratedFile {
    GeneratedFile {
        path: path.into(),
        content: content.into(),
        placement,
    }
}
