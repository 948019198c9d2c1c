//! Builds the filter for a list of tools from the rules that would judge calls of those tools.

use http::Method;

use super::candidates::Candidates;
use super::view::Evaluation;
use crate::policy::{Rule, RuleKind, Service};
use crate::protocols::{BodyCondition, ToolFilter};

impl Evaluation<'_> {
    pub fn tool_filter(&self, candidates: &Candidates, service: &Service) -> ToolFilter {
        let facts = &self.facts;
        let (mut granted, mut denied) = (Vec::new(), Vec::new());
        let mut add = |rule: &Rule, exceptions: &[&BodyCondition]| {
            let condition = rule.conditions.body();
            let tools = condition.and_then(BodyCondition::tools);
            if rule.effect.kind() != RuleKind::Deny {
                granted.push(tools);
            } else if condition.is_none_or(|c| c.is_about_tools() && c.is_by_name_only()) {
                denied.push((tools, exceptions.iter().map(|e| e.tools()).collect()));
            }
        };
        if facts.target.method() == Method::GET {
            // A list on a GET's event stream was requested by a POST, perhaps to another path.
            for rule in self.view.policy.rules_of(service) {
                let is_about_tools = rule.body_conditions().any(BodyCondition::is_about_tools);
                if (is_about_tools && rule.conditions.matches(facts))
                    || (!rule.reads_body() && rule.matches(&Method::POST, facts))
                {
                    let exceptions = rule.unless.iter().filter_map(|e| e.conditions.body());
                    add(rule, &Vec::from_iter(exceptions));
                }
            }
        } else {
            candidates.0.iter().for_each(|c| add(c.rule, &c.exceptions));
        }
        if self.view.is_report_only(&self.groups) {
            granted.push(None);
        }
        ToolFilter {
            others: Vec::new(),
            granted,
            denied,
            params: facts.caller.params.clone(),
        }
    }
}
