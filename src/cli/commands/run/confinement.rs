//! The flags that limit the command's time, memory and namespaces.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;

use super::RunPlan;
use crate::cli::flags::parse_positive_duration;
use crate::cli::output::announce;
use crate::common::limit::Measure;
use crate::config::Config;
use crate::sandbox::process::{Cgroup, Confinement};

#[derive(clap::Args)]
pub struct ConfinementFlags {
    /// End the command and all that it started after this long, with status 124
    #[arg(long, env = "KEYSTILE_TIMEOUT", value_name = "D", value_parser = parse_positive_duration)]
    timeout: Option<Duration>,
    /// Most CPU time for each process
    #[arg(long, env = "KEYSTILE_CPU_TIME", value_name = "D", value_parser = parse_positive_duration)]
    cpu_time: Option<Duration>,
    /// Most memory, such as 2GiB: for all processes together where you have a cgroup, else for each
    #[arg(long, env = "KEYSTILE_MEMORY", value_name = "SIZE", value_parser = memory)]
    memory: Option<u64>,
    /// Let the command make a sandbox of its own. It can then undo the mounts that protect files
    #[arg(long, env = "KEYSTILE_NESTED", value_parser = clap::builder::BoolishValueParser::new())]
    nested: bool,
}

impl ConfinementFlags {
    pub fn is_nested(&self, config: &Config) -> bool {
        self.nested || config.run.nested
    }

    pub fn resolve(&self, plan: &RunPlan) -> anyhow::Result<Confinement> {
        ensure!(
            plan.isolated || (self.cpu_time.is_none() && self.memory.is_none()),
            "--no-isolation cannot enforce --cpu-time or --memory"
        );
        let cgroup = self.memory.map(Cgroup::create).transpose();
        if cgroup.is_err() {
            announce(
                "--memory binds each process and not their sum, since you have no cgroup for it \
                 here. Under systemd, start keystile with `systemd-run --user --scope`",
            );
        }
        if plan.nested && plan.isolated && rustix::process::geteuid().is_root() {
            announce("a command of root's cannot make a sandbox of its own; use another user");
        }
        Ok(Confinement {
            timeout: self.timeout,
            cpu_time: self.cpu_time,
            memory: self.memory,
            cgroup: cgroup.ok().flatten().map(Arc::new),
            nested: plan.nested,
        })
    }
}

/// Sizes are spelled as in the policy.
fn memory(text: &str) -> Result<u64, &'static str> {
    match Measure::Upload.parse(text)? {
        bytes if bytes < 16 << 20 => Err("the least is 16MiB"),
        bytes => Ok(bytes),
    }
}
