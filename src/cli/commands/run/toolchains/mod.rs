//! What browsers and package managers need in the sandbox beyond the variables of `keystile env`.

mod browsers;
mod mirrors;
pub mod npm_roots;
mod system_roots;

use std::path::PathBuf;

use super::RunPlan;
use crate::app::App;
use crate::net::tls;
use crate::sandbox::files::MountPlan;
use crate::sandbox::{Additions, GeneratedFile, Placement};

/// Not used with `--no-isolation`.
pub fn additions(plan: &RunPlan, app: &App, view: &MountPlan) -> anyhow::Result<Additions> {
    let gateway_cas = tls::read_certificates(&plan.state_dir.join(tls::CA_FILE))?;
    let mut all = system_roots::additions(&plan.state_dir, &gateway_cas)?;
    all.extend(browsers::additions(&gateway_cas, plan.nested)?);
    all.extend(mirrors::additions(plan, app, view));
    all.variables.push(npm_roots::variable());
    Ok(all)
}

fn generated_file(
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
