//! What a GraphQL request does: the operation that it picks, and that one's root fields.

mod document;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashMap;

use aws_lc_rs::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::form::{self, Form};
use super::{Body, Json, batch, json, unreadable};
use crate::common::refusal::Refusal;
use crate::common::target::Target;
use document::Budget;

/// A server may take any other parameter for the name of a stored query, so no other is allowed.
const PARAMETERS: [&str; 5] = [
    "query",
    "operationName",
    "variables",
    "extensions",
    "documentId",
];

/// What else servers call a stored query's name.
const OTHER_IDS: [&str; 4] = ["id", "doc_id", "queryId", "operationId"];

#[derive(Debug, PartialEq)]
pub enum Operation {
    /// Only the server knows its text.
    Persisted { id: String },
    /// `fields` is never empty.
    Written { kind: Kind, fields: Vec<Field> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Query,
    Mutation,
    Subscription,
}

/// A root field, even one that a directive may skip.
#[derive(Debug, PartialEq)]
pub struct Field {
    /// Its name in the schema, whatever its alias.
    pub name: String,
    arguments: String,
}

impl Field {
    /// An object, with variables filled in and enum values as strings.
    pub fn arguments(&self) -> Json<'_> {
        Json::already_checked(&self.arguments)
    }
}

/// One operation for each request in a batch, and at least one.
pub fn read(target: &Target, body: &Body) -> Result<Vec<Operation>, Refusal> {
    read_within(target, body, &mut Budget::default())
}

/// The names of its fields at any depth, each with whether it has an alias anywhere.
pub fn fields(target: &Target, body: &Body) -> Result<HashMap<String, bool>, Refusal> {
    let mut budget = Budget::default();
    budget.fields = Some(HashMap::new());
    read_within(target, body, &mut budget)?;
    Ok(budget.fields.unwrap_or_default())
}

fn read_within(
    target: &Target,
    body: &Body,
    budget: &mut Budget,
) -> Result<Vec<Operation>, Refusal> {
    if target.is_websocket() {
        return Err(unreadable("GraphQL cannot be judged on a WebSocket"));
    }
    if body.is_empty() {
        let text = from_query(target.query().unwrap_or_default())?;
        let request = Json::parse(&text)?;
        return Ok(vec![operation(request, budget.allow(text.len()))?]);
    }
    for name in PARAMETERS.iter().chain(&OTHER_IDS) {
        form::check_query(name, target.query())?;
    }
    if body.media_type()? == "application/graphql" {
        let text = body.text()?;
        let written = document::read(text, None, None, budget.allow(text.len()))?;
        return Ok(vec![written]);
    }
    let json = body.json()?;
    budget.allow(json.raw().len());
    let requests = batch(json)?.into_iter();
    requests.map(|item| operation(item, budget)).collect()
}

/// The body of a refusal, of type `application/graphql-response+json`.
pub fn refusal(code: &str, message: &str) -> String {
    json!({ "errors": [{ "message": message, "extensions": { "code": code } }] }).to_string()
}

/// The query string's parameters as a JSON object of strings.
fn from_query(query: &str) -> Result<String, Refusal> {
    let form = Form::parse(query)?;
    let mut members = Vec::new();
    for name in PARAMETERS.iter().chain(&OTHER_IDS) {
        if let Some(field) = form.get(name)? {
            members.push(format!("\"{name}\":{}", json::quote(&field.value)));
        }
    }
    Ok(format!("{{{}}}", members.join(",")))
}

fn operation(request: Json, budget: &mut Budget) -> Result<Operation, Refusal> {
    if !request
        .members()
        .all(|(key, _)| PARAMETERS.contains(&&*key))
    {
        let known = PARAMETERS.join(", ");
        return Err(unreadable(format!(
            "its GraphQL parameters may only be {known}"
        )));
    }
    let extensions = object_text(request, "extensions")?;
    let hash = match Json::parse(&extensions)?.get("persistedQuery")? {
        Some(persisted) => string(persisted, "sha256Hash")?,
        None => None,
    };
    let id = match (hash, string(request, "documentId")?) {
        (Some(_), Some(_)) => return Err(unreadable("it names two persisted queries")),
        (hash, id) => hash.or(id),
    };
    let id = id
        .as_deref()
        .map(|id| id.strip_prefix("sha256:").unwrap_or(id));

    let Some(text) = string(request, "query")? else {
        let id = id.ok_or_else(|| unreadable("it has no GraphQL `query`"))?;
        return Ok(Operation::Persisted { id: id.into() });
    };
    // A server that knows the id may never look at the text.
    if id.is_some_and(|id| id != hex::encode(digest(&SHA256, text.as_bytes()))) {
        return Err(unreadable(
            "its persisted query's id is not the SHA-256 of its `query`",
        ));
    }
    let variables = object_text(request, "variables")?;
    let name = string(request, "operationName")?;
    document::read(
        &text,
        name.as_deref(),
        Some(Json::parse(&variables)?),
        budget,
    )
}

/// Null and the empty string mean that it is absent.
fn string<'a>(object: Json<'a>, key: &str) -> Result<Option<Cow<'a, str>>, Refusal> {
    let Some(value) = object.get(key)?.filter(|value| !value.is_null()) else {
        return Ok(None);
    };
    let mistyped = || unreadable(format!("its GraphQL `{key}` has the wrong type"));
    Ok(Some(value.as_str().ok_or_else(mistyped)?).filter(|text| !text.is_empty()))
}

/// The text of an object, which a query string and many clients wrap in a string.
fn object_text<'a>(request: Json<'a>, key: &str) -> Result<Cow<'a, str>, Refusal> {
    if let Some(object) = request.get(key)?.filter(|value| value.is_object()) {
        return Ok(object.raw().into());
    }
    match string(request, key)?.filter(|text| text != "null") {
        None => Ok("{}".into()),
        Some(text) if text.trim_start().starts_with('{') => Ok(text),
        Some(_) => Err(unreadable(format!("its GraphQL `{key}` is not an object"))),
    }
}
