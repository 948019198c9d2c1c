//! The separate things that one request does: each ref of a push, each message of a batch, each
//! root field of an operation.

use super::Protocol;
use super::facts::Facts;
use crate::common::refusal::Refusal;
use crate::common::text::cut;
use crate::protocols::git::{Change, Git};
use crate::protocols::graphql::{Field, Kind, Operation};
use crate::protocols::{Body, git, graphql, mcp};

/// One thing that a request does, in the terms of each protocol that a rule reads it by.
#[derive(Clone, Copy, Default)]
pub struct Action<'a> {
    pub git: Option<GitStep<'a>>,
    pub mcp: Option<&'a mcp::Action<'a>>,
    pub graphql: Option<GraphqlStep<'a>>,
}

#[derive(Clone, Copy)]
pub enum GitStep<'a> {
    Fetch,
    BeforePush,
    Push(&'a str, Change),
    LfsUpload,
    Other { writes: bool },
}

#[derive(Clone, Copy)]
pub enum GraphqlStep<'a> {
    Persisted(&'a str),
    Field(Kind, &'a Field),
}

/// A request as the protocols read it.
pub struct Parsed<'a> {
    git: Option<Git>,
    pub mcp: Option<mcp::Mcp<'a>>,
    graphql: Option<Vec<Operation>>,
    writes: bool,
}

impl<'a> Parsed<'a> {
    pub fn read(
        facts: &Facts,
        body: &'a Body,
        wanted: impl Fn(Protocol) -> bool,
    ) -> Result<Self, Refusal> {
        let target = facts.target;
        if wanted(Protocol::Git) && facts.methods().any(|method| method != target.method()) {
            return Err(Refusal::BadRequest("git takes no method override".into()));
        }
        Ok(Self {
            git: (wanted(Protocol::Git).then(|| git::read(target, body))).transpose()?,
            mcp: (wanted(Protocol::Mcp).then(|| mcp::read(target, body))).transpose()?,
            graphql: (wanted(Protocol::Graphql).then(|| graphql::read(target, body)))
                .transpose()?,
            writes: !target.method().is_safe(),
        })
    }

    /// No body holds several actions in two protocols at once, so these lists never multiply.
    pub fn actions(&self) -> Vec<Action<'_>> {
        let mut actions = Vec::new();
        let calls = or_none(self.mcp.iter().flat_map(|mcp| mcp.actions()));
        let steps = or_none(self.graphql.iter().flatten().flat_map(graphql_steps));
        for git in or_none(self.git.iter().flat_map(|git| self.git_steps(git))) {
            for &mcp in &calls {
                actions.extend(steps.iter().map(|&graphql| Action { git, mcp, graphql }));
            }
        }
        actions
    }

    fn git_steps<'g>(&self, git: &'g Git) -> Vec<GitStep<'g>> {
        match git {
            Git::Fetch => vec![GitStep::Fetch],
            Git::BeforePush => vec![GitStep::BeforePush],
            Git::Push(push) => (push.commands.iter())
                .map(|command| GitStep::Push(&command.name, command.change))
                .collect(),
            Git::LfsUpload => vec![GitStep::LfsUpload],
            Git::Other => vec![GitStep::Other {
                writes: self.writes,
            }],
        }
    }
}

fn graphql_steps(operation: &Operation) -> Vec<GraphqlStep<'_>> {
    match operation {
        Operation::Persisted { id } => vec![GraphqlStep::Persisted(id)],
        Operation::Written { kind, fields } => (fields.iter())
            .map(|field| GraphqlStep::Field(*kind, field))
            .collect(),
    }
}

fn or_none<T>(items: impl Iterator<Item = T>) -> Vec<Option<T>> {
    let items: Vec<_> = items.map(Some).collect();
    if items.is_empty() { vec![None] } else { items }
}

impl Action<'_> {
    /// Words that can follow "the policy does not allow". They name what is acted on, but no value.
    pub fn describe(&self) -> Option<String> {
        let named = |what: &str, name: &str| format!("{what} `{}`", cut(name, 200));
        Some(match (self.graphql, self.mcp, self.git) {
            (Some(GraphqlStep::Persisted(_)), ..) => "this persisted query".into(),
            (Some(GraphqlStep::Field(kind, field)), ..) => {
                let what = match kind {
                    Kind::Query => "this query of",
                    Kind::Mutation => "this mutation of",
                    Kind::Subscription => "this subscription to",
                };
                named(what, &field.name)
            }
            (_, Some(mcp::Action::Tool { name, .. }), _) => named("this call of the tool", name),
            (_, Some(mcp::Action::Prompt { name, .. }), _) => named("this use of the prompt", name),
            (_, Some(mcp::Action::Resource { .. }), _) => "reading this resource".into(),
            (_, Some(mcp::Action::Other), _) => "this MCP method".into(),
            (.., Some(GitStep::Fetch)) => "fetching this repository".into(),
            (.., Some(GitStep::BeforePush)) => "pushing to this repository".into(),
            (.., Some(GitStep::Push(name, Change::Delete))) => named("deleting", name),
            (.., Some(GitStep::Push(name, _))) => named("pushing to", name),
            (.., Some(GitStep::LfsUpload)) => "LFS uploads and locks in this repository".into(),
            _ => return None,
        })
    }
}
