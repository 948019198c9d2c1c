//! Finds the features of a call that add to its cost: tools, media, tiers and further models.

use crate::common::Refusal;
use crate::protocols::llm::request::tools::{self, ToolAccess};
use crate::protocols::llm::request::walk::{CallMember, one_or_many};
use crate::protocols::llm::usage::{Model, Tiers, UsageFormat};
use crate::protocols::{Json, unreadable};

pub const MAX_NAME: usize = 256;
const MAX_INNER_MODELS: usize = 16;

/// How many searches are reserved for a search tool without a limit.
pub const SEARCHES: u64 = 10;

/// What OpenAI's `image_generation` tool uses unless it is told otherwise.
const IMAGE_MODEL: &str = "gpt-image-2.6-sunburst";

/// Keys for input that is not in the body.
const OUTSIDE_INPUT: [&str; 9] = [
    "cachedcontent",
    "continuationtoken",
    "conversation",
    "fileid",
    "mcpservers",
    "previousinteractionid",
    "previousresponseid",
    "thread",
    "websearchoptions",
];

/// What a call asks for beyond text from one model at its base price.
#[derive(Debug, Default, PartialEq)]
pub struct CallFeatures {
    pub tiers: Tiers,
    pub long_cache: bool,
    pub audio_input: bool,
    pub audio_output: bool,
    pub image_output: bool,
    pub image_model: Option<String>,
    pub inner: Vec<InnerModel>,
    /// Searches that the body lists explicitly.
    pub searches: u64,
    /// An upper bound on the searches that its tools make.
    pub tool_searches: u64,
    /// Input that is not in the body: files, earlier turns, or tools that the provider runs.
    pub has_external_input: bool,
    pub has_tools: bool,
    pub images: u64,
    /// Documents, audio and video in the body.
    pub attachments: u64,
    pub attachment_bytes: u64,
    pub image_bytes: u64,
    pub unmeterable: Option<&'static str>,
}

/// A further model that the call names.
#[derive(Debug, PartialEq)]
pub struct InnerModel {
    pub model: Model,
    pub max_output: Option<u64>,
    pub uses: u64,
}

impl CallFeatures {
    pub fn visit(&mut self, member: &CallMember, format: UsageFormat) -> Result<(), Refusal> {
        for tool in member.tools() {
            self.has_tools = true;
            self.has_external_input |= tools::classify(tool)? != ToolAccess::Client;
            self.tool(tool)?;
            if tools::is_search(tool)? {
                let limit = match format {
                    UsageFormat::Anthropic | UsageFormat::Bedrock => count(tool, &["max_uses"])?,
                    UsageFormat::OpenAi | UsageFormat::Gemini => None,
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
                for modality in one_or_many(value) {
                    let modality = name(modality)?.to_ascii_lowercase();
                    self.audio_output |= modality == "audio";
                    self.image_output |= matches!(&*modality, "image" | "video");
                }
            }
            ("responseformat", "type" | "mimetype") => {
                let modality = member.kind.unwrap_or_default().to_ascii_lowercase();
                self.audio_output |= modality == "audio";
                self.image_output |= matches!(&*modality, "image" | "video");
            }
            ("input" | "content" | "result", "type")
                if format == UsageFormat::Gemini
                    && matches!(member.kind, Some("audio" | "video")) =>
            {
                self.audio_input = true;
            }
            (_, "input" | "content" | "result") if format == UsageFormat::Gemini => {
                one_or_many(value).try_for_each(|block| self.interaction_block(block))?;
            }
            ("", "environment") if format == UsageFormat::Gemini => self.has_external_input = true,
            (_, "mimetype") => {
                let media_type = name(value)?.to_ascii_lowercase();
                self.audio_input |=
                    media_type.starts_with("audio/") || media_type.starts_with("video/");
            }
            (_, "inputaudio" | "audiourl") | ("messages", "audio") => {
                self.audio_input = true;
                self.has_external_input = true;
            }
            ("commands", "searchquery" | "imagequery") => {
                self.searches += one_or_many(value).count() as u64
            }
            ("", "websearchoptions") => {
                self.has_external_input = true;
                self.tool_searches = self.tool_searches.max(SEARCHES);
            }
            ("", "prompt") => self.has_external_input |= value.is_object(),
            (_, "type") => self.has_external_input |= member.kind == Some("item_reference"),
            (_, key) => self.has_external_input |= OUTSIDE_INPUT.contains(&key),
        }
        let inline = match member.key {
            _ if value.raw().starts_with("\"data:text/") => None,
            _ if is_data_url && (member.is_url() || member.key == "filedata") => {
                Some((value, value.raw().starts_with("\"data:image/")))
            }
            "source" | "inlinedata" | "inputaudio" => inline_media(member, format)?,
            _ => None,
        };
        // Count only strings: the walk descends into other values, and would count them twice.
        if let Some((data, is_image)) = inline.filter(|(data, _)| data.raw().starts_with('"')) {
            self.count_media(data, is_image);
        } else if member.is_url() && !value.is_object() {
            self.has_external_input = true;
        }
        Ok(())
    }

    fn count_media(&mut self, data: Json, is_image: bool) {
        let bytes = match is_image {
            true => &mut self.image_bytes,
            false => &mut self.attachment_bytes,
        };
        *bytes += data.raw().len() as u64;
        self.images += u64::from(is_image);
        self.attachments += u64::from(!is_image);
    }

    /// An interaction holds a file's base64 in the block itself.
    fn interaction_block(&mut self, block: Json) -> Result<(), Refusal> {
        let kind = block.get("type")?.and_then(Json::as_str);
        let Some(kind @ ("image" | "audio" | "video" | "document")) = kind.as_deref() else {
            return Ok(());
        };
        let media_type = block.get_any_spelling(&["mime_type", "mimeType"])?;
        let is_text = (media_type.and_then(Json::as_str)).is_some_and(|it| it.starts_with("text/"));
        if let Some(data) = block
            .get("data")?
            .filter(|data| data.raw().starts_with('"') && !is_text)
        {
            self.count_media(data, kind == "image");
        }
        Ok(())
    }

    fn tool(&mut self, tool: Json) -> Result<(), Refusal> {
        let text = |key| tool.get_non_null(key)?.map(name).transpose();
        match tool.get("type")?.and_then(Json::as_str).as_deref() {
            Some(kind) if kind.starts_with("advisor_") => self.inner(tool, Model::Advisor)?,
            Some("image_generation") => {
                let model = text("model")?.unwrap_or(IMAGE_MODEL.into());
                if tool.get_non_null("svg")?.is_some()
                    || text("output_format")?.as_deref() == Some("svg")
                {
                    self.unmeterable =
                        Some("the model that draws an SVG is not in the usage report");
                }
                if (self.image_model.replace(model.clone())).is_some_and(|other| other != model) {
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
        let Some(model) = entry.get_non_null("model")? else {
            self.unmeterable = Some("a fallback or an advisor names no model");
            return Ok(());
        };
        // Reserve as if the whole call were fast. The usage report corrects that.
        let speed = entry.get_non_null("speed")?.map(name).transpose()?;
        if speed.as_deref() == Some("fast") {
            self.tiers.speed = Some("fast".into());
        }
        self.inner.push(InnerModel {
            model: role(name(model)?),
            max_output: count(entry, &["max_tokens"])?.filter(|&limit| limit > 0),
            uses: count(entry, &["max_uses"])?.unwrap_or(1).max(1),
        });
        Ok(())
    }
}

/// The base64 of a file that an object holds, and whether that is an image.
fn inline_media<'a>(
    member: &CallMember<'a>,
    format: UsageFormat,
) -> Result<Option<(Json<'a>, bool)>, Refusal> {
    let object = member.value;
    let text =
        |keys: &[&str]| Ok::<_, Refusal>(object.get_any_spelling(keys)?.and_then(Json::as_str));
    if format == UsageFormat::Bedrock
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
    let is_text = media_type.starts_with("text/");
    let data = object.get("data")?.filter(|_| !is_text);
    Ok(data.map(|data| (data, media_type.starts_with("image/"))))
}

/// A call may make one choice in several places, but they must agree.
pub fn choose(choice: &mut Option<String>, name: &str) -> Result<(), Refusal> {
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

/// Refuses a number. Google accepts one for an enum value, which would hide its meaning from us.
fn name(value: Json) -> Result<String, Refusal> {
    let name = value.as_str().filter(|name| name.len() <= MAX_NAME);
    name.map(String::from).ok_or_else(|| {
        unreadable("a model, tier, modality or lifetime in it is not given by its name")
    })
}

pub fn flag(object: Json, key: &str) -> Result<bool, Refusal> {
    (object.get_non_null(key)?.map_or(Some(false), Json::as_bool))
        .ok_or_else(|| unreadable(format!("its `{key}` is neither true nor false")))
}

pub fn count(object: Json, spellings: &[&str]) -> Result<Option<u64>, Refusal> {
    let value = (object.get_any_spelling(spellings)?).filter(|it| !it.is_null());
    let key = spellings.first().unwrap_or(&"");
    let number = value.map(|value| value.raw().trim_end_matches(".0").parse());
    (number.transpose()).map_err(|_| unreadable(format!("its `{key}` is not a whole number")))
}
