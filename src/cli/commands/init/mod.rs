//! `keystile init`: writes a first policy.

mod draft;
mod registries;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use clap::builder::{BoolishValueParser, PossibleValue, PossibleValuesParser};

use crate::cli::flags::{DEFAULT_POLICY_FILE, StateFlags};
use crate::cli::output::{announce, shell_quote};
use crate::cli::{Outcome, acceptance};
use crate::common::text::printable;
use crate::config::PolicySource;
use crate::config::all_presets;
use draft::StarterPolicy;

/// Write a commented policy to start from
///
/// A package registry's preset has no hosts of its own: they are taken from the settings of pip,
/// uv, npm, cargo, go or apt on this machine.
#[derive(clap::Args)]
pub struct InitArgs {
    /// Start with this service; repeat it for more [default: an example to edit]
    #[arg(long, env = "KEYSTILE_PRESET", value_name = "NAME")]
    #[arg(value_delimiter = ',')]
    #[arg(value_parser = preset_names())]
    preset: Vec<String>,
    /// The file to write
    #[arg(long, env = "KEYSTILE_POLICY", value_name = "FILE", default_value = DEFAULT_POLICY_FILE)]
    policy: PathBuf,
    /// Keep the keys in the store, with `keystile secret set`, and not in variables
    #[arg(long, env = "KEYSTILE_STORED", value_parser = BoolishValueParser::new())]
    stored: bool,
    /// Replace the file if it exists
    #[arg(long, env = "KEYSTILE_FORCE", value_parser = BoolishValueParser::new())]
    force: bool,
    #[command(flatten)]
    state: StateFlags,
}

fn preset_names() -> PossibleValuesParser {
    let values = all_presets();
    (values.map(|preset| PossibleValue::new(preset.name).help(draft::summary(preset)))).into()
}

pub fn run(args: InitArgs) -> anyhow::Result<Outcome> {
    let mut draft = StarterPolicy::new(&args.preset, registries::hosts)?;
    draft.keys_are_stored = args.stored;
    save(&args.policy, &draft.text(), args.force)?;
    let accept =
        |dir: PathBuf| acceptance::accept(&PolicySource::of_file(&args.policy).load()?, &dir);
    if let Err(error) = args.state.dir().and_then(accept) {
        announce(&format!(
            "the new policy still needs `keystile trust`: {error:#}"
        ));
    }
    next_steps(&mut io::stdout(), &args.policy, &draft)?;
    Ok(Outcome::Yes)
}

fn save(path: &Path, text: &str, force: bool) -> anyhow::Result<()> {
    let shown = printable(&path.to_string_lossy());
    let saved = if force {
        fs::write(path, text)
    } else {
        File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()))
    };
    match saved {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{shown} already exists; pass --force to replace it")
        }
        other => other.map_err(|error| anyhow!("cannot write {shown}: {error}")),
    }
}

fn next_steps(out: &mut impl Write, path: &Path, draft: &StarterPolicy) -> io::Result<()> {
    let shown = printable(&path.to_string_lossy());
    let flag = match shown.as_str() {
        DEFAULT_POLICY_FILE => String::new(),
        other => format!(" --policy {}", shell_quote(other)),
    };
    writeln!(out, "Wrote {shown}.")?;
    for note in &draft.notes {
        writeln!(out, "  {note}")?;
    }
    let keys: String = (draft.variables().map(|name| format!("{name}=... "))).collect();
    if !keys.is_empty() {
        writeln!(
            out,
            "  Its keys come from variables. To keep them in the store instead, pass --stored."
        )?;
    }
    writeln!(out, "\n1. Read it, and run its tests:")?;
    writeln!(out, "     keystile check{flag}")?;
    for (index, name) in draft.stored_names().enumerate() {
        if index == 0 {
            writeln!(out, "   Then store each key:")?;
        }
        writeln!(out, "     keystile secret set {name}{flag}")?;
    }
    let program = draft.programs.first().map_or("COMMAND", String::as_str);
    writeln!(out, "2. Run the agent in a sandbox:")?;
    writeln!(out, "     {keys}keystile run{flag} -- {program}")?;
    writeln!(
        out,
        "   Or, for a sandbox of your own, start the gateway and print its variables:"
    )?;
    writeln!(out, "     {keys}keystile serve{flag}")?;
    writeln!(out, "     keystile env{flag}")
}
