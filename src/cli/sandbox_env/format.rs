//! Output formats for variables, each quoted so that its reader gets the value unchanged.

use anyhow::ensure;

use crate::cli::output::shell_quote;
use crate::common::text::printable;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum EnvFormat {
    /// `export` lines for a POSIX shell
    Shell,
    /// A file for --env-file in Docker or Podman
    Docker,
    /// One object, from name to value
    Json,
}

impl EnvFormat {
    pub fn render(self, variables: &[(String, String)]) -> anyhow::Result<String> {
        for (name, value) in variables {
            ensure!(
                is_name(name),
                "{} is not a variable's name",
                printable(name)
            );
            // An env file has no way to quote a line break.
            ensure!(
                !value.contains(char::is_control),
                "the value of {name} would hold a control character"
            );
        }
        let pairs = variables.iter();
        Ok(match self {
            Self::Shell => pairs
                .map(|(name, value)| format!("export {name}={}\n", shell_quote(value)))
                .collect(),
            Self::Docker => (pairs.map(|(name, value)| format!("{name}={value}\n"))).collect(),
            Self::Json => format!("{:#}\n", pairs.cloned().collect::<serde_json::Value>()),
        })
    }
}

fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
