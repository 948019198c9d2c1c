//! Bounds what a call to a model can cost, before it is sent.

mod features;
mod route;

use http::HeaderName;

pub use route::{format, needs_body};

use super::{Bill, Meter, Model, ModelRun, Tiers, TokenUsage, UsageFormat};
use crate::common::{Refusal, Target};
use crate::protocols::json::apply_edits;
use crate::protocols::llm::request::fetch::browses;
use crate::protocols::llm::request::walk::walk;
use crate::protocols::{BufferedBody, Json};
use features::{CallFeatures, MAX_NAME, SEARCHES, choose, count, flag};
use route::{ModelApi, ModelRoute, NotMetered, is_storage, route};

/// Providers add instructions of their own to a call that has tools.
const TOOL_PROMPT: u64 = 2048;

/// Providers scale an image down, so its bytes say nothing of its tokens.
const IMAGE_TOKENS: u64 = 5000;

/// Files are counted up to this, which is about the largest context that the vendors offer.
const MAX_FILE_TOKENS: u64 = 2_000_000;

/// Headers that can turn a free method into a paid one, or take counts out of the report.
const UNMETERABLE_HEADERS: [&str; 4] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-goog-fieldmask",
];

#[derive(Debug, PartialEq)]
pub enum CallCost {
    Free,
    Metered(Box<Metered>),
    /// With the reason, as the rest of a sentence.
    Unmeterable(&'static str),
}

#[derive(Debug, PartialEq)]
pub struct Metered {
    pub model: String,
    /// The body, uncompressed, if it had to be changed to ask for a stream's usage.
    pub rewritten: Option<Vec<u8>>,
    pub(super) format: UsageFormat,
    pub(super) features: CallFeatures,
    /// An upper bound on the input tokens: one per byte of text, plus a fixed amount per image.
    max_input: u64,
    max_per_answer: Option<u64>,
    answers: u64,
}

impl Metered {
    /// An upper bound on its usage. `ceiling` replaces each limit that the call does not set.
    pub fn bound(&self, ceiling: u64) -> Bill {
        self.bound_with_files(ceiling, 0)
    }

    /// The charge for a call that ran but reported no input usage. No report will correct it, so
    /// documents, audio and video count as one token per byte.
    pub fn bound_unreported(&self, ceiling: u64) -> Bill {
        self.bound_with_files(ceiling, self.features.attachment_bytes.min(MAX_FILE_TOKENS))
    }

    fn bound_with_files(&self, ceiling: u64, least: u64) -> Bill {
        let features = &self.features;
        let files = ceiling.saturating_mul(features.attachments).max(least);
        let unseen = files.saturating_add(if features.has_external_input {
            ceiling
        } else {
            0
        });
        let run = |output: Option<u64>, times: u64| TokenUsage {
            input: self.max_input.saturating_add(unseen),
            audio_input: if features.audio_input { unseen } else { 0 },
            output: output.unwrap_or(ceiling).saturating_mul(times),
            ..TokenUsage::default()
        };
        let main = run(self.max_per_answer, self.answers);
        let mut runs = vec![ModelRun::new(Model::Main, main)];
        for inner in &features.inner {
            let output = match inner.model {
                Model::Fallback(_) => inner.max_output.or(self.max_per_answer),
                _ => inner.max_output,
            };
            let mut usage = run(output, inner.uses);
            usage.input = usage.input.saturating_mul(inner.uses);
            runs.push(ModelRun::new(inner.model.clone(), usage));
        }
        if features.image_model.is_some() {
            let usage = TokenUsage {
                output: ceiling,
                ..TokenUsage::default()
            };
            runs.push(ModelRun::new(Model::Image, usage));
        }
        Bill {
            runs,
            searches: features.tool_searches,
            ..Bill::default()
        }
    }
}

pub fn call(meter: Meter, target: &Target, body: &BufferedBody) -> Result<CallCost, Refusal> {
    let header = |name| body.header(&HeaderName::from_static(name));
    for name in UNMETERABLE_HEADERS {
        if !is_storage(meter, target) && !header(name)?.is_empty() {
            let why = "it overrides its method or masks fields of the reply";
            return Ok(CallCost::Unmeterable(why));
        }
    }
    let ModelRoute { api, format, model } = match route(meter, target) {
        Ok(route) => route,
        Err(NotMetered::Free) => return Ok(CallCost::Free),
        Err(NotMetered::Unmeterable(why)) => return Ok(CallCost::Unmeterable(why)),
    };
    let json = body.model_json()?;
    if matches!(api, ModelApi::Responses | ModelApi::Interactions) && flag(json, "background")? {
        let why = "a background response reports no usage";
        return Ok(CallCost::Unmeterable(why));
    }
    if api == ModelApi::Interactions && json.get_non_null("agent")?.is_some() {
        return Ok(CallCost::Unmeterable("an agent chooses its own models"));
    }
    let model = match model {
        Some(model) => Some(model),
        None => json.get("model")?.and_then(Json::as_str),
    };
    let Some(model) = model.filter(|model| (1..=MAX_NAME).contains(&model.len())) else {
        return Ok(CallCost::Unmeterable("it names no model"));
    };
    let model = match api {
        ModelApi::Interactions => model.strip_prefix("models/").unwrap_or(&*model),
        _ => &*model,
    };

    let mut features = CallFeatures::default();
    walk(json, &mut |member| features.visit(member, format))?;
    if browses(model) {
        features.tool_searches = features.tool_searches.max(SEARCHES);
    }
    if api == ModelApi::Responses && features.tool_searches > 0 {
        let limit = count(json, &["max_tool_calls"])?.filter(|&limit| limit > 0);
        features.tool_searches = limit.unwrap_or(features.tool_searches);
    }
    let Tiers { service, speed, .. } = &mut features.tiers;
    choose(service, header("x-amzn-bedrock-service-tier")?)?;
    choose(service, header("x-vertex-ai-llm-shared-request-type")?)?;
    choose(speed, header("x-amzn-bedrock-performanceconfig-latency")?)?;
    if matches!(api, ModelApi::Generate | ModelApi::Interactions) {
        features.image_output |= model.contains("-image");
        features.audio_output |= model.contains("-tts");
    }
    if let Some(why) = features.unmeterable {
        return Ok(CallCost::Unmeterable(why));
    }

    let (max_per_answer, answers) = output(api, json)?;
    let max_input = match api {
        // A search reports no tokens, and is charged per query.
        ModelApi::Search => {
            features.has_external_input = false;
            (features.attachments, features.attachment_bytes) = (0, 0);
            0
        }
        _ => {
            let media = features.image_bytes + features.attachment_bytes;
            let text = (json.raw().len() as u64).saturating_sub(media);
            text + features.images * IMAGE_TOKENS + u64::from(features.has_tools) * TOOL_PROMPT
        }
    };
    Ok(CallCost::Metered(Box::new(Metered {
        model: model.into(),
        rewritten: match api {
            ModelApi::Chat if flag(json, "stream")? => ask_for_usage(json, body.text()?)?,
            _ => None,
        },
        format,
        max_input,
        features,
        max_per_answer,
        answers,
    })))
}

/// The limit that the call names for each answer, and how many answers it asks for.
fn output(api: ModelApi, json: Json) -> Result<(Option<u64>, u64), Refusal> {
    let count = |key| count(json, &[key]);
    let nested = |outer: &[&str], key: &[&str]| match json.get_any_spelling(outer)? {
        Some(config) => self::count(config, key),
        None => Ok(None),
    };
    let (limit, answers) = match api {
        ModelApi::Embeddings | ModelApi::Search => return Ok((Some(0), 1)),
        ModelApi::Messages => (count("max_tokens")?, None),
        ModelApi::Responses => (count("max_output_tokens")?, None),
        ModelApi::Chat => {
            // The older endpoint answers each prompt of a list.
            let prompts = json.get("prompt")?.into_iter().flat_map(Json::items);
            let prompts = prompts.filter(|it| it.as_number().is_none()).count();
            let each = count("n")?.max(count("best_of")?).unwrap_or(1).max(1);
            let limit = count("max_tokens")?.max(count("max_completion_tokens")?);
            (limit, Some(each.saturating_mul(prompts as u64).max(each)))
        }
        ModelApi::Generate | ModelApi::Interactions => {
            let config = ["generationConfig", "generation_config"];
            let limit = nested(&config, &["maxOutputTokens", "max_output_tokens"])?;
            let answers = nested(&config, &["candidateCount", "candidate_count"])?;
            (limit, answers)
        }
        ModelApi::Converse => (nested(&["inferenceConfig"], &["maxTokens"])?, None),
        ModelApi::Invoke => {
            let limits = [
                self::count(json, &["max_tokens", "maxTokens"])?,
                count("max_completion_tokens")?,
                count("max_gen_len")?,
                nested(&["inferenceConfig"], &["maxTokens", "max_tokens"])?,
                nested(&["inferenceConfig"], &["max_new_tokens"])?,
                nested(&["textGenerationConfig"], &["maxTokenCount"])?,
            ];
            (limits.into_iter().max().flatten(), count("n")?)
        }
    };
    // To some servers, zero means no limit.
    let limit = limit.filter(|&limit| limit > 0);
    Ok((limit, answers.unwrap_or(1).max(1)))
}

fn ask_for_usage(json: Json, text: &str) -> Result<Option<Vec<u8>>, Refusal> {
    let edit = match json.get_non_null("stream_options")? {
        Some(options) if flag(options, "include_usage")? => return Ok(None),
        Some(options) => options.set(text, "include_usage", "true")?,
        None => json.set(text, "stream_options", r#"{"include_usage":true}"#)?,
    };
    Ok(Some(apply_edits(text, &[edit]).into()))
}
