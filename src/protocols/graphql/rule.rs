//! The `graphql` key of a rule: its syntax, the actions that it matches, and their names in
//! refusals.

use schemars::JsonSchema;
use serde::Deserialize;

use super::document::OperationType::{Mutation, Query, Subscription};
use super::document::{Operation, OperationType, RootField};
use crate::common::spanned::{Diagnostic, List, Spanned};
use crate::common::{Params, Refusal};
use crate::protocols::json::rule::{arguments_match, compile_arguments};
use crate::protocols::matching::{
    BodyValues, ExpectedValues, MatchMode, Patterns, RuleCompiler, ValuePattern, any_matches,
};
use crate::protocols::{RemedyCondition, unreadable, with_name};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename = "Graphql")]
pub struct GraphqlSyntax {
    /// Types of operation. Default: any.
    operation: List<OperationType>,
    /// Patterns for the names of root fields. Default: any.
    fields: List<String>,
    /// Arguments of those fields, by name or JSON Pointer, and what each must hold.
    arguments: BodyValues,
    /// The hashes or ids of persisted queries, which come without text.
    persisted: List<String>,
}

#[derive(Debug)]
pub struct GraphqlRule {
    pub operations: Vec<OperationType>,
    fields: Patterns,
    pub arguments: ExpectedValues,
    persisted: Vec<String>,
}

/// A part of a request that is judged separately.
#[derive(Clone, Copy)]
pub enum GraphqlAction<'a> {
    Persisted(&'a str),
    Field(OperationType, &'a RootField),
}

impl GraphqlRule {
    pub fn compile(
        typed: &Spanned<GraphqlSyntax>,
        compiler: RuleCompiler,
    ) -> Result<Self, Diagnostic> {
        let reads_text =
            typed.operation.at.or(typed.fields.at).is_some() || !typed.arguments.0.is_empty();
        if !reads_text && typed.persisted.items.is_empty() {
            let why = "give `operation`, `fields`, `arguments` or `persisted`";
            return Err(typed.at.error(why));
        }
        let ids = typed.persisted.items.iter();
        Ok(Self {
            operations: match typed.operation.at {
                None if reads_text => vec![Query, Mutation, Subscription],
                _ => typed.operation.items.iter().map(|k| k.value).collect(),
            },
            fields: match typed.fields.at {
                Some(_) => compiler.patterns(&typed.fields)?,
                None => compiler.match_all(typed.at)?,
            },
            arguments: compile_arguments(&typed.arguments, compiler)?,
            persisted: (ids.map(|id| id.trim_start_matches("sha256:").to_owned())).collect(),
        })
    }

    pub fn matches(
        &self,
        action: GraphqlAction,
        mode: MatchMode,
        params: &Params,
    ) -> Result<bool, Refusal> {
        match action {
            GraphqlAction::Persisted(id) => Ok(self.lists(id)),
            GraphqlAction::Field(kind, _) if !self.operations.contains(&kind) => Ok(false),
            GraphqlAction::Field(_, field) => {
                let (name, arguments) = (&field.name, field.arguments());
                // Clients add `__typename` by themselves, and it runs nothing.
                Ok((name == "__typename" && mode == MatchMode::EveryReading)
                    || (any_matches(&self.fields, name, params)
                        && arguments_match(&self.arguments, arguments, mode, params)?))
            }
        }
    }

    pub fn patterns(&self) -> impl Iterator<Item = &ValuePattern> {
        self.fields.iter().chain(self.arguments.patterns())
    }

    fn lists(&self, id: &str) -> bool {
        self.persisted.iter().any(|listed| listed == id)
    }
}

impl<'a> GraphqlAction<'a> {
    pub fn all(operation: &'a Operation) -> Vec<Self> {
        match operation {
            Operation::Persisted { id } => vec![Self::Persisted(id)],
            Operation::Written { kind, fields } => {
                fields.iter().map(|f| Self::Field(*kind, f)).collect()
            }
        }
    }

    /// A persisted query has no text to judge, so one of `rules` must list it.
    pub fn check_listed<'r>(
        self,
        mut rules: impl Iterator<Item = &'r GraphqlRule>,
    ) -> Result<(), Refusal> {
        match self {
            Self::Persisted(id) if !rules.any(|rule| rule.lists(id)) => Err(unreadable(
                "it names a persisted query that the policy does not list; send the query's text",
            )),
            _ => Ok(()),
        }
    }

    pub fn describe(self) -> String {
        match self {
            Self::Persisted(_) => "this persisted query".into(),
            Self::Field(Query, field) => with_name("this query of", &field.name),
            Self::Field(Mutation, field) => with_name("this mutation of", &field.name),
            Self::Field(Subscription, field) => with_name("this subscription to", &field.name),
        }
    }

    pub fn remedy(self) -> Option<RemedyCondition> {
        let Self::Field(kind, field) = self else {
            return None;
        };
        let operation = match kind {
            Query => "query",
            Mutation => "mutation",
            Subscription => "subscription",
        };
        Some(RemedyCondition::Field(operation, field.name.clone()))
    }
}
