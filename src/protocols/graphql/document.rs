//! Finds the root fields of one operation in a GraphQL document.

use std::collections::{HashMap, HashSet};

use apollo_parser::Parser;
use apollo_parser::cst::{self, CstNode, Definition, Selection, Value};
use schemars::JsonSchema;
use serde::Deserialize;

use super::descriptions::blank_descriptions;
use crate::common::Refusal;
use crate::protocols::json::quote;
use crate::protocols::{Json, MAX_DEPTH, fold_case, unreadable};

const MAX_TOKENS: usize = 100_000;
const MAX_VARIABLES: usize = 10_000;

#[derive(Debug, PartialEq)]
pub enum Operation {
    /// Only the server knows its text.
    Persisted { id: String },
    /// `fields` is never empty.
    Written {
        kind: OperationType,
        fields: Vec<RootField>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename = "Kind", rename_all = "lowercase")]
pub enum OperationType {
    Query,
    Mutation,
    Subscription,
}

/// A root field, even one that a directive may skip.
#[derive(Debug, PartialEq)]
pub struct RootField {
    /// Its name in the schema, whatever its alias.
    pub name: String,
    arguments: String,
}

impl RootField {
    /// An object, with variables filled in and enum values as strings.
    pub fn arguments(&self) -> Json<'_> {
        Json::already_checked(&self.arguments)
    }
}

/// The parsing work that is left for one request, across its whole batch.
pub struct ParseBudget {
    tokens: usize,
    /// For the values of variables, which may each be used many times.
    bytes: usize,
    /// If present, it gathers the names of all fields, each with whether it has an alias.
    pub fields: Option<HashMap<String, bool>>,
}

impl Default for ParseBudget {
    fn default() -> Self {
        Self {
            tokens: MAX_TOKENS,
            bytes: 4 << 20,
            fields: None,
        }
    }
}

impl ParseBudget {
    pub fn add_request_bytes(&mut self, request_length: usize) -> &mut Self {
        self.bytes += request_length;
        self
    }
}

pub fn read(
    text: &str,
    wanted: Option<&str>,
    variables: Option<Json>,
    budget: &mut ParseBudget,
) -> Result<Operation, Refusal> {
    let (mut operations, mut fragments) = (HashMap::new(), HashMap::new());
    for definition in parse(text, budget)?.definitions() {
        let name = definition.name().map(|name| name.text().to_string());
        let repeated = match definition {
            Definition::OperationDefinition(it) => operations.insert(name, it).is_some(),
            Definition::FragmentDefinition(it) => fragments.insert(required(name)?, it).is_some(),
            _ => return Err(unreadable("its GraphQL holds a schema definition")),
        };
        if repeated {
            return Err(unreadable("its GraphQL defines one name twice"));
        }
    }
    let operation = match (wanted, operations.len()) {
        (None, 1) => operations.values().next(),
        (Some(_), _) if !operations.contains_key(&None) => operations.get(&wanted.map(Into::into)),
        _ => None,
    };
    let operation = operation
        .ok_or_else(|| unreadable("its `operationName` does not pick one GraphQL operation"))?;
    let kind = match operation.operation_type() {
        Some(word) if word.mutation_token().is_some() => OperationType::Mutation,
        Some(word) if word.subscription_token().is_some() => OperationType::Subscription,
        _ => OperationType::Query,
    };

    let mut values = ArgumentWriter::new(operation, variables, budget)?;
    let (mut fields, mut spread) = (Vec::new(), HashSet::new());
    let mut sets = vec![operation.selection_set()];
    while let Some(set) = sets.pop() {
        for selection in required(set)?.selections() {
            match selection {
                Selection::Field(field) => fields.push(values.field(&field)?),
                Selection::InlineFragment(inline) => sets.push(inline.selection_set()),
                Selection::FragmentSpread(it) => {
                    let name = name(required(it.fragment_name())?.name())?;
                    let fragment = required(fragments.get(&name))?;
                    // A second spread adds no field, so cycles and doubling cost nothing.
                    if spread.insert(name) {
                        sets.push(fragment.selection_set());
                    }
                }
            }
        }
    }
    required(fields.first())?;
    Ok(Operation::Written { kind, fields })
}

fn parse(text: &str, budget: &mut ParseBudget) -> Result<cst::Document, Refusal> {
    // With these characters, lexers differ on where a comment or a block string ends.
    let is_odd = |c: char| (c.is_control() && c != '\t') || matches!(c, '\u{2028}' | '\u{2029}');
    if text.lines().any(|line| line.contains(is_odd))
        || text.contains(r#"\""""#)
        || text.contains(r#""""""#)
    {
        return Err(unreadable(
            "its GraphQL holds a control character, or quotes that servers pair in different \
             ways (pass such text in a variable)",
        ));
    }
    let text = blank_descriptions(text, budget.tokens);
    let parser = Parser::new(&text).recursion_limit(MAX_DEPTH);
    let tree = parser.token_limit(budget.tokens).parse();
    if tree.errors().any(|error| error.is_limit()) {
        return Err(too_large("has more than 100,000 tokens or 128 levels"));
    }
    if let Some(error) = tree.errors().next() {
        let at = error.index();
        return Err(unreadable(format!(
            "its GraphQL is malformed after {at} bytes"
        )));
    }
    budget.tokens = budget.tokens.saturating_sub(tree.token_limit().high);
    let document = tree.document();
    if let Some(fields) = &mut budget.fields {
        for field in document.syntax().descendants().filter_map(cst::Field::cast) {
            *fields.entry(name(field.name())?).or_default() |= field.alias().is_some();
        }
    }
    Ok(document)
}

/// Writes arguments as JSON.
struct ArgumentWriter<'a> {
    /// The JSON text of each variable that is declared, if it has a value.
    variables: HashMap<String, Option<String>>,
    budget: &'a mut ParseBudget,
}

impl<'a> ArgumentWriter<'a> {
    fn new(
        operation: &cst::OperationDefinition,
        given: Option<Json>,
        budget: &'a mut ParseBudget,
    ) -> Result<Self, Refusal> {
        let mut by_folded_name: HashMap<String, Vec<_>> = HashMap::new();
        for (count, (key, value)) in given.into_iter().flat_map(Json::members).enumerate() {
            if count == MAX_VARIABLES {
                return Err(too_large("has more than 10,000 variables"));
            }
            let alike = by_folded_name.entry(fold_case(&key).collect());
            alike.or_default().push((key, value));
        }
        let variables = HashMap::new();
        let mut values = Self { variables, budget };
        let declared = operation.variable_definitions();
        for definition in declared.iter().flat_map(|all| all.variable_definitions()) {
            let name = name(required(definition.variable())?.name())?;
            let alike = by_folded_name.get(&fold_case(&name).collect::<String>());
            let value = match (alike.map(Vec::as_slice), definition.default_value()) {
                (Some([(key, value)]), _) if *key == name => Some(value.raw().into()),
                (Some(_), _) => return Err(unreadable("it spells a GraphQL variable in two ways")),
                (None, Some(default)) => values.value(required(default.value())?)?,
                (None, None) => None,
            };
            if values.variables.insert(name, value).is_some() {
                return Err(unreadable("its GraphQL declares a variable twice"));
            }
        }
        Ok(values)
    }

    fn field(&mut self, field: &cst::Field) -> Result<RootField, Refusal> {
        let arguments = field.arguments();
        let arguments = arguments.iter().flat_map(|all| all.arguments());
        let arguments = self.object(arguments.map(|it| (it.name(), it.value())))?;
        Json::parse(&arguments)
            .map_err(|_| unreadable("its GraphQL repeats an argument, or nests one too deep"))?;
        let name = name(field.name())?;
        Ok(RootField { name, arguments })
    }

    fn object(
        &mut self,
        members: impl Iterator<Item = (Option<cst::Name>, Option<Value>)>,
    ) -> Result<String, Refusal> {
        let mut written = Vec::new();
        for (key, value) in members {
            if let Some(value) = self.value(required(value)?)? {
                written.push(format!("{}:{value}", quote(&name(key)?)));
            }
        }
        Ok(format!("{{{}}}", written.join(",")))
    }

    /// `None` for a variable that has no value.
    fn value(&mut self, value: Value) -> Result<Option<String>, Refusal> {
        Ok(Some(match value {
            Value::Variable(variable) => {
                let value = (self.variables.get(&name(variable.name())?)).ok_or_else(|| {
                    unreadable("its GraphQL uses a variable that it does not declare")
                })?;
                let left = (self.budget.bytes).checked_sub(value.as_ref().map_or(0, String::len));
                self.budget.bytes =
                    left.ok_or_else(|| too_large("repeats large variables too often"))?;
                return Ok(value.clone());
            }
            Value::StringValue(text) => quote(&String::from(text)),
            Value::EnumValue(word) => quote(&name(word.name())?),
            Value::ObjectValue(object) => {
                self.object(object.object_fields().map(|it| (it.name(), it.value())))?
            }
            Value::ListValue(list) => {
                let mut items = Vec::new();
                for item in list.values() {
                    items.push(self.value(item)?.unwrap_or_else(|| "null".into()));
                }
                format!("[{}]", items.join(","))
            }
            // These are spelled as in JSON.
            Value::IntValue(_)
            | Value::FloatValue(_)
            | Value::BooleanValue(_)
            | Value::NullValue(_) => required(value.syntax().first_token())?.text().into(),
        }))
    }
}

fn name(name: Option<cst::Name>) -> Result<String, Refusal> {
    Ok(required(name)?.text().to_string())
}

/// The parser gives `None` for a part that it could not read.
fn required<T>(part: Option<T>) -> Result<T, Refusal> {
    part.ok_or_else(|| unreadable("its GraphQL lacks a name, a value, a field or a fragment"))
}

fn too_large(what: &str) -> Refusal {
    Refusal::BodyTooLarge(format!("its GraphQL {what}").into())
}
