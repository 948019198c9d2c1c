//! Compiles the conditions that a rule, or an entry of `unless`, puts on a request.

use crate::common::spanned::{Diagnostic, List, Map, Spanned, Text};
use crate::config::settings::{LongRuleSyntax, UnlessSyntax};
use crate::config::values;
use crate::policy::{Exception, MatchMode, RequestPattern, RuleConditions};
use crate::protocols::matching::{PatternBudget, RuleCompiler};
use crate::protocols::{BodySyntax, body_syntax};

#[derive(Default)]
pub struct ConditionCompiler {
    budget: PatternBudget,
    /// Every name in an `after`, to be checked once all services are known.
    pub after_names: Vec<Spanned<String>>,
    /// What the file's services have before their names.
    pub service_prefix: String,
}

/// Borrows the keys that a rule and an `unless` entry share. `flatten` would lose their positions.
macro_rules! keys {
    ($typed:expr) => {
        TypedConditions {
            query: &$typed.query,
            headers: &$typed.headers,
            after: &$typed.after,
            body: body_syntax!($typed),
        }
    };
}

struct TypedConditions<'a> {
    query: &'a Map<Spanned<Text>>,
    headers: &'a Map<Spanned<Text>>,
    after: &'a List<String>,
    body: BodySyntax<'a>,
}

impl ConditionCompiler {
    pub fn request(
        &mut self,
        text: &Spanned<String>,
        mode: MatchMode,
    ) -> Result<RequestPattern, Diagnostic> {
        let pattern = text.read(|text| RequestPattern::parse(text, mode))?;
        text.read(|_| self.budget.spend(pattern.weight()))?;
        Ok(pattern)
    }

    pub fn of_rule(
        &mut self,
        typed: &LongRuleSyntax,
        mode: MatchMode,
    ) -> Result<RuleConditions, Diagnostic> {
        self.compile(keys!(typed), mode)
    }

    pub fn exception(&mut self, typed: &Spanned<UnlessSyntax>) -> Result<Exception, Diagnostic> {
        let conditions = self.compile(keys!(typed), MatchMode::EveryReading)?;
        let request = match &typed.request {
            Some(request) => Some(self.request(request, MatchMode::EveryReading)?),
            None if conditions.is_empty() => {
                let why = "this would excuse every request; give `request` or another condition";
                return Err(typed.error(why));
            }
            None => None,
        };
        Ok(Exception {
            request,
            conditions,
        })
    }

    fn compile(
        &mut self,
        typed: TypedConditions,
        mode: MatchMode,
    ) -> Result<RuleConditions, Diagnostic> {
        let budget = &self.budget;
        let compiler = RuleCompiler { mode, budget };
        let pattern = |text: &Spanned<Text>| text.read(|text| compiler.pattern(&text.0));
        let mut conditions = RuleConditions::default();
        for (name, value) in &typed.query.0 {
            let name = name.read(|name| values::parameter(name))?.to_owned();
            conditions.query.push((name, pattern(value)?));
        }
        for (name, value) in &typed.headers.0 {
            let name = name.read(|name| values::header(name))?;
            conditions.headers.push((name, pattern(value)?));
        }
        if let Some(at) = typed.after.at.filter(|_| typed.after.items.is_empty()) {
            return Err(at.error("`after` needs the name of a service"));
        }
        let mut after = typed.after.items.clone();
        (after.iter_mut()).for_each(|name| name.value.insert_str(0, &self.service_prefix));
        conditions.after = after.iter().map(|name| name.as_str().into()).collect();
        self.after_names.extend(after);
        conditions.body = typed.body.compile(compiler)?.map(Box::new);
        conditions.query.shrink_to_fit();
        conditions.headers.shrink_to_fit();
        Ok(conditions)
    }
}
