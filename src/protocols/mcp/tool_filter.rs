//! Which of a server's tools a sandbox is shown: those for which some call could be allowed.

use crate::common::Params;
use crate::protocols::matching::{Patterns, any_matches};

/// `None` stands for every tool.
pub type ToolNames = Option<Patterns>;

#[derive(Debug)]
pub struct ToolFilter {
    pub granted: Vec<ToolNames>,
    /// For each rule that denies tools whatever their arguments: the tools, and its exceptions.
    pub denied: Vec<(ToolNames, Vec<ToolNames>)>,
    pub params: Params,
}

impl ToolFilter {
    pub fn may_list(&self, name: &str) -> bool {
        let has = |t: &ToolNames| (t.as_ref()).is_none_or(|t| any_matches(t, name, &self.params));
        self.granted.iter().any(has)
            && !(self.denied.iter()).any(|(tools, except)| has(tools) && !except.iter().any(has))
    }
}
