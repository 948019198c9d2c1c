//! The `mcp` key of a rule: its syntax, the actions that it matches, and their names in refusals.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::request::McpAction;
use crate::common::spanned::{Diagnostic, List, Spanned};
use crate::common::{Params, Refusal};
use crate::protocols::json::rule::{arguments_match, compile_arguments};
use crate::protocols::matching::{
    BodyValues, ExpectedValues, MatchMode, Patterns, RuleCompiler, ValuePattern, any_matches,
    percent_decode,
};
use crate::protocols::{RemedyCondition, with_name};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename = "Mcp")]
pub struct McpSyntax {
    /// Patterns for the names of tools.
    tools: List<String>,
    /// Patterns for the URIs of resources.
    resources: List<String>,
    /// Patterns for the names of prompts.
    prompts: List<String>,
    /// Arguments of those tools and prompts, by name or JSON Pointer, and what each must hold.
    arguments: BodyValues,
}

/// Under `allow`, even the default rule matches the handshake and other housekeeping.
#[derive(Debug, Default)]
pub struct McpRule {
    pub tools: Patterns,
    resources: Patterns,
    prompts: Patterns,
    pub arguments: ExpectedValues,
}

impl McpRule {
    pub fn compile(typed: &Spanned<McpSyntax>, compiler: RuleCompiler) -> Result<Self, Diagnostic> {
        let mut rule = Self {
            tools: compiler.patterns(&typed.tools)?,
            resources: compiler.patterns(&typed.resources)?,
            prompts: compiler.patterns(&typed.prompts)?,
            arguments: compile_arguments(&typed.arguments, compiler)?,
        };
        if !rule.arguments.is_empty() && typed.tools.at.or(typed.prompts.at).is_none() {
            rule.tools = compiler.match_all(typed.at)?;
        }
        Ok(rule)
    }

    /// An `ask` or `deny` rule does not match housekeeping, so it has to name something.
    pub fn check_not_empty(&self, typed: &Spanned<McpSyntax>) -> Result<(), Diagnostic> {
        let why = "this matches nothing; give `tools`, `resources` or `prompts`";
        match self.tools.is_empty() && self.resources.is_empty() && self.prompts.is_empty() {
            true => Err(typed.at.error(why)),
            false => Ok(()),
        }
    }

    pub fn matches(
        &self,
        action: &McpAction,
        mode: MatchMode,
        params: &Params,
    ) -> Result<bool, Refusal> {
        let in_doubt = mode == MatchMode::AnyReading;
        let call_matches = |names, name, arguments| {
            Ok(any_matches(names, name, params)
                && arguments_match(&self.arguments, arguments, mode, params)?)
        };
        match action {
            McpAction::Housekeeping | McpAction::ListTools => Ok(!in_doubt),
            McpAction::Tool { name, arguments } => call_matches(&self.tools, name, *arguments),
            McpAction::Prompt { name, arguments } => call_matches(&self.prompts, name, *arguments),
            McpAction::Resource { uri } => Ok(any_matches(&self.resources, uri, params)
                || (in_doubt && any_matches(&self.resources, &percent_decode(uri), params))),
            McpAction::Other => Ok(in_doubt),
        }
    }

    pub fn patterns(&self) -> impl Iterator<Item = &ValuePattern> {
        let names = self.tools.iter().chain(&*self.resources);
        names.chain(&*self.prompts).chain(self.arguments.patterns())
    }
}

impl McpAction<'_> {
    pub fn describe(&self) -> Option<String> {
        Some(match self {
            Self::Tool { name, .. } => with_name("this call of the tool", name),
            Self::Prompt { name, .. } => with_name("this use of the prompt", name),
            Self::Resource { .. } => "reading this resource".into(),
            Self::Other => "this MCP method".into(),
            Self::Housekeeping | Self::ListTools => return None,
        })
    }

    pub fn remedy(&self) -> Option<RemedyCondition> {
        match self {
            Self::Tool { name, .. } => Some(RemedyCondition::Tool(name.to_string())),
            Self::Prompt { name, .. } => Some(RemedyCondition::Prompt(name.to_string())),
            _ => None,
        }
    }
}

/// `None` stands for every tool.
pub type ToolNames = Option<Patterns>;

/// Which of a server's tools a sandbox is shown: those for which some call could be allowed.
#[derive(Debug)]
pub struct ToolFilter {
    pub granted: Vec<ToolNames>,
    /// For each rule that denies tools whatever their arguments: the tools, and its exceptions.
    pub denied: Vec<(ToolNames, Vec<ToolNames>)>,
    pub params: Params,
    /// Further filters that a tool must pass.
    pub others: Vec<Arc<Self>>,
}

impl ToolFilter {
    pub fn both(one: Arc<Self>, other: Arc<Self>) -> Self {
        Self {
            granted: vec![None],
            denied: Vec::new(),
            params: Params::new(),
            others: vec![one, other],
        }
    }
    pub fn may_list(&self, name: &str) -> bool {
        let has = |t: &ToolNames| (t.as_ref()).is_none_or(|t| any_matches(t, name, &self.params));
        self.granted.iter().any(has)
            && self.others.iter().all(|other| other.may_list(name))
            && !(self.denied.iter()).any(|(tools, except)| has(tools) && !except.iter().any(has))
    }
}
