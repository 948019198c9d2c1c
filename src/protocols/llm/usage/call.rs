//! Bounds what a call to a model can cost, before it is sent.

use http::HeaderName;

use super::route::{Api, Route, is_storage, route};
use super::{Bill, Format, Meter, Model, Step, Tiers, Usage};
use crate::common::refusal::Refusal;
use crate::common::target::Target;
use crate::protocols::json::edited;
use crate::protocols::llm::request::fetch::browses;
use crate::protocols::llm::request::tools::{self, Tool};
use crate::protocols::llm::request::walk::{Member, each, walk};
use crate::protocols::{Body, Json, unreadable};

const MAX_NAME: usize = 256;
const MAX_INNER_MODELS: usize = 16;

/// Providers add instructions of their own to a call that has tools.
const TOOL_PROMPT: u64 = 2048;

/// Providers scale an image down, so its bytes say nothing of its tokens.
const IMAGE_TOKENS: u64 = 5000;

/// Files are counted up to this, which is about the largest context that the vendors offer.
const MAX_FILE_TOKENS: u64 = 2_000_000;

/// Reserved for a search tool that the call sets no limit to.
const SEARCHES: u64 = 10;

/// What OpenAI's `image_generation` tool uses unless it is told otherwise.
const IMAGE_MODEL: &str = "gpt-image-2.6-sunburst";

/// Keys for input that is not in the body.
const OUTSIDE_INPUT: [&str; 7] = [
    "cachedcontent",
    "conversation",
    "fileid",
    "mcpservers",
    "previousresponseid",
    "thread",
    "websearchoptions",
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
    Metered(Box<Metered>),
    /// With the reason, as the rest of a sentence.
    Unmeterable(&'static str),
}

#[derive(Debug, PartialEq)]
pub struct Metered {
    pub model: String,
    /// The body, uncompressed, if it had to be changed to ask for a stream's usage.
    pub rewritten: Option<Vec<u8>>,
    pub(super) format: Format,
    pub(super) asks: Asks,
    /// A bound on the tokens of the body's text, since each takes at least a byte, and its images.
    max_input: u64,
    max_per_answer: Option<u64>,
    answers: u64,
}

/// What a call asks for beyond text from one model at its base price.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Asks {
    pub tiers: Tiers,
    pub long_cache: bool,
    pub audio_input: bool,
    pub audio_output: bool,
    pub image_output: bool,
    pub image_model: Option<String>,
    pub inner: Vec<Inner>,
    /// Searches that the call spells out itself.
    pub searches: u64,
    /// The most that its tools should make.
    tool_searches: u64,
    /// Input that is not in the body: files, earlier turns, or tools that the provider runs.
    open_input: bool,
    has_tools: bool,
    images: u64,
    /// Documents, audio and video in the body.
    attachments: u64,
    attachment_bytes: u64,
    image_bytes: u64,
    unmeterable: Option<&'static str>,
}

/// A further model that the call names.
#[derive(Debug, PartialEq)]
pub(super) struct Inner {
    pub model: Model,
    max_output: Option<u64>,
    uses: u64,
}

impl Metered {
    /// The most that it should use. `ceiling` stands in for each bound that the call does not set.
    pub fn bound(&self, ceiling: u64) -> Bill {
        self.bound_with_files(ceiling, 0)
    }

    /// The same for a call that ran and never reported its input. Nothing will correct `ceiling`
    /// then, so documents, audio and video count a token for each byte.
    pub fn bound_unreported(&self, ceiling: u64) -> Bill {
        self.bound_with_files(ceiling, self.asks.attachment_bytes.min(MAX_FILE_TOKENS))
    }

    fn bound_with_files(&self, ceiling: u64, least: u64) -> Bill {
        let asks = &self.asks;
        let files = ceiling.saturating_mul(asks.attachments).max(least);
        let unseen = files.saturating_add(if asks.open_input { ceiling } else { 0 });
        let run = |output: Option<u64>, times: u64| Usage {
            input: self.max_input.saturating_add(unseen),
            audio_input: if asks.audio_input { unseen } else { 0 },
            output: output.unwrap_or(ceiling).saturating_mul(times),
            ..Usage::default()
        };
        let mut steps = vec![Step::new(
            Model::Main,
            run(self.max_per_answer, self.answers),
        )];
        for inner in &asks.inner {
            let output = match inner.model {
                Model::Fallback(_) => inner.max_output.or(self.max_per_answer),
                _ => inner.max_output,
            };
            let mut usage = run(output, inner.uses);
            usage.input = usage.input.saturating_mul(inner.uses);
            steps.push(Step::new(inner.model.clone(), usage));
        }
        if asks.image_model.is_some() {
            let usage = Usage {
                output: ceiling,
                ..Usage::default()
            };
            steps.push(Step::new(Model::Image, usage));
        }
        Bill {
            steps,
            searches: asks.tool_searches,
            ..Bill::default()
        }
    }
}

pub fn call(meter: Meter, target: &Target, body: &Body) -> Result<Call, Refusal> {
    let header = |name| body.header(&HeaderName::from_static(name));
    for name in UNMETERABLE_HEADERS {
        if !is_storage(meter, target) && !header(name)?.is_empty() {
            return Ok(Call::Unmeterable(
                "it overrides its method or masks fields of the reply",
            ));
        }
    }
    let Route { api, format, model } = match route(meter, target) {
        Ok(route) => route,
        Err(settled) => return Ok(settled),
    };
    let json = body.model_json()?;
    if api == Api::Responses && flag(json, "background")? {
        return Ok(Call::Unmeterable("a background response reports no usage"));
    }
    let model = match model {
        Some(model) => Some(model),
        None => json.get("model")?.and_then(Json::as_str),
    };
    let Some(model) = model.filter(|model| (1..=MAX_NAME).contains(&model.len())) else {
        return Ok(Call::Unmeterable("it names no model"));
    };

    let mut asks = Asks::default();
    walk(json, &mut |member| asks.note(member, format))?;
    if browses(&model) {
        asks.tool_searches = asks.tool_searches.max(SEARCHES);
    }
    if api == Api::Responses && asks.tool_searches > 0 {
        let limit = count(json, &["max_tool_calls"])?.filter(|&limit| limit > 0);
        asks.tool_searches = limit.unwrap_or(asks.tool_searches);
    }
    let tiers = &mut asks.tiers;
    for name in [
        "x-amzn-bedrock-service-tier",
        "x-vertex-ai-llm-shared-request-type",
    ] {
        choose(&mut tiers.service, header(name)?)?;
    }
    choose(
        &mut tiers.speed,
        header("x-amzn-bedrock-performanceconfig-latency")?,
    )?;
    if api == Api::Generate {
        asks.image_output |= model.contains("-image");
        asks.audio_output |= model.contains("-tts");
    }
    if let Some(why) = asks.unmeterable {
        return Ok(Call::Unmeterable(why));
    }

    let (max_per_answer, answers) = output(api, json)?;
    let max_input = match api {
        // It reports no tokens, and is charged by the query.
        Api::Search => {
            (asks.open_input, asks.attachments, asks.attachment_bytes) = (false, 0, 0);
            0
        }
        _ => {
            let media = asks.image_bytes + asks.attachment_bytes;
            let text = (json.raw().len() as u64).saturating_sub(media);
            text + asks.images * IMAGE_TOKENS + u64::from(asks.has_tools) * TOOL_PROMPT
        }
    };
    Ok(Call::Metered(Box::new(Metered {
        model: model.into(),
        rewritten: match api {
            Api::Chat if flag(json, "stream")? => ask_for_usage(json, body.text()?)?,
            _ => None,
        },
        format,
        max_input,
        asks,
        max_per_answer,
        answers,
    })))
}

impl Asks {
    fn note(&mut self, member: &Member, format: Format) -> Result<(), Refusal> {
        for tool in member.tools() {
            self.has_tools = true;
            self.open_input |= tools::sort(tool)? != Tool::Client;
            self.tool(tool)?;
            if tools::is_search(tool)? {
                let limit = match format {
                    Format::Anthropic | Format::Bedrock => count(tool, &["max_uses"])?,
                    Format::OpenAi | Format::Gemini => None,
                };
                let limit = limit.filter(|&limit| limit > 0).unwrap_or(SEARCHES);
                self.tool_searches = self.tool_searches.saturating_add(limit);
            }
        }
        let value = member.value;
        let at_top = matches!(member.parent, "" | "additionalmodelrequestfields");
        let is_data_url = value.raw().starts_with("\"data:");
        match (member.parent, member.key) {
            (_, "servicetier") if at_top && !value.is_object() => {
                choose(&mut self.tiers.service, &name(value)?)?;
            }
            ("servicetier", "type") => choose(&mut self.tiers.service, &name(value)?)?,
            (_, "speed") if at_top => choose(&mut self.tiers.speed, &name(value)?)?,
            ("performanceconfig", "latency") => choose(&mut self.tiers.speed, &name(value)?)?,
            (_, "inferencegeo") if at_top => choose(&mut self.tiers.region, &name(value)?)?,
            (_, "fallbacks") if at_top => {
                for fallback in value.items() {
                    self.inner(fallback, Model::Fallback)?;
                }
            }
            (_, "ttl") => self.long_cache |= !matches!(&*name(value)?, "5m" | "30m"),
            (_, "modalities" | "responsemodalities") if member.kind.is_none() => {
                for modality in each(value) {
                    let modality = name(modality)?.to_ascii_lowercase();
                    self.audio_output |= modality == "audio";
                    self.image_output |= matches!(&*modality, "image" | "video");
                }
            }
            (_, "mimetype") => {
                let media_type = name(value)?.to_ascii_lowercase();
                self.audio_input |=
                    media_type.starts_with("audio/") || media_type.starts_with("video/");
            }
            (_, "inputaudio" | "audiourl") | ("messages", "audio") => {
                self.audio_input = true;
                self.open_input = true;
            }
            ("commands", "searchquery" | "imagequery") => {
                self.searches += each(value).count() as u64
            }
            ("", "websearchoptions") => {
                self.open_input = true;
                self.tool_searches = self.tool_searches.max(SEARCHES);
            }
            ("", "prompt") => self.open_input |= value.is_object(),
            (_, "type") => self.open_input |= member.kind == Some("item_reference"),
            (_, key) => self.open_input |= OUTSIDE_INPUT.contains(&key),
        }
        let inline = match member.key {
            _ if value.raw().starts_with("\"data:text/") => None,
            _ if is_data_url && (member.is_url() || member.key == "filedata") => {
                Some((value, value.raw().starts_with("\"data:image/")))
            }
            "source" | "inlinedata" | "inputaudio" => inline_media(member, format)?,
            _ => None,
        };
        // Only a string, since what is inside any other value is visited and could count again.
        if let Some((data, is_image)) = inline.filter(|(data, _)| data.raw().starts_with('"')) {
            let bytes = match is_image {
                true => &mut self.image_bytes,
                false => &mut self.attachment_bytes,
            };
            *bytes += data.raw().len() as u64;
            self.images += u64::from(is_image);
            self.attachments += u64::from(!is_image);
        } else if member.is_url() && !value.is_object() {
            self.open_input = true;
        }
        Ok(())
    }

    fn tool(&mut self, tool: Json) -> Result<(), Refusal> {
        let text = |key| present(tool, key)?.map(name).transpose();
        match tool.get("type")?.and_then(Json::as_str).as_deref() {
            Some(kind) if kind.starts_with("advisor_") => self.inner(tool, Model::Advisor)?,
            Some("image_generation") => {
                let model = text("model")?.unwrap_or(IMAGE_MODEL.into());
                if present(tool, "svg")?.is_some()
                    || text("output_format")?.as_deref() == Some("svg")
                {
                    self.unmeterable =
                        Some("the model that draws an SVG is not in the usage report");
                }
                if self
                    .image_model
                    .replace(model.clone())
                    .is_some_and(|other| other != model)
                {
                    self.unmeterable = Some("two image models would share one usage report");
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn inner(&mut self, entry: Json, role: fn(String) -> Model) -> Result<(), Refusal> {
        if self.inner.len() == MAX_INNER_MODELS {
            self.unmeterable = Some("it names too many models");
            return Ok(());
        }
        let Some(model) = present(entry, "model")? else {
            self.unmeterable = Some("a fallback or an advisor names no model");
            return Ok(());
        };
        // It is reserved for as if the whole call were fast. The report says what it was.
        if present(entry, "speed")?.map(name).transpose()?.as_deref() == Some("fast") {
            self.tiers.speed = Some("fast".into());
        }
        self.inner.push(Inner {
            model: role(name(model)?),
            max_output: count(entry, &["max_tokens"])?.filter(|&limit| limit > 0),
            uses: count(entry, &["max_uses"])?.unwrap_or(1).max(1),
        });
        Ok(())
    }
}

/// The base64 of a file that an object holds, and whether that is an image.
fn inline_media<'a>(
    member: &Member<'a>,
    format: Format,
) -> Result<Option<(Json<'a>, bool)>, Refusal> {
    let object = member.value;
    let text = |keys: &[&str]| Ok::<_, Refusal>(object.get_spelled(keys)?.and_then(Json::as_str));
    if format == Format::Bedrock
        && let Some(bytes) = object.get("bytes")?
    {
        return Ok(Some((bytes, member.parent == "image")));
    }
    let media_type = match member.key {
        "source" if text(&["type"])?.as_deref() != Some("base64") => return Ok(None),
        "source" => text(&["media_type"])?,
        _ => text(&["mimeType", "mime_type"])?,
    };
    let media_type = media_type.unwrap_or_default();
    // Text has as many tokens in base64 as without.
    let data = object
        .get("data")?
        .filter(|_| !media_type.starts_with("text/"));
    Ok(data.map(|data| (data, media_type.starts_with("image/"))))
}

/// A call may make one choice in several places, but they must agree.
fn choose(choice: &mut Option<String>, name: &str) -> Result<(), Refusal> {
    let name = name.to_ascii_lowercase();
    match choice {
        _ if name.is_empty() => {}
        Some(other) if *other != name && name != "standard" => {
            return Err(unreadable("it names two service tiers, speeds or regions"));
        }
        Some(_) => {}
        None => *choice = Some(name),
    }
    Ok(())
}

/// The limit that the call names for each answer, and how many answers it asks for.
fn output(api: Api, json: Json) -> Result<(Option<u64>, u64), Refusal> {
    let count = |key| count(json, &[key]);
    let nested = |outer: &[&str], key: &[&str]| match json.get_spelled(outer)? {
        Some(config) => self::count(config, key),
        None => Ok(None),
    };
    let (limit, answers) = match api {
        Api::Embeddings | Api::Search => return Ok((Some(0), 1)),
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
        Api::Generate => {
            let config = ["generationConfig", "generation_config"];
            (
                nested(&config, &["maxOutputTokens", "max_output_tokens"])?,
                nested(&config, &["candidateCount", "candidate_count"])?,
            )
        }
        Api::Converse => (nested(&["inferenceConfig"], &["maxTokens"])?, None),
        Api::Invoke => {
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
    Ok((
        limit.filter(|&limit| limit > 0),
        answers.unwrap_or(1).max(1),
    ))
}

fn ask_for_usage(json: Json, text: &str) -> Result<Option<Vec<u8>>, Refusal> {
    let edit = match present(json, "stream_options")? {
        Some(options) if flag(options, "include_usage")? => return Ok(None),
        Some(options) => options.set(text, "include_usage", "true")?,
        None => json.set(text, "stream_options", r#"{"include_usage":true}"#)?,
    };
    Ok(Some(edited(text, &[edit]).into()))
}

fn present<'a>(object: Json<'a>, key: &str) -> Result<Option<Json<'a>>, Refusal> {
    Ok(object.get(key)?.filter(|value| !value.is_null()))
}

/// Google also takes the number of an enum's value, which would hide what it stands for.
fn name(value: Json) -> Result<String, Refusal> {
    let name = value.as_str().filter(|name| name.len() <= MAX_NAME);
    name.map(String::from).ok_or_else(|| {
        unreadable("a model, tier, modality or lifetime in it is not given by its name")
    })
}

fn flag(object: Json, key: &str) -> Result<bool, Refusal> {
    (present(object, key)?.map_or(Some(false), Json::as_bool))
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
