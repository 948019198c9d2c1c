//! Parses the parameters of a GraphQL request, from its query string or its body.

use std::borrow::Cow;
use std::collections::HashMap;

use aws_lc_rs::digest::{SHA256, digest};

use super::document::{self, Operation, ParseBudget};
use crate::common::{Refusal, Target};
use crate::protocols::form::{self, Form};
use crate::protocols::{BufferedBody, Json, batch, json, unreadable};

/// A server may take any other parameter for the id of a persisted query, so no other is allowed.
const PARAMETERS: [&str; 5] = [
    "query",
    "operationName",
    "variables",
    "extensions",
    "documentId",
];

/// Other parameters by which servers name a persisted query.
const OTHER_IDS: [&str; 4] = ["id", "doc_id", "queryId", "operationId"];

/// One operation for each request in a batch, and at least one.
pub fn read(target: &Target, body: &BufferedBody) -> Result<Vec<Operation>, Refusal> {
    read_within(target, body, &mut ParseBudget::default())
}

/// The names of its fields at any depth, each with whether it has an alias anywhere.
pub fn field_names(target: &Target, body: &BufferedBody) -> Result<HashMap<String, bool>, Refusal> {
    let mut budget = ParseBudget::default();
    budget.fields = Some(HashMap::new());
    read_within(target, body, &mut budget)?;
    Ok(budget.fields.unwrap_or_default())
}

fn read_within(
    target: &Target,
    body: &BufferedBody,
    budget: &mut ParseBudget,
) -> Result<Vec<Operation>, Refusal> {
    if target.is_websocket() {
        return Err(unreadable("GraphQL cannot be judged on a WebSocket"));
    }
    if body.is_empty() {
        let text = from_query(target.query().unwrap_or_default())?;
        let request = Json::parse(&text)?;
        return Ok(vec![operation(
            request,
            budget.add_request_bytes(text.len()),
        )?]);
    }
    for name in PARAMETERS.iter().chain(&OTHER_IDS) {
        form::check_query(name, target.query())?;
    }
    if body.media_type()? == "application/graphql" {
        let text = body.text()?;
        let written = document::read(text, None, None, budget.add_request_bytes(text.len()))?;
        return Ok(vec![written]);
    }
    let json = body.json()?;
    budget.add_request_bytes(json.raw().len());
    let requests = batch(json)?.into_iter();
    requests.map(|item| operation(item, budget)).collect()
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

fn operation(request: Json, budget: &mut ParseBudget) -> Result<Operation, Refusal> {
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
    let Some(value) = object.get_non_null(key)? else {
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
