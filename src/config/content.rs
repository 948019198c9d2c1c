//! The `json`, `form`, `git`, `mcp` and `graphql` of a rule: as typed, and as `policy` takes them.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;

use super::body_value::{Bounds, Value};
use super::conditions::Budget;
use super::error::{Fault, Position};
use super::file::Text;
use super::values;
use super::yaml::{At, List, Map};
use crate::policy::{
    Choice, Content, Expect, Expectations, GitRule, GraphqlRule, Match, McpRule, Patterns, Shape,
    ValuePattern,
};
use crate::protocols::Number;
use crate::protocols::graphql::Kind;

/// The keys as a rule or an entry of `unless` has them.
pub struct Keys<'a> {
    pub json: &'a Option<At<Map<At<Value>>>>,
    pub form: &'a Option<At<Map<At<Value>>>>,
    pub git: &'a Option<At<Git>>,
    pub mcp: &'a Option<At<Mcp>>,
    pub graphql: &'a Option<At<Graphql>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Git {
    /// Clones, fetches and LFS downloads.
    fetch: bool,
    /// Patterns for the refs that are created or updated, such as refs/heads/agent/**.
    push: List<String>,
    /// Deletions: true for the refs of `push` (without it, for any), or patterns for refs.
    #[schemars(with = "Delete")]
    delete: Option<At<Value>>,
    /// LFS uploads and locks. Default: in allow and unless, true if there is a `push`.
    lfs_upload: Option<bool>,
}

struct Delete;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Mcp {
    /// Patterns for the names of tools.
    tools: List<String>,
    /// Patterns for the URIs of resources.
    resources: List<String>,
    /// Patterns for the names of prompts.
    prompts: List<String>,
    /// Arguments of those tools and prompts, by name or JSON Pointer, and what each must hold.
    arguments: Map<At<Value>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Graphql {
    /// Types of operation. Default: any.
    operation: List<Kind>,
    /// Patterns for the names of root fields. Default: any.
    fields: List<String>,
    /// Arguments of those fields, by name or JSON Pointer, and what each must hold.
    arguments: Map<At<Value>>,
    /// The hashes or ids of persisted queries, which come without text.
    persisted: List<String>,
}

pub fn compile(keys: Keys, mode: Match, budget: &Budget) -> Result<Option<Content>, Fault> {
    let form_field = |name: &str| values::line(name).map(str::to_owned);
    let pointer = |name: &str| values::pointer(name).map(str::to_owned);
    let places = |typed: &At<Map<_>>, place: &dyn Fn(&str) -> _| match typed.0.is_empty() {
        true => Err(typed
            .at
            .fault("name a place in the body, and what it must hold")),
        false => expectations(typed, mode, budget, place),
    };
    let mut given = [
        (keys.json.as_ref()).map(|json| (json.at, places(json, &pointer).map(Shape::Json))),
        (keys.form.as_ref()).map(|form| (form.at, places(form, &form_field).map(Shape::Form))),
        (keys.git.as_ref()).map(|typed| (typed.at, git(typed, mode, budget).map(Shape::Git))),
        (keys.mcp.as_ref()).map(|typed| (typed.at, mcp(typed, mode, budget).map(Shape::Mcp))),
        (keys.graphql.as_ref())
            .map(|typed| (typed.at, graphql(typed, mode, budget).map(Shape::Graphql))),
    ]
    .into_iter()
    .flatten();
    match (given.next(), given.next()) {
        (None, _) => Ok(None),
        (Some((_, shape)), None) => shape.map(|shape| Some(Content { mode, shape })),
        (_, Some((at, _))) => Err(at.fault(
            "a rule has at most one of `json`, `form`, `git`, `mcp` and `graphql`; write two rules",
        )),
    }
}

fn git(typed: &At<Git>, mode: Match, budget: &Budget) -> Result<GitRule, Fault> {
    let read = |text: &str| budget.git_ref(text, mode);
    let push = patterns(&typed.push, read)?;
    let at = typed.delete.as_ref().map_or(typed.at, |delete| delete.at);
    let listed = |values: &[Value]| {
        let each = values.iter().map(|value| match value {
            Value::Text(text) => read(text),
            _ => Err("`delete` takes `true`, `false` or patterns for refs".into()),
        });
        (each.collect::<Result<Patterns, _>>()).map_err(|why| at.fault(why))
    };
    let delete = match typed.delete.as_deref() {
        None | Some(Value::Bool(false)) => Patterns::default(),
        Some(Value::Bool(true)) if typed.push.at.is_none() => listed(&[Value::Text("**".into())])?,
        Some(Value::Bool(true)) => push.clone(),
        Some(Value::OneOf(values)) => listed(values)?,
        Some(value) => listed(std::slice::from_ref(value))?,
    };
    let (sure, writes) = (
        mode == Match::Surely,
        !push.is_empty() || !delete.is_empty(),
    );
    let lfs_upload = typed.lfs_upload.unwrap_or(sure && !push.is_empty());
    if !(typed.fetch || writes || lfs_upload) {
        let why =
            "this matches nothing; give `fetch: true`, `push`, `delete` or `lfs_upload: true`";
        return Err(typed.at.fault(why));
    }
    let quoted = typed
        .push
        .items
        .iter()
        .map(|text| format!("`{}`", text.value));
    Ok(GitRule {
        fetch: typed.fetch,
        before_push: sure && writes,
        push,
        delete,
        lfs_upload,
        push_text: quoted.collect::<Vec<_>>().join(", ").into(),
    })
}

fn mcp(typed: &At<Mcp>, mode: Match, budget: &Budget) -> Result<McpRule, Fault> {
    let read = |text: &str| budget.value(text, mode);
    let mut rule = McpRule {
        tools: patterns(&typed.tools, read)?,
        resources: patterns(&typed.resources, read)?,
        prompts: patterns(&typed.prompts, read)?,
        arguments: expectations(&typed.arguments, mode, budget, &argument)?,
    };
    if !rule.arguments.0.is_empty() && typed.tools.at.or(typed.prompts.at).is_none() {
        rule.tools = anything(typed.at, mode, budget)?;
    }
    Ok(rule)
}

fn graphql(typed: &At<Graphql>, mode: Match, budget: &Budget) -> Result<GraphqlRule, Fault> {
    let written = typed.operation.at.or(typed.fields.at).is_some() || !typed.arguments.0.is_empty();
    if !written && typed.persisted.items.is_empty() {
        let why = "give `operation`, `fields`, `arguments` or `persisted`";
        return Err(typed.at.fault(why));
    }
    let ids = typed.persisted.items.iter();
    Ok(GraphqlRule {
        operations: match typed.operation.at {
            None if written => vec![Kind::Query, Kind::Mutation, Kind::Subscription],
            _ => typed
                .operation
                .items
                .iter()
                .map(|kind| kind.value)
                .collect(),
        },
        fields: match typed.fields.at {
            Some(_) => patterns(&typed.fields, |text| budget.value(text, mode))?,
            None => anything(typed.at, mode, budget)?,
        },
        arguments: expectations(&typed.arguments, mode, budget, &argument)?,
        persisted: (ids.map(|id| id.trim_start_matches("sha256:").to_owned())).collect(),
    })
}

fn patterns(
    list: &List<String>,
    read: impl Fn(&str) -> Result<ValuePattern, String>,
) -> Result<Patterns, Fault> {
    (list.items.iter().map(|text| text.read(|text| read(text)))).collect()
}

fn anything(at: Position, mode: Match, budget: &Budget) -> Result<Patterns, Fault> {
    Ok([budget.value("*", mode).map_err(|why| at.fault(why))?].into())
}

fn argument(name: &str) -> Result<String, &'static str> {
    match name.starts_with('/') {
        true => values::pointer(name).map(str::to_owned),
        false => Ok(format!(
            "/{}",
            values::line(name)?.replace('~', "~0").replace('/', "~1")
        )),
    }
}

fn expectations(
    typed: &Map<At<Value>>,
    mode: Match,
    budget: &Budget,
    place: &dyn Fn(&str) -> Result<String, &'static str>,
) -> Result<Expectations, Fault> {
    let mut all = Vec::with_capacity(typed.0.len());
    for (name, value) in &typed.0 {
        all.push((
            name.read(|name| place(name))?,
            value.read(|value| expect(value, mode, budget))?,
        ));
    }
    Ok(Expectations(all))
}

fn expect(value: &Value, mode: Match, budget: &Budget) -> Result<Expect, String> {
    let number = |text: &str| Number::parse(text).ok_or("expected a number, such as 5000 or 0.5");
    let choice = |value: &Value| match value {
        Value::Text(text) => budget.value(text, mode).map(Choice::Text),
        Value::Number(text) => Ok(Choice::Number(number(text)?)),
        Value::Bool(flag) => Ok(Choice::Bool(*flag)),
        Value::Null => Ok(Choice::Null),
        Value::OneOf(_) | Value::Bounds(_) => Err("a list holds plain values only".into()),
    };
    match value {
        Value::Bounds(Bounds { min, max }) => {
            let bound = |text: &Option<Text>| text.as_ref().map(|text| number(&text.0)).transpose();
            match (bound(min)?, bound(max)?) {
                (None, None) => Err("give `min`, `max` or both".into()),
                (Some(min), Some(max)) if min > max => Err("`min` is above `max`".into()),
                (min, max) => Ok(Expect::Between { min, max }),
            }
        }
        Value::OneOf(values) if values.is_empty() => Err("an empty list matches nothing".into()),
        Value::OneOf(values) => {
            (values.iter().map(choice).collect::<Result<_, _>>()).map(Expect::OneOf)
        }
        value => Ok(Expect::OneOf(vec![choice(value)?])),
    }
}

impl JsonSchema for Delete {
    fn schema_name() -> Cow<'static, str> {
        "Delete".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["boolean", "string", "array"], "items": { "type": "string" } })
    }
}
