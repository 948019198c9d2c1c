//! Determines from the request head which API it calls, and whether that is free or cannot be
//! metered.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::common::Target;
use crate::protocols::llm::request::fetch::is_cloud_storage;
use crate::protocols::llm::usage::{Meter, UsageFormat};
use NotMetered::{Free, Unmeterable};

/// Parts of the names of Bedrock's models that are priced by the image, second or query.
const NOT_BY_TOKENS: [&str; 6] = [
    "-image-",
    "canvas",
    "reel",
    "rerank",
    "stability.",
    "twelvelabs.",
];

#[derive(Clone, Copy, PartialEq)]
pub enum ModelApi {
    Messages,
    Chat,
    Responses,
    Embeddings,
    Generate,
    Interactions,
    /// Codex's web search.
    Search,
    Converse,
    /// Bedrock's call with a body in the model's own format.
    Invoke,
}

pub struct ModelRoute<'a> {
    pub api: ModelApi,
    pub format: UsageFormat,
    /// The model, if the path names it.
    pub model: Option<Cow<'a, str>>,
}

pub enum NotMetered {
    Free,
    Unmeterable(&'static str),
}

pub fn needs_body(meter: Meter, target: &Target) -> bool {
    route(meter, target).is_ok()
}

/// `None` for a request that is not a metered call.
pub fn format(meter: Meter, target: &Target) -> Option<UsageFormat> {
    route(meter, target).ok().map(|route| route.format)
}

/// Cloud Storage shares a service with Vertex AI, and uses no tokens.
pub fn is_storage(meter: Meter, target: &Target) -> bool {
    let prefixes = ["/storage/", "/download/storage/", "/upload/storage/"];
    let is_under = |path: &str| prefixes.iter().any(|prefix| path.starts_with(prefix));
    meter == Meter::Vertex
        && (is_cloud_storage(target) || target.readings().all(|(path, _)| is_under(path)))
}

/// Paths are matched by suffix, since compatible services put them under other prefixes.
pub fn route(meter: Meter, target: &Target) -> Result<ModelRoute<'_>, NotMetered> {
    if is_storage(meter, target) {
        return Err(Free);
    }
    let mut readings = target.readings();
    let path = match (readings.next(), readings.next()) {
        // A model's ARN holds `%2F`, which Bedrock reads as data.
        _ if meter == Meter::Bedrock => target.path(),
        (Some((path, _)), None) => path,
        _ => return Err(Unmeterable("servers read its path in different ways")),
    };
    if target.is_websocket() {
        return Err(Unmeterable("usage cannot be read from a WebSocket"));
    }
    let segments: Vec<_> = path.split('/').collect();
    let verb = segments.last().and_then(|last| last.split_once(':'));
    let verb = verb.filter(|_| matches!(meter, Meter::Gemini | Meter::Vertex));
    match target.method().as_str() {
        "POST" => {}
        "GET" | "HEAD" | "OPTIONS" | "DELETE" if verb.is_none() => return Err(Free),
        _ => return Err(Unmeterable("its method is not one whose cost is known")),
    }
    let mut parameters = form_urlencoded::parse(target.query().unwrap_or_default().as_bytes());
    let is_harmless = |name: &str| ["alt", "$alt", "key", "beta", "api-version"].contains(&name);
    if !parameters.all(|(name, value)| is_harmless(&name) && !value.contains(['&', '='])) {
        return Err(Unmeterable(
            "its query string may change the call or its report",
        ));
    }
    if let (Meter::Bedrock, ["", "model", model, action]) = (meter, segments.as_slice()) {
        return bedrock(percent_decode_str(model).decode_utf8_lossy(), action);
    }
    let (api, format) = match (meter, segments.as_slice(), verb) {
        (Meter::Anthropic, [.., "v1", "messages"], _)
        | (Meter::Bedrock, ["", "anthropic", "v1", "messages"], _) => {
            (ModelApi::Messages, UsageFormat::Anthropic)
        }
        (Meter::OpenAi, [.., "completions"], _)
        | (Meter::Bedrock, ["", "openai", "v1", "chat", "completions"], _) => {
            (ModelApi::Chat, UsageFormat::OpenAi)
        }
        (Meter::OpenAi, [.., "responses"] | [.., "responses", "compact"], _) => {
            (ModelApi::Responses, UsageFormat::OpenAi)
        }
        (Meter::OpenAi, [.., "alpha", "search"], _) => (ModelApi::Search, UsageFormat::OpenAi),
        (Meter::OpenAi, [.., "embeddings"], _) => (ModelApi::Embeddings, UsageFormat::OpenAi),
        (Meter::Anthropic, [.., "messages", "count_tokens"], _)
        | (Meter::OpenAi, [.., "moderations"] | [.., "responses", "input_tokens"], _)
        | (Meter::Gemini | Meter::Vertex, [.., "interactions", _, "cancel"], _)
        | (_, _, Some((_, "countTokens" | "computeTokens") | ("count-tokens", "rawPredict"))) => {
            return Err(Free);
        }
        (_, [.., "models", _], Some((_, "generateContent" | "streamGenerateContent"))) => {
            (ModelApi::Generate, UsageFormat::Gemini)
        }
        (Meter::Gemini | Meter::Vertex, [.., "interactions"], _) => {
            (ModelApi::Interactions, UsageFormat::Gemini)
        }
        (_, [.., "models", _], Some((_, "embedContent" | "batchEmbedContents"))) => {
            (ModelApi::Embeddings, UsageFormat::Gemini)
        }
        (_, [.., "google", "models", _], Some((model, "predict")))
            if model.contains("text-") && model.contains("embedding")
                || model.starts_with("gemini-embedding") =>
        {
            (ModelApi::Embeddings, UsageFormat::Gemini)
        }
        (_, [.., "anthropic", "models", _], Some((_, "rawPredict" | "streamRawPredict"))) => {
            (ModelApi::Messages, UsageFormat::Anthropic)
        }
        (_, [.., "batches"], _) | (_, _, Some((_, "batchGenerateContent"))) => {
            return Err(Unmeterable("a batch reports its usage only later"));
        }
        (_, [.., "images" | "audio", _], _) => {
            return Err(Unmeterable("images and audio are not priced as text"));
        }
        _ => return Err(UNKNOWN),
    };
    let model = verb.map(|(model, _)| model.into());
    Ok(ModelRoute { api, format, model })
}

const UNKNOWN: NotMetered = Unmeterable("its endpoint is not one whose cost is known");

fn bedrock<'a>(model: Cow<'a, str>, action: &str) -> Result<ModelRoute<'a>, NotMetered> {
    let api = match action {
        "count-tokens" => return Err(Free),
        _ if NOT_BY_TOKENS.iter().any(|part| model.contains(part)) => {
            return Err(Unmeterable("its model is not priced by the token"));
        }
        "converse" | "converse-stream" => ModelApi::Converse,
        "invoke" | "invoke-with-response-stream" if model.contains("embed") => ModelApi::Embeddings,
        "invoke" | "invoke-with-response-stream" => ModelApi::Invoke,
        _ => return Err(UNKNOWN),
    };
    let (format, model) = (UsageFormat::Bedrock, Some(model));
    Ok(ModelRoute { api, format, model })
}
