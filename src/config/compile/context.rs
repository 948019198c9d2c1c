//! What the blocks of one file are compiled against: the secrets, deciders and files it may name.

use std::collections::HashSet;
use std::sync::Arc;

use super::limits::LimitCompiler;
use super::secrets;
use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::diagnostics::suggest;
use crate::config::inputs::PolicyFiles;
use crate::config::teams::TeamFile;
use crate::policy::{BOUNDARY_PREFIX, ConnectorTokens, Decider, Team};
use crate::secrets::{SecretSpec, SecretSpecs};

#[derive(Clone, Copy)]
pub enum FileKind<'a> {
    Policy,
    Team(&'a TeamFile),
    Boundary,
}

impl FileKind<'_> {
    pub fn team(self) -> Team {
        match self {
            Self::Team(team) => Some(team.name.clone()),
            Self::Policy | Self::Boundary => None,
        }
    }

    /// The full name of a service that this file calls `name`.
    pub fn service_name(self, name: &str) -> String {
        match self {
            Self::Boundary => format!("{BOUNDARY_PREFIX}{name}"),
            Self::Policy | Self::Team(_) => name.to_owned(),
        }
    }
}

pub struct CompileContext<'k, 'a> {
    pub kind: FileKind<'k>,
    pub secrets: &'a SecretSpecs,
    pub deciders: Vec<Arc<Decider>>,
    pub connectors: ConnectorTokens,
    pub files: &'a mut PolicyFiles,
    /// The secrets that some block refers to.
    pub used: HashSet<Arc<str>>,
    pub limits: LimitCompiler,
}

impl<'a> CompileContext<'_, 'a> {
    pub fn decider(&self, name: &Spanned<String>) -> Result<Arc<Decider>, Diagnostic> {
        if matches!(self.kind, FileKind::Team(team) if !team.grants.deciders.contains(&**name)) {
            let why = "the policy's `include` does not give this file such a decider in `deciders`";
            return Err(name.error(why));
        }
        let found = self.deciders.iter().find(|it| *it.name == ***name);
        found.cloned().ok_or_else(|| {
            let advice = suggest(name, self.deciders.iter().map(|it| &*it.name));
            name.error(format!("`deciders` has no such entry; {advice}"))
        })
    }
    /// Resolves `NAME.FIELD` or `NAME`, even if that has several fields.
    pub fn secret(
        &mut self,
        reference: &Spanned<String>,
    ) -> Result<(Arc<str>, &'a SecretSpec), Diagnostic> {
        let specs = self.secrets;
        if let FileKind::Team(team) = self.kind {
            let given = &team.grants.secrets;
            let whole = specs.resolve(reference).map(|(name, ..)| &**name);
            if !given.contains(&**reference) && !whole.is_some_and(|name| given.contains(name)) {
                let advice = suggest(reference, given.iter().map(String::as_str));
                return Err(reference.error(format!(
                    "the policy's `include` does not give this file such a secret in `secrets`; {advice}"
                )));
            }
        }
        let (name, spec, field) = specs.resolve(reference).ok_or_else(|| {
            secrets::reference::unknown(reference, specs.secrets.keys().map(|name| &**name))
        })?;
        self.used.insert(name.clone());
        if field.is_none() {
            return Ok((name.clone(), spec));
        }
        let fields = Vec::from_iter(spec.fields.iter().map(String::as_str));
        reference.read(|_| secrets::reference::check_one_value(name, &fields, field))?;
        Ok((reference.as_str().into(), spec))
    }

    /// Like `secret`, where one value is needed.
    pub fn single_secret(
        &mut self,
        reference: &Spanned<String>,
    ) -> Result<(Arc<str>, &'a SecretSpec), Diagnostic> {
        let (name, spec) = self.secret(reference)?;
        if self.secrets.secrets.contains_key(&name) {
            let fields = Vec::from_iter(spec.fields.iter().map(String::as_str));
            reference.read(|_| secrets::reference::check_one_value(&name, &fields, None))?;
        }
        Ok((name, spec))
    }

    /// A secret that the gateway uses itself, outside any sandbox's request.
    pub fn gateway_secret(&mut self, name: &Spanned<String>) -> Result<Arc<str>, Diagnostic> {
        match self.single_secret(name)? {
            (_, spec) if spec.per_sandbox || spec.is_aws() => Err(name.error(
                "this needs a secret with one plain value, so not `per: sandbox` and not `aws`",
            )),
            _ if !secrets::hosts::bindings(self.secrets, name).is_empty() => Err(name.error(
                "a secret with `hosts` is only for services and other secrets, whose hosts are known",
            )),
            (name, _) => Ok(name),
        }
    }

    pub fn canary(&mut self, name: &Spanned<String>) -> Result<Arc<str>, Diagnostic> {
        match self.secret(name)?.1.fields.is_empty() {
            true => self.gateway_secret(name),
            false => Err(name.error("a canary is a secret of its own, without `fields`")),
        }
    }
}
