//! The list of body protocols. The loader, the policy and the proxy reach each protocol through the
//! types here, which only dispatch. A new protocol also needs its key in the YAML type of a rule.

use super::git::{self, GitAction, GitRule, GitSyntax};
use super::graphql::{self, GraphqlAction, GraphqlRule, GraphqlSyntax};
use super::matching::{
    BodyValues, ExpectedValues, MatchMode, Patterns, RuleCompiler, ValuePattern,
};
use super::mcp::{self, McpRule, McpSyntax, ToolNames};
use super::{BufferedBody, RefusalBody, RemedyCondition, form, json};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::{Params, Refusal, Target};

pub use graphql::{find_aliased, is_endpoint as may_alias_fields};
pub use mcp::ToolFilter;

/// A protocol that splits a request into actions and has its own form of refusal. `json` and `form`
/// do neither: they match a body as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Git,
    Mcp,
    Graphql,
}

impl Protocol {
    /// If rules of several protocols read a request, the first here formats its refusal. git is
    /// last because a `git` rule often spans a whole host.
    pub const BY_PRECEDENCE: [Self; 3] = [Self::Mcp, Self::Graphql, Self::Git];

    /// `None` if the protocol has no form for refusing this request.
    pub fn refusal(
        self,
        target: &Target,
        body: &BufferedBody,
        code: &str,
        reason: &str,
    ) -> Option<RefusalBody> {
        match self {
            Self::Git => git::refusal(target, body, reason),
            Self::Mcp => mcp::refusal(target, body, code, reason),
            Self::Graphql => Some(graphql::refusal(body, code, reason)),
        }
    }

    /// Whether a request can rename the fields of its response.
    pub fn has_aliases(self) -> bool {
        self == Self::Graphql
    }

    /// How the path of a write ends, if the protocol fixes that.
    pub fn write_path_suffix(self) -> Option<&'static str> {
        (self == Self::Git).then_some(git::PUSH_SUFFIX)
    }
}

/// How much of a request's body the policy has to see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BodyNeed {
    Whole {
        max: usize,
    },
    /// The commands at the start of a push. The pack streams.
    GitCommands {
        max: usize,
    },
}

impl BodyNeed {
    pub fn of<'a>(
        mut conditions: impl Iterator<Item = &'a BodyCondition>,
        target: &Target,
        max: usize,
    ) -> Option<Self> {
        let only_git = conditions.all(|c| c.protocol() == Some(Protocol::Git));
        match only_git.then(|| git::body_need(target)) {
            Some(git::GitBodyNeed::Nothing) => None,
            Some(git::GitBodyNeed::Commands) => Some(Self::GitCommands { max }),
            Some(git::GitBodyNeed::Whole) | None => Some(Self::Whole { max }),
        }
    }
}

/// The protocol keys of a rule or of an `unless` entry, as the policy file has them.
#[derive(Clone, Copy)]
pub struct BodySyntax<'a> {
    pub json: &'a Option<Spanned<BodyValues>>,
    pub form: &'a Option<Spanned<BodyValues>>,
    pub git: &'a Option<Spanned<GitSyntax>>,
    pub mcp: &'a Option<Spanned<McpSyntax>>,
    pub graphql: &'a Option<Spanned<GraphqlSyntax>>,
}

/// Borrows a [`BodySyntax`] from a struct with the same fields. `#[serde(flatten)]` would lose
/// their positions.
macro_rules! body_syntax {
    ($typed:expr) => {
        $crate::protocols::BodySyntax {
            json: &$typed.json,
            form: &$typed.form,
            git: &$typed.git,
            mcp: &$typed.mcp,
            graphql: &$typed.graphql,
        }
    };
}
pub(crate) use body_syntax;

impl BodySyntax<'_> {
    pub fn compile(self, compiler: RuleCompiler) -> Result<Option<BodyCondition>, Diagnostic> {
        use BodyRule::{Form, Git, Graphql, Json, Mcp};
        let given = [
            (self.json.as_ref()).map(|t| (t.at, json::rule::compile(t, compiler).map(Json))),
            (self.form.as_ref()).map(|t| (t.at, form::rule::compile(t, compiler).map(Form))),
            (self.git.as_ref()).map(|t| (t.at, GitRule::compile(t, compiler).map(Git))),
            (self.mcp.as_ref()).map(|t| (t.at, McpRule::compile(t, compiler).map(Mcp))),
            (self.graphql.as_ref()).map(|t| (t.at, GraphqlRule::compile(t, compiler).map(Graphql))),
        ];
        let (mut given, mode) = (given.into_iter().flatten(), compiler.mode);
        match (given.next(), given.next()) {
            (None, _) => Ok(None),
            (Some((_, rule)), None) => Ok(Some(BodyCondition { mode, rule: rule? })),
            (_, Some((at, _))) => Err(at.error(
                "a rule has at most one of `json`, `form`, `git`, `mcp` and `graphql`; write two rules",
            )),
        }
    }

    /// Refuses a condition that is of use only under `allow`.
    pub fn check_for_ask_or_deny(self, compiled: &BodyCondition) -> Result<(), Diagnostic> {
        match (self.mcp, &compiled.rule) {
            (Some(typed), BodyRule::Mcp(rule)) => rule.check_not_empty(typed),
            _ => Ok(()),
        }
    }
}

/// A rule's compiled condition on the body.
#[derive(Debug)]
pub struct BodyCondition {
    pub mode: MatchMode,
    pub rule: BodyRule,
}

#[derive(Debug)]
pub enum BodyRule {
    Json(ExpectedValues),
    Form(ExpectedValues),
    Git(GitRule),
    Mcp(McpRule),
    Graphql(GraphqlRule),
}

impl BodyCondition {
    pub fn protocol(&self) -> Option<Protocol> {
        match self.rule {
            BodyRule::Json(_) | BodyRule::Form(_) => None,
            BodyRule::Git(_) => Some(Protocol::Git),
            BodyRule::Mcp(_) => Some(Protocol::Mcp),
            BodyRule::Graphql(_) => Some(Protocol::Graphql),
        }
    }

    /// `None` for a condition that matches each action separately.
    pub fn matches_body(
        &self,
        target: &Target,
        body: &BufferedBody,
        params: &Params,
    ) -> Option<Result<bool, Refusal>> {
        let (mode, query) = (self.mode, target.query());
        match &self.rule {
            BodyRule::Json(values) => {
                let value_at = |pointer: &str| body.json_at(pointer, query);
                Some(json::rule::body_matches(
                    values,
                    body.json().ok(),
                    value_at,
                    query,
                    mode,
                    params,
                ))
            }
            BodyRule::Form(values) => Some(values.all(|name, expect| {
                let value = body.form_field(name, query)?;
                Ok(form::rule::matches(expect, value, mode, params))
            })),
            _ => None,
        }
    }

    pub fn matches_action(&self, action: RequestAction, params: &Params) -> Result<bool, Refusal> {
        let mode = self.mode;
        match (&self.rule, action.git, action.mcp, action.graphql) {
            (BodyRule::Git(rule), Some(action), ..) => Ok(rule.matches(action, mode, params)),
            (BodyRule::Mcp(rule), _, Some(action), _) => rule.matches(action, mode, params),
            (BodyRule::Graphql(rule), .., Some(action)) => rule.matches(action, mode, params),
            _ => Ok(mode == MatchMode::AnyReading),
        }
    }

    /// An `ask` rule also matches actions that it does not name, in case of doubt. An approval
    /// under it does not let those through.
    pub fn can_grant(&self, action: RequestAction, params: &Params) -> bool {
        match (&self.rule, action.git, action.mcp) {
            (BodyRule::Git(rule), Some(action), _) => {
                rule.matches(action, MatchMode::EveryReading, params)
            }
            (BodyRule::Mcp(_), _, Some(action)) => *action != mcp::McpAction::Other,
            _ => true,
        }
    }

    /// An `allow` condition for just the requests that a client sends before those of this one.
    pub fn handshake(&self) -> Option<Self> {
        let rule = match &self.rule {
            BodyRule::Git(rule) => BodyRule::Git(rule.handshake()?),
            BodyRule::Mcp(_) => BodyRule::Mcp(McpRule::default()),
            _ => return None,
        };
        let mode = MatchMode::EveryReading;
        Some(Self { mode, rule })
    }

    pub fn patterns(&self) -> Vec<&ValuePattern> {
        match &self.rule {
            BodyRule::Json(values) | BodyRule::Form(values) => values.patterns().collect(),
            BodyRule::Git(rule) => rule.patterns().collect(),
            BodyRule::Mcp(rule) => rule.patterns().collect(),
            BodyRule::Graphql(rule) => rule.patterns().collect(),
        }
    }

    /// Whether it asks only for the names of refs, tools or fields, and for no values.
    pub fn is_by_name_only(&self) -> bool {
        match &self.rule {
            BodyRule::Json(_) | BodyRule::Form(_) => false,
            BodyRule::Git(_) => true,
            BodyRule::Mcp(rule) => rule.arguments.is_empty(),
            BodyRule::Graphql(rule) => rule.arguments.is_empty(),
        }
    }

    /// The parts of a body that it reads, as a refusal names them.
    pub fn describe_inputs(&self) -> Vec<String> {
        let (BodyRule::Json(values) | BodyRule::Form(values)) = &self.rule else {
            return vec!["the body".to_owned()];
        };
        Vec::from_iter(values.0.iter().map(|(at, _)| format!("the body's `{at}`")))
    }

    /// The patterns that a refusal may quote as allowed instead. See `RequestAction::hint`.
    pub fn quotable_patterns(&self) -> Option<&str> {
        match &self.rule {
            BodyRule::Git(rule) => rule.pushable_refs(),
            _ => None,
        }
    }

    pub fn is_about_tools(&self) -> bool {
        matches!(self.rule, BodyRule::Mcp(_))
    }

    /// The MCP tools whose calls it may match.
    pub fn tools(&self) -> ToolNames {
        match &self.rule {
            BodyRule::Mcp(rule) => Some(rule.tools.clone()),
            BodyRule::Git(_) => Some(Patterns::default()),
            _ => None,
        }
    }
}

/// A request, parsed by each protocol that some rule reads it as.
pub struct ParsedRequest<'a> {
    git: Option<git::GitRequest>,
    mcp: Option<mcp::McpRequest<'a>>,
    graphql: Option<Vec<graphql::Operation>>,
}

impl<'a> ParsedRequest<'a> {
    pub fn parse(
        target: &Target,
        body: &'a BufferedBody,
        overrides_method: bool,
        wanted: impl Fn(Protocol) -> bool,
    ) -> Result<Self, Refusal> {
        if overrides_method && wanted(Protocol::Git) {
            return Err(Refusal::BadRequest("git takes no method override".into()));
        }
        Ok(Self {
            git: (wanted(Protocol::Git).then(|| git::read(target, body))).transpose()?,
            mcp: (wanted(Protocol::Mcp).then(|| mcp::read(target, body))).transpose()?,
            graphql: (wanted(Protocol::Graphql).then(|| graphql::read(target, body)))
                .transpose()?,
        })
    }

    /// At least one. No body has several actions in two protocols, so the product stays small.
    pub fn actions(&self, target: &Target) -> Vec<RequestAction<'_>> {
        fn or_none<T>(items: impl Iterator<Item = T>) -> Vec<Option<T>> {
            let items: Vec<_> = items.map(Some).collect();
            if items.is_empty() { vec![None] } else { items }
        }
        let mut actions = Vec::new();
        let messages = or_none(self.mcp.iter().flat_map(|mcp| mcp.actions()));
        let fields = or_none(self.graphql.iter().flatten().flat_map(GraphqlAction::all));
        for git in or_none(self.git.iter().flat_map(|git| GitAction::all(git, target))) {
            for &mcp in &messages {
                let action = |&graphql| RequestAction { git, mcp, graphql };
                actions.extend(fields.iter().map(action));
            }
        }
        actions
    }

    pub fn may_list_tools(&self) -> bool {
        self.mcp.as_ref().is_some_and(|mcp| mcp.may_list_tools())
    }
}

/// One thing that a request does, as each protocol reads it: one ref of a push, one message of a
/// batch, or one root field of an operation.
#[derive(Clone, Copy, Default)]
pub struct RequestAction<'a> {
    git: Option<GitAction<'a>>,
    mcp: Option<&'a mcp::McpAction<'a>>,
    graphql: Option<GraphqlAction<'a>>,
}

impl RequestAction<'_> {
    /// Refuses an action about which `conditions` cannot tell what it does.
    pub fn check_readable<'c>(
        self,
        conditions: impl Iterator<Item = &'c BodyCondition>,
    ) -> Result<(), Refusal> {
        let rules = conditions.filter_map(|condition| match &condition.rule {
            BodyRule::Graphql(rule) => Some(rule),
            _ => None,
        });
        (self.graphql).map_or(Ok(()), |action| action.check_listed(rules))
    }

    /// Words to follow "the policy does not allow". They name what is acted on, but no value.
    pub fn describe(self) -> Option<String> {
        (self.graphql.map(GraphqlAction::describe))
            .or_else(|| self.mcp?.describe())
            .or_else(|| self.git?.describe())
    }

    /// A sentence on what is allowed instead, from the `quotable_patterns` of the rules.
    pub fn hint(self, allowed: &[String]) -> Option<String> {
        self.git?.hint(allowed)
    }

    /// The condition of the narrowest rule that allows it.
    pub fn remedy(self, target: &Target) -> Option<RemedyCondition> {
        (self.git.and_then(|action| action.remedy(target)))
            .or_else(|| self.mcp?.remedy())
            .or_else(|| self.graphql?.remedy())
    }
}

/// The condition of the narrowest rule for a request on a path that has no conditional rule yet.
pub fn first_remedy(target: &Target, body: &BufferedBody) -> Option<RemedyCondition> {
    match git::read(target, body) {
        Ok(git::GitRequest::Fetch) if git::is_smart_fetch(target) => Some(RemedyCondition::Fetch),
        // A rule on just the path of a push would let any ref through.
        _ if git::is_push_path(target) => None,
        _ => Some(RemedyCondition::None),
    }
}
