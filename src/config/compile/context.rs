//! State that the blocks of a policy share as they compile: its secrets, files and limit counters.

use std::collections::HashSet;
use std::sync::Arc;

use super::files::PolicyFiles;
use super::limits::LimitCompiler;
use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::diagnostics::suggest;
use crate::secrets::{SecretSpec, SecretSpecs};

pub struct CompileContext<'a> {
    pub secrets: &'a SecretSpecs,
    pub files: &'a mut PolicyFiles,
    /// The secrets that some block refers to.
    pub used: HashSet<Arc<str>>,
    pub counters: LimitCompiler,
}

impl<'a> CompileContext<'a> {
    pub fn secret(
        &mut self,
        name: &Spanned<String>,
    ) -> Result<(Arc<str>, &'a SecretSpec), Diagnostic> {
        let secrets = &self.secrets.secrets;
        let (name, spec) = secrets.get_key_value(name.as_str()).ok_or_else(|| {
            let advice = suggest(name, secrets.keys().map(|name| &**name));
            name.error(format!(
                "this takes a name from `secrets`, never a value, and this is not one; {advice}"
            ))
        })?;
        self.used.insert(name.clone());
        Ok((name.clone(), spec))
    }

    /// A secret that the gateway uses itself, outside any sandbox's request.
    pub fn gateway_secret(&mut self, name: &Spanned<String>) -> Result<Arc<str>, Diagnostic> {
        match self.secret(name)? {
            (_, spec) if spec.per_sandbox || spec.is_aws() => Err(name.error(
                "this needs a secret with one plain value, so not `per: sandbox` and not `aws`",
            )),
            (name, _) => Ok(name),
        }
    }
}
