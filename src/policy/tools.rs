//! Which of an MCP server's tools a sandbox is shown: those that some call could get through.

use http::Method;

use super::body::Candidate;
use super::content::{Content, Patterns, Shape, any};
use super::facts::Facts;
use super::{Kind, Policy, Protocol, Rule, Service};
use crate::common::sandbox::Params;

/// `None` stands for every tool.
type Tools = Option<Patterns>;

#[derive(Debug)]
pub struct ToolFilter {
    granted: Vec<Tools>,
    /// Tools that are refused whatever their arguments, each with those that may be excused.
    denied: Vec<(Tools, Vec<Tools>)>,
    params: Params,
}

impl ToolFilter {
    pub fn may_list(&self, name: &str) -> bool {
        let has = |tools: &Tools| (tools.as_ref()).is_none_or(|t| any(t, name, &self.params));
        self.granted.iter().any(has)
            && !(self.denied.iter()).any(|(tools, excused)| has(tools) && !excused.iter().any(has))
    }

    pub(super) fn new(candidates: &[Candidate], params: &Params) -> Self {
        let (mut granted, mut denied) = (Vec::new(), Vec::new());
        for Candidate { rule, excuses, .. } in candidates {
            let content = rule.fields.content.as_deref();
            let by_name_alone = content.is_none_or(
                |content| matches!(&content.shape, Shape::Mcp(mcp) if mcp.arguments.0.is_empty()),
            );
            if rule.effect.kind() != Kind::Deny {
                granted.push(content.and_then(tools));
            } else if by_name_alone {
                let excused = excuses.iter().map(|&content| tools(content));
                denied.push((content.and_then(tools), excused.collect()));
            }
        }
        let params = params.clone();
        Self {
            granted,
            denied,
            params,
        }
    }

    /// A list that comes on a GET's stream was asked for by a POST, perhaps to another path.
    pub(super) fn of_service(policy: &Policy, service: &Service, facts: &Facts) -> Self {
        let first = (policy.rules).partition_point(|rule| rule.service.index < service.index);
        let own =
            (policy.rules.iter().skip(first)).take_while(|r| r.service.index == service.index);
        let applies = |rule: &&Rule| {
            let speaks = || rule.contents().any(|c| c.protocol() == Some(Protocol::Mcp));
            (speaks() && rule.fields.matches(facts))
                || (rule.contents().next().is_none() && rule.matches(&Method::POST, facts))
        };
        let candidates: Vec<_> = own.filter(applies).map(Candidate::supposed).collect();
        Self::new(&candidates, facts.caller.params)
    }
}

fn tools(content: &Content) -> Tools {
    match &content.shape {
        Shape::Mcp(mcp) => Some(mcp.tools.clone()),
        Shape::Git(_) => Some(Patterns::default()),
        _ => None,
    }
}
