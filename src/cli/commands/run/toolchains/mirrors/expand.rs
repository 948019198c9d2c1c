//! Expands `${NAME}` variables in a setting's value.

use super::MirrorSettings;

const URL_LIMIT: usize = 2048;

/// How a tool's file names a variable.
#[derive(Clone, Copy)]
pub enum VariableSyntax {
    /// `${NAME}`
    Plain,
    /// Also `${NAME:-default}`
    WithDefault,
    /// `${env.NAME}`
    Maven,
}

impl VariableSyntax {
    /// The syntax for a file, by its path under home. `None` if its tool expands no variables.
    pub fn of(file: &str) -> Option<Self> {
        match file.rsplit('/').next()? {
            ".npmrc" | ".condarc" | "condarc" | ".mambarc" => Some(Self::Plain),
            ".yarnrc.yml" => Some(Self::WithDefault),
            _ if file.starts_with(".config/pnpm/") => Some(Self::WithDefault),
            "settings.xml" => Some(Self::Maven),
            _ => None,
        }
    }
}

impl MirrorSettings<'_> {
    /// An unset variable becomes `${}`, which is dropped with a login and elsewhere makes the URL
    /// fail the filter.
    pub(super) fn expand(&self, value: &str) -> Option<String> {
        let (mut done, mut rest) = (String::new(), value);
        while let Some((before, after)) = rest.split_once("${")
            && let Some((inner, after)) = after.split_once('}')
            && done.len() <= URL_LIMIT
        {
            done += before;
            done += self.value_of(inner).unwrap_or("${}");
            rest = after;
        }
        done += rest;
        (done.len() <= URL_LIMIT).then_some(done)
    }

    fn value_of<'a>(&'a self, inner: &'a str) -> Option<&'a str> {
        let get = |name: &str| self.variables.get(name).map(String::as_str);
        match (self.syntax?, inner.split_once(":-")) {
            (VariableSyntax::WithDefault, Some((name, default))) => get(name).or(Some(default)),
            (VariableSyntax::Maven, _) => get(inner.strip_prefix("env.")?),
            _ => get(inner),
        }
    }
}
