//! Formats errors and warnings about a policy, with their position in the file.
//!
//! People paste secrets into policies by mistake, and errors end up in logs. So a message never
//! quotes a value that could be a secret, and `excerpt` masks such values on the quoted line.

mod excerpt;

use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::common::spanned::{Diagnostic, Position};
use crate::common::text::{printable, truncate};
use excerpt::excerpt;

#[derive(Debug, Serialize)]
pub struct Warning {
    file: Option<String>,
    line: Option<u32>,
    column: Option<u32>,
    message: String,
}

impl Warning {
    pub(super) fn new(diagnostic: Diagnostic, file: Option<&Path>) -> Self {
        let file = file.filter(|_| diagnostic.at.line > 0);
        Self {
            file: file.map(|file| file.display().to_string()),
            line: file.map(|_| diagnostic.at.line),
            column: file.map(|_| diagnostic.at.column),
            message: diagnostic.message,
        }
    }

    pub fn on_line(file: Option<&Path>, line: u32, message: String) -> Self {
        Self::new(Position::new(line, 1).error(message), file)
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
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub(super) fn new(message: String) -> Self {
        Self(printable(&message))
    }

    pub(super) fn join<'a>(errors: impl Iterator<Item = &'a Self>) -> Self {
        Self(Vec::from_iter(errors.map(|error| error.0.as_str())).join("\nerror: "))
    }

    /// Names the position, and quotes that line of the policy's `text`.
    pub(super) fn with_excerpt(diagnostic: Diagnostic, file: Option<&Path>, text: &str) -> Self {
        let excerpt = excerpt(text, diagnostic.at).unwrap_or_default();
        Self(format!("{}{excerpt}", Warning::new(diagnostic, file)))
    }
}

/// Suggests the nearest valid name, or else lists the valid names. It never quotes `typed`.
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
    let typed = truncate(typed, 64).to_lowercase();
    valid
        .map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name))
        .filter(|(distance, name)| *distance <= (name.len() / 3).max(1))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, name)| name)
}
