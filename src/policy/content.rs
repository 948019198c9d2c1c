//! A rule's condition on what a request does: `json`, `form`, `git`, `mcp` or `graphql`.

use std::sync::Arc;

use super::action::{Action, GitStep, GraphqlStep};
use super::expect::Expectations;
use super::facts::Facts;
use super::fields::decode;
use super::{Match, ValuePattern};
use crate::common::refusal::Refusal;
use crate::common::sandbox::Params;
use crate::protocols::git::Change;
use crate::protocols::{Body, graphql, mcp};

#[derive(Debug)]
pub struct Content {
    pub mode: Match,
    pub shape: Shape,
}

#[derive(Debug)]
pub enum Shape {
    Json(Expectations),
    Form(Expectations),
    Git(GitRule),
    Mcp(McpRule),
    Graphql(GraphqlRule),
}

/// A protocol that has its own form for a refusal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Git,
    Mcp,
    Graphql,
}

pub type Patterns = Arc<[ValuePattern]>;

#[derive(Debug, Default)]
pub struct GitRule {
    pub fetch: bool,
    /// What a client asks on its way to a push.
    pub before_push: bool,
    pub push: Patterns,
    pub delete: Patterns,
    pub lfs_upload: bool,
    /// `push` as the policy has it, for a refusal to quote.
    pub push_text: Box<str>,
}

#[derive(Debug, Default)]
pub struct McpRule {
    pub tools: Patterns,
    pub resources: Patterns,
    pub prompts: Patterns,
    pub arguments: Expectations,
}

#[derive(Debug)]
pub struct GraphqlRule {
    pub operations: Vec<graphql::Kind>,
    pub fields: Patterns,
    pub arguments: Expectations,
    pub persisted: Vec<String>,
}

impl Content {
    pub fn protocol(&self) -> Option<Protocol> {
        match self.shape {
            Shape::Json(_) | Shape::Form(_) => None,
            Shape::Git(_) => Some(Protocol::Git),
            Shape::Mcp(_) => Some(Protocol::Mcp),
            Shape::Graphql(_) => Some(Protocol::Graphql),
        }
    }

    pub fn patterns(&self) -> Vec<&ValuePattern> {
        let (lists, values): (&[&Patterns], _) = match &self.shape {
            Shape::Json(values) | Shape::Form(values) => (&[], Some(values)),
            Shape::Git(git) => (&[&git.push, &git.delete], None),
            Shape::Mcp(mcp) => (
                &[&mcp.tools, &mcp.resources, &mcp.prompts],
                Some(&mcp.arguments),
            ),
            Shape::Graphql(graphql) => (&[&graphql.fields], Some(&graphql.arguments)),
        };
        let listed = lists.iter().flat_map(|&list| list.iter());
        (listed.chain(values.into_iter().flat_map(Expectations::patterns))).collect()
    }

    /// The answer of `json` and `form`, which is the same for every action in the body.
    pub(super) fn holds_for_body(
        &self,
        body: &Body,
        facts: &Facts,
    ) -> Option<Result<bool, Refusal>> {
        let (mode, params, query) = (self.mode, facts.caller.params, facts.target.query());
        match &self.shape {
            Shape::Json(values) => Some(values.all(|pointer, expect| {
                Ok(expect.holds_for_json(body.json_at(pointer, query)?, mode, params))
            })),
            Shape::Form(values) => Some(values.all(|name, expect| {
                Ok(expect.holds_for_field(body.form_field(name, query)?, mode, params))
            })),
            _ => None,
        }
    }

    pub(super) fn holds_for(&self, action: Action, params: &Params) -> Result<bool, Refusal> {
        let mode = self.mode;
        match (&self.shape, action.git, action.mcp, action.graphql) {
            (Shape::Git(rule), Some(step), ..) => Ok(rule.holds_for(step, mode, params)),
            (Shape::Mcp(rule), _, Some(call), _) => rule.holds_for(call, mode, params),
            (Shape::Graphql(rule), .., Some(step)) => rule.holds_for(step, mode, params),
            _ => Ok(mode == Match::Possibly),
        }
    }

    /// An `ask` rule also catches what it is only in doubt about, but does not let that out.
    pub(super) fn can_grant(&self, action: Action, params: &Params) -> bool {
        match (&self.shape, action.git, action.mcp) {
            (Shape::Git(rule), Some(step), _) => rule.holds_for(step, Match::Surely, params),
            (Shape::Mcp(_), _, Some(call)) => *call != mcp::Action::Other,
            _ => true,
        }
    }
}

impl GitRule {
    fn holds_for(&self, step: GitStep, mode: Match, params: &Params) -> bool {
        let doubt = mode == Match::Possibly;
        match step {
            GitStep::Fetch => self.fetch,
            GitStep::BeforePush => self.before_push,
            GitStep::LfsUpload => self.lfs_upload,
            GitStep::Push(name, Change::Delete) => {
                any(&self.delete, name, params) || (doubt && any(&self.push, name, params))
            }
            GitStep::Push(name, _) => any(&self.push, name, params),
            // WebDAV and a forge's own pages read and write refs in ways that we do not follow.
            GitStep::Other { writes: false } => doubt && self.fetch,
            GitStep::Other { writes: true } => {
                doubt && !(self.push.is_empty() && self.delete.is_empty())
            }
        }
    }
}

impl McpRule {
    fn holds_for(&self, call: &mcp::Action, mode: Match, params: &Params) -> Result<bool, Refusal> {
        let doubt = mode == Match::Possibly;
        let called = |names, name, arguments| {
            Ok(any(names, name, params) && self.arguments.hold_in(arguments, mode, params)?)
        };
        match call {
            mcp::Action::Housekeeping | mcp::Action::ListTools => Ok(!doubt),
            mcp::Action::Tool { name, arguments } => called(&self.tools, name, *arguments),
            mcp::Action::Prompt { name, arguments } => called(&self.prompts, name, *arguments),
            mcp::Action::Resource { uri } => Ok(any(&self.resources, uri, params)
                || (doubt && any(&self.resources, &decode(uri), params))),
            mcp::Action::Other => Ok(doubt),
        }
    }
}

impl GraphqlRule {
    fn holds_for(&self, step: GraphqlStep, mode: Match, params: &Params) -> Result<bool, Refusal> {
        Ok(match step {
            GraphqlStep::Persisted(id) => self.persisted.iter().any(|listed| listed == id),
            GraphqlStep::Field(kind, _) if !self.operations.contains(&kind) => false,
            // Clients add it on their own, and it runs nothing.
            GraphqlStep::Field(_, field) if field.name == "__typename" && mode == Match::Surely => {
                true
            }
            GraphqlStep::Field(_, field) => {
                any(&self.fields, &field.name, params)
                    && self.arguments.hold_in(field.arguments(), mode, params)?
            }
        })
    }
}

pub(super) fn any(patterns: &[ValuePattern], text: &str, params: &Params) -> bool {
    patterns.iter().any(|pattern| pattern.holds(text, params))
}
