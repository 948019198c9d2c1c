//! Sorts a request to a model's API, and bounds what it can cost before it is sent.

use http::HeaderName;

use super::super::json::edited;
use super::super::{Body, Json, unreadable};
use super::Meter;
use crate::refusal::Refusal;
use crate::target::Target;

const MAX_MODEL: usize = 256;

/// Providers add instructions of their own to a call that has tools.
const TOOL_PROMPT: u64 = 2048;

/// Keys and types for input whose size in the body says nothing of its tokens.
const OUTSIDE_INPUT: [&str; 18] = [
    "cachedContent",
    "cached_content",
    "conversation",
    "document",
    "fileData",
    "file_data",
    "file_id",
    "file_url",
    "image",
    "image_url",
    "inlineData",
    "inline_data",
    "input_audio",
    "item_reference",
    "mcp_servers",
    "previous_response_id",
    "prompt",
    "web_search_options",
];

/// These can turn a free method into a paid one, or take counts out of the report.
const UNMETERABLE_HEADERS: [&str; 4] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-goog-fieldmask",
];

#[derive(Debug, PartialEq)]
pub enum Call {
    Free,
    Metered(Metered),
    /// With the reason, as the rest of a sentence.
    Unmeterable(&'static str),
}

#[derive(Debug, PartialEq)]
pub struct Metered {
    pub model: String,
    /// A bound on the tokens in the body, since each takes at least a byte.
    pub max_input: u64,
    /// Whether there is further input: files, images, earlier turns, or tools that the provider runs.
    pub open_input: bool,
    /// The body, uncompressed, if it had to be changed to ask for a stream's usage.
    pub rewritten: Option<Vec<u8>>,
    max_per_answer: Option<u64>,
    answers: u64,
}

impl Metered {
    /// `ceiling` stands in for a limit that the call does not name.
    pub fn max_output(&self, ceiling: u64) -> u64 {
        (self.max_per_answer.unwrap_or(ceiling)).saturating_mul(self.answers)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Api {
    Messages,
    Chat,
    Responses,
    Embeddings,
    Generate,
}

pub fn needs_body(meter: Meter, target: &Target) -> bool {
    route(meter, target).is_ok()
}

pub fn call(meter: Meter, target: &Target, body: &Body) -> Result<Call, Refusal> {
    for name in UNMETERABLE_HEADERS {
        if !body.header(&HeaderName::from_static(name))?.is_empty() {
            return Ok(Call::Unmeterable(
                "it overrides its method or masks fields of the reply",
            ));
        }
    }
    let (api, model) = match route(meter, target) {
        Ok(routed) => routed,
        Err(settled) => return Ok(settled),
    };
    let json = body.json()?;
    if api == Api::Responses && flag(json, "background")? {
        return Ok(Call::Unmeterable("a background response reports no usage"));
    }
    let model = match model {
        Some(model) => Some(model.into()),
        None => json.get("model")?.and_then(Json::as_str),
    };
    let Some(model) = model.filter(|model| (1..=MAX_MODEL).contains(&model.len())) else {
        return Ok(Call::Unmeterable("it names no model"));
    };
    let (max_per_answer, answers) = output(api, json)?;
    let tools = json.get("tools")?;
    let is_outside =
        |text: &str| OUTSIDE_INPUT.contains(&text) && (text != "prompt" || api == Api::Responses);
    let mut open_input = json.strings().any(|text| is_outside(&text));
    for tool in tools.into_iter().flat_map(Json::items) {
        open_input |= !is_run_by_client(api, tool)?;
    }
    Ok(Call::Metered(Metered {
        model: model.into(),
        max_input: json.raw().len() as u64 + tools.map_or(0, |_| TOOL_PROMPT),
        open_input,
        rewritten: match api {
            Api::Chat if flag(json, "stream")? => ask_for_usage(json, body.text()?)?,
            _ => None,
        },
        max_per_answer,
        answers,
    }))
}

/// The API, and the model if the path names it; or else the answer, for which no body is needed.
/// Paths are known by their ends, since compatible services put them under other prefixes.
fn route(meter: Meter, target: &Target) -> Result<(Api, Option<&str>), Call> {
    let mut readings = target.readings();
    let (Some((path, _)), None) = (readings.next(), readings.next()) else {
        return Err(Call::Unmeterable("servers read its path in different ways"));
    };
    if target.is_websocket() {
        return Err(Call::Unmeterable("usage cannot be read from a WebSocket"));
    }
    let segments: Vec<_> = path.split('/').collect();
    let verb = segments.last().and_then(|last| last.split_once(':'));
    let verb = verb.filter(|_| meter == Meter::Gemini);
    match target.method().as_str() {
        "POST" => {}
        "GET" | "HEAD" | "OPTIONS" | "DELETE" if verb.is_none() => return Err(Call::Free),
        _ => {
            return Err(Call::Unmeterable(
                "its method is not one whose cost is known",
            ));
        }
    }
    let mut parameters = form_urlencoded::parse(target.query().unwrap_or_default().as_bytes());
    let is_harmless = |name: &str| ["alt", "$alt", "key", "beta", "api-version"].contains(&name);
    if !parameters.all(|(name, value)| is_harmless(&name) && !value.contains(['&', '='])) {
        return Err(Call::Unmeterable(
            "its query string may change the call or its report",
        ));
    }
    let api = match (meter, segments.as_slice(), verb) {
        (Meter::Anthropic, [.., "v1", "messages"], _) => Api::Messages,
        (Meter::OpenAi, [.., "completions"], _) => Api::Chat,
        (Meter::OpenAi, [.., "responses"] | [.., "responses", "compact"], _) => Api::Responses,
        (Meter::OpenAi, [.., "embeddings"], _) => Api::Embeddings,
        (_, [.., "models", _], Some((_, "generateContent" | "streamGenerateContent"))) => {
            Api::Generate
        }
        (_, [.., "models", _], Some((_, "embedContent" | "batchEmbedContents"))) => Api::Embeddings,
        (Meter::Anthropic, [.., "messages", "count_tokens"], _)
        | (Meter::OpenAi, [.., "moderations"] | [.., "responses", "input_tokens"], _)
        | (_, _, Some((_, "countTokens"))) => return Err(Call::Free),
        (_, [.., "batches"], _) | (_, _, Some((_, "batchGenerateContent"))) => {
            return Err(Call::Unmeterable("a batch reports its usage only later"));
        }
        (_, [.., "images" | "audio", _], _) => {
            return Err(Call::Unmeterable("images and audio are not priced as text"));
        }
        _ => {
            return Err(Call::Unmeterable(
                "its endpoint is not one whose cost is known",
            ));
        }
    };
    Ok((api, verb.map(|(model, _)| model)))
}

/// The limit that the call names for each answer, and how many answers it asks for.
fn output(api: Api, json: Json) -> Result<(Option<u64>, u64), Refusal> {
    let count = |key| count(json, &[key]);
    let (limit, answers) = match api {
        Api::Embeddings => return Ok((Some(0), 1)),
        Api::Messages => (count("max_tokens")?, None),
        Api::Responses => (count("max_output_tokens")?, None),
        Api::Chat => {
            // The older endpoint answers each prompt of a list.
            let prompts = json.get("prompt")?.into_iter().flat_map(Json::items);
            let prompts = prompts
                .filter(|prompt| prompt.as_number().is_none())
                .count();
            let each = count("n")?.max(count("best_of")?).unwrap_or(1).max(1);
            let limit = count("max_tokens")?.max(count("max_completion_tokens")?);
            (limit, Some(each.saturating_mul(prompts as u64).max(each)))
        }
        Api::Generate => match json.get_spelled(&["generationConfig", "generation_config"])? {
            Some(config) => (
                self::count(config, &["maxOutputTokens", "max_output_tokens"])?,
                self::count(config, &["candidateCount", "candidate_count"])?,
            ),
            None => (None, None),
        },
    };
    // To some servers, zero means no limit.
    Ok((
        limit.filter(|&limit| limit > 0),
        answers.unwrap_or(1).max(1),
    ))
}

fn is_run_by_client(api: Api, tool: Json) -> Result<bool, Refusal> {
    if api == Api::Generate {
        let declares = |key: &str| matches!(key, "functionDeclarations" | "function_declarations");
        return Ok(tool.members().all(|(key, _)| declares(&key)));
    }
    let kind = tool.get("type")?.and_then(Json::as_str);
    Ok(matches!(
        kind.as_deref(),
        None | Some("function" | "custom")
    ))
}

fn ask_for_usage(json: Json, text: &str) -> Result<Option<Vec<u8>>, Refusal> {
    let edit = match json.get("stream_options")?.filter(|it| !it.is_null()) {
        Some(options) if flag(options, "include_usage")? => return Ok(None),
        Some(options) => options.set(text, "include_usage", "true")?,
        None => json.set(text, "stream_options", r#"{"include_usage":true}"#)?,
    };
    Ok(Some(edited(text, &[edit]).into()))
}

fn flag(object: Json, key: &str) -> Result<bool, Refusal> {
    let value = object.get(key)?.filter(|value| !value.is_null());
    (value.map_or(Some(false), Json::as_bool))
        .ok_or_else(|| unreadable(format!("its `{key}` is neither true nor false")))
}

fn count(object: Json, spellings: &[&str]) -> Result<Option<u64>, Refusal> {
    let value = object.get_spelled(spellings)?.filter(|it| !it.is_null());
    let key = spellings.first().unwrap_or(&"");
    (value
        .map(|value| value.raw().trim_end_matches(".0").parse())
        .transpose())
    .map_err(|_| unreadable(format!("its `{key}` is not a whole number")))
}
