//! Compiles the conditions that a rule, or an entry of `unless`, puts on a request.

use crate::common::spanned::{At, Fault, List, Map, Text};
use crate::config::settings::{LongRule, Unless};
use crate::config::values;
use crate::policy::{Excuse, Fields, Match, RequestPattern};
use crate::protocols::matching::{PatternBudget, RuleCompiler};
use crate::protocols::{BodySyntax, body_syntax};

#[derive(Default)]
pub struct Conditions {
    budget: PatternBudget,
    /// Every name in an `after`, to be checked once all services are known.
    pub watched: Vec<At<String>>,
}

/// Borrows the keys that a rule and an `unless` entry share. `flatten` would lose their positions.
macro_rules! keys {
    ($typed:expr) => {
        Typed {
            query: &$typed.query,
            headers: &$typed.headers,
            after: &$typed.after,
            body: body_syntax!($typed),
        }
    };
}

struct Typed<'a> {
    query: &'a Map<At<Text>>,
    headers: &'a Map<At<Text>>,
    after: &'a List<String>,
    body: BodySyntax<'a>,
}

impl Conditions {
    pub fn request(&mut self, text: &At<String>, mode: Match) -> Result<RequestPattern, Fault> {
        let pattern = text.read(|text| RequestPattern::parse(text, mode))?;
        text.read(|_| self.budget.spend(pattern.weight()))?;
        Ok(pattern)
    }

    pub fn of_rule(&mut self, typed: &LongRule, mode: Match) -> Result<Fields, Fault> {
        self.fields(keys!(typed), mode)
    }

    pub fn excuse(&mut self, typed: &At<Unless>) -> Result<Excuse, Fault> {
        let fields = self.fields(keys!(typed), Match::Surely)?;
        let request = match &typed.request {
            Some(request) => Some(self.request(request, Match::Surely)?),
            None if fields.is_empty() => {
                let why = "this would excuse every request; give `request` or another condition";
                return Err(typed.fault(why));
            }
            None => None,
        };
        Ok(Excuse { request, fields })
    }

    fn fields(&mut self, typed: Typed, mode: Match) -> Result<Fields, Fault> {
        let budget = &self.budget;
        let compiler = RuleCompiler { mode, budget };
        let pattern = |text: &At<Text>| text.read(|text| compiler.pattern(&text.0));
        let mut fields = Fields::default();
        for (name, value) in &typed.query.0 {
            let name = name.read(|name| values::parameter(name))?.to_owned();
            fields.query.push((name, pattern(value)?));
        }
        for (name, value) in &typed.headers.0 {
            let name = name.read(|name| values::header(name))?;
            fields.headers.push((name, pattern(value)?));
        }
        if let Some(at) = typed.after.at.filter(|_| typed.after.items.is_empty()) {
            return Err(at.fault("`after` needs the name of a service"));
        }
        self.watched.extend(typed.after.items.iter().cloned());
        fields.after = (typed.after.items.iter().map(|name| name.as_str().into())).collect();
        fields.content = typed.body.compile(compiler)?.map(Box::new);
        fields.query.shrink_to_fit();
        fields.headers.shrink_to_fit();
        Ok(fields)
    }
}
