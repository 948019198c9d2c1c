//! The flags that bound the command's processes.

use std::time::Duration;

use anyhow::ensure;

use super::Plan;
use crate::jail::process::Confinement;
use crate::quota::Measure;

#[derive(clap::Args)]
pub struct ConfinementFlags {
    /// End the command and all that it started after this long, with status 124
    #[arg(long, env = "KEYSTILE_TIMEOUT", value_name = "D", value_parser = positive_duration)]
    timeout: Option<Duration>,
    /// Most CPU time for each process
    #[arg(long, env = "KEYSTILE_CPU_TIME", value_name = "D", value_parser = positive_duration)]
    cpu_time: Option<Duration>,
    /// Most memory for each process, such as 2GiB
    #[arg(long, env = "KEYSTILE_MEMORY", value_name = "SIZE", value_parser = memory)]
    memory: Option<u64>,
}

impl ConfinementFlags {
    pub fn settle(&self, plan: &Plan) -> anyhow::Result<Confinement> {
        ensure!(
            plan.isolated || (self.cpu_time.is_none() && self.memory.is_none()),
            "--no-isolation cannot enforce --cpu-time or --memory"
        );
        Ok(Confinement {
            timeout: self.timeout,
            cpu_time: self.cpu_time,
            memory: self.memory,
            nested: false,
        })
    }
}

pub fn positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}

/// Sizes are spelled as in the policy.
fn memory(text: &str) -> Result<u64, &'static str> {
    match Measure::Upload.parse(text)? {
        bytes if bytes < 16 << 20 => Err("the least is 16MiB"),
        bytes => Ok(bytes),
    }
}
