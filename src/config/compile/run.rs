//! Compiles the `run` block.

use std::path::{Path, PathBuf};

use crate::common::spanned::Diagnostic;
use crate::common::text::one_line;
use crate::config::run::{PROJECT_HOME, PortMapping, RunSettings, check_home_name};
use crate::config::settings::RunSyntax;
use crate::config::values;

pub fn compile(
    typed: &RunSyntax,
    folder: &Path,
    has_agent: bool,
) -> Result<RunSettings, Diagnostic> {
    let mut publish = Vec::<PortMapping>::new();
    for text in &typed.publish.items {
        let new: PortMapping = text.read(|text| text.0.parse())?;
        if publish.iter().any(|old| old.host_port == new.host_port) {
            return Err(text.error("an earlier entry takes this port of the host"));
        }
        publish.push(new);
    }
    Ok(RunSettings {
        home: match &typed.home {
            Some(name) => name.read(|name| home(&name.0))?,
            None => has_agent.then(|| PROJECT_HOME.to_owned()),
        },
        read: typed.read.read_each(|text| path(text, folder))?,
        write: typed.write.read_each(|text| path(text, folder))?,
        env: typed.env.read_each(variable)?,
        publish,
        nested: typed.nested,
    })
}

fn home(name: &str) -> Result<Option<String>, &'static str> {
    match name.to_ascii_lowercase().as_str() {
        "false" => Ok(None),
        "true" => Err("write `project` for a home for each working folder, or give a name"),
        _ => Ok(Some(check_home_name(name)?.to_owned())),
    }
}

fn path(text: &str, folder: &Path) -> Result<PathBuf, &'static str> {
    let path = match Path::new(one_line(text)?).strip_prefix("~") {
        Ok(rest) => (dirs::home_dir().ok_or("there is no home folder for `~`")?).join(rest),
        Err(_) if text.starts_with(['~', '$']) => {
            return Err("only `~/` is expanded, and no variable; give the path in full");
        }
        Err(_) => folder.join(text),
    };
    Ok(path.components().collect())
}

fn variable(text: &str) -> Result<String, &'static str> {
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    values::variable(name)?;
    match value.contains('\0') {
        true => Err("a variable cannot hold a NUL"),
        false => Ok(text.to_owned()),
    }
}
