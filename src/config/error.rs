//! Errors and warnings about a policy, with their place in the file.
//!
//! People paste secrets into policies by mistake, and errors end up in logs. So a message never
//! repeats a value that could be one, and `excerpt` hides those on the quoted line.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::excerpt::excerpt;
pub use crate::common::spanned::{Fault, Position};
use crate::common::text::printable;

impl Fault {
    pub fn into_warning(self, file: Option<&Path>) -> Warning {
        let file = file.filter(|_| self.at.line > 0);
        Warning {
            file: file.map(|file| file.display().to_string()),
            line: file.map(|_| self.at.line),
            column: file.map(|_| self.at.column),
            message: self.message,
        }
    }

    pub fn into_error(self, file: Option<&Path>, text: &str) -> Error {
        let excerpt = excerpt(text, self.at).unwrap_or_default();
        Error(format!("{}{excerpt}", self.into_warning(file)))
    }
}

#[derive(Debug, Serialize)]
pub struct Warning {
    file: Option<String>,
    line: Option<u32>,
    column: Option<u32>,
    message: String,
}

impl Warning {
    pub fn on_line(file: Option<&Path>, line: u32, message: String) -> Self {
        let at = Position { line, column: 1 };
        at.fault(message).into_warning(file)
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let (Some(file), Some(line), Some(column)) = (&self.file, self.line, self.column) {
            write!(f, "{}:{line}:{column}: ", printable(file))?;
        }
        f.write_str(&printable(&self.message))
    }
}

/// Why a policy cannot be used, ready for a terminal.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    pub(super) fn new(message: String) -> Self {
        Self(printable(&message))
    }
}

/// The nearest valid spelling, or else a list of them. It does not repeat `typed`.
pub fn suggest<'a>(typed: &str, valid: impl Iterator<Item = &'a str> + Clone) -> String {
    if let Some(name) = nearest(typed, valid.clone()) {
        return format!("did you mean `{name}`?");
    }
    let mut names = valid.map(|name| format!("`{name}`"));
    let shown: Vec<_> = names.by_ref().take(20).collect();
    match names.next() {
        _ if shown.is_empty() => "none is defined".to_owned(),
        Some(_) => format!("the choices include {}", shown.join(", ")),
        None => format!("the choices are {}", shown.join(", ")),
    }
}

pub fn nearest<'a>(typed: &str, valid: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = crate::common::text::cut(typed, 64).to_lowercase();
    valid
        .map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name))
        .filter(|(distance, name)| *distance <= (name.len() / 3).max(1))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, name)| name)
}
