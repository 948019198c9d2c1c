//! Reads each vendor's format of usage report into running totals.

use http::HeaderMap;
use serde_json::Value;

use super::scanner::ReportField;
use crate::protocols::llm::usage::{Bill, Model, ModelRun, Tiers, TokenUsage, UsageFormat};

/// Anthropic does not bill a refusal in these categories, or in none, if it comes before any output.
const FREE_REFUSALS: [&str; 3] = ["cyber", "cryptanalysis", "general_harms"];

pub struct UsageTotals {
    format: UsageFormat,
    usage: Option<TokenUsage>,
    /// Bedrock's own count, which it gives for any model but without details.
    metrics: Option<TokenUsage>,
    iterations: Vec<(String, Option<String>, TokenUsage)>,
    image: Option<TokenUsage>,
    tiers: Tiers,
    searches: u64,
    refused: bool,
    billed_refusal: bool,
    /// Whether the provider's final report has arrived.
    pub is_final: bool,
}

impl UsageTotals {
    pub fn new(format: UsageFormat, headers: &HeaderMap) -> Self {
        let header = |name: &str| headers.get(format!("x-amzn-bedrock-{name}"))?.to_str().ok();
        let count = |kind: &str| header(&format!("{kind}-token-count"))?.parse().ok();
        let metrics = count("input").map(|input| TokenUsage {
            input,
            output: count("output").unwrap_or(0),
            cache_read: count("cache-read-input").unwrap_or(0),
            cache_write: count("cache-write-input").unwrap_or(0),
            ..TokenUsage::default()
        });
        Self {
            format,
            usage: None,
            metrics,
            iterations: Vec::new(),
            image: None,
            tiers: Tiers {
                service: header("service-tier").map(str::to_ascii_lowercase),
                speed: header("performanceconfig-latency").map(str::to_ascii_lowercase),
                region: None,
            },
            searches: 0,
            refused: false,
            billed_refusal: false,
            is_final: metrics.is_some(),
        }
    }

    /// Whether a body that ends properly has given its last count. An Anthropic stream that fails
    /// after its first count still ends properly.
    pub fn is_final_at_end(&self) -> bool {
        matches!(self.format, UsageFormat::OpenAi | UsageFormat::Gemini)
    }

    /// Every provider's counts are running totals, so a report replaces the one before.
    pub fn add(&mut self, field: ReportField, value: &Value, streams: bool) {
        match field {
            ReportField::Usage | ReportField::MessageUsage | ReportField::ResponseUsage => {
                self.add_usage(field, value, streams);
            }
            ReportField::ToolUsage => {
                self.searches = count(value, "/web_search/num_requests").unwrap_or(self.searches);
                self.image = value.get("image_gen").and_then(image_tool).or(self.image);
            }
            ReportField::InvocationMetrics => {
                self.metrics = invocation_metrics(value).or(self.metrics);
                self.is_final |= self.metrics.is_some();
            }
            ReportField::EmbeddingStatistics => {
                if let Some(tokens) = value.get("token_count").and_then(Value::as_f64) {
                    let usage = self.usage.get_or_insert_default();
                    usage.input = usage.input.saturating_add(tokens as u64);
                }
            }
            ReportField::ServiceTier => {
                set(&mut self.tiers.service, value.get("type").or(Some(value)))
            }
            ReportField::PerformanceConfig => set(&mut self.tiers.speed, value.get("latency")),
            ReportField::StopDetails if has(value, "type", "refusal") => {
                self.refused = true;
                let category = value.get("category").and_then(Value::as_str);
                self.billed_refusal |= category.is_some_and(|it| !FREE_REFUSALS.contains(&it));
            }
            ReportField::StopDetails | ReportField::Type => {}
            ReportField::SearchQueries => {
                let queries = value.as_array().map_or(0, Vec::len);
                self.searches = self.searches.max(queries as u64);
            }
        }
    }

    fn add_usage(&mut self, field: ReportField, report: &Value, streams: bool) {
        let (usage, closes) = match self.format {
            UsageFormat::Bedrock if report.get("inputTokens").is_some() => (converse(report), true),
            // We do not parse other models' own reports, and use Bedrock's count instead.
            UsageFormat::Bedrock if report.get("total_tokens").is_some() => return,
            UsageFormat::Anthropic | UsageFormat::Bedrock => {
                (self.anthropic(report), field == ReportField::Usage)
            }
            UsageFormat::OpenAi => (
                openai(report),
                !streams || field == ReportField::ResponseUsage,
            ),
            UsageFormat::Gemini if report.get("total_input_tokens").is_some() => {
                // The event that opens a stream has an `interaction` too, with no output yet.
                let usage = self.interaction(report);
                let is_whole = !streams || field == ReportField::ResponseUsage;
                (
                    usage,
                    is_whole && usage.is_some_and(|usage| usage.output > 0),
                )
            }
            UsageFormat::Gemini => (self.gemini(report), false),
        };
        if usage.is_some() {
            (self.usage, self.is_final) = (usage, closes);
        }
    }

    fn anthropic(&mut self, report: &Value) -> Option<TokenUsage> {
        set(&mut self.tiers.speed, report.get("speed"));
        set(&mut self.tiers.region, report.get("inference_geo"));
        if self.format == UsageFormat::Anthropic {
            set(&mut self.tiers.service, report.get("service_tier"));
        }
        let searches = count(report, "/server_tool_use/web_search_requests");
        self.searches = searches.unwrap_or(self.searches);
        if let Some(iterations) = report.get("iterations").and_then(Value::as_array) {
            let read = |step: &Value| {
                let text = |key| step.get(key)?.as_str().map(String::from);
                let usage = anthropic(step, TokenUsage::default());
                (text("type").unwrap_or_default(), text("model"), usage)
            };
            self.iterations = iterations.iter().map(read).collect();
        }
        count(report, "/output_tokens")?;
        Some(anthropic(report, self.usage.unwrap_or_default()))
    }

    fn gemini(&mut self, report: &Value) -> Option<TokenUsage> {
        set(&mut self.tiers.service, report.get("serviceTier"));
        if let Some(traffic) = report.get("trafficType").and_then(Value::as_str) {
            let tier = traffic.strip_prefix("ON_DEMAND_").unwrap_or(traffic);
            self.tiers.service = Some(tier.to_ascii_lowercase());
        }
        let prompt = count(report, "/promptTokenCount")?;
        let tokens = |pointer| count(report, pointer).unwrap_or(0);
        let of = |list: &str, modality: &str| {
            let is_wanted = |detail: &Value| has(detail, "modality", modality);
            sum(report.get(list), "/tokenCount", is_wanted)
        };
        let uncached =
            |it| of("promptTokensDetails", it).saturating_sub(of("cacheTokensDetails", it));
        let written = |modality| of("candidatesTokensDetails", modality);
        let cache_read = tokens("/cachedContentTokenCount");
        Some(TokenUsage {
            input: (prompt.saturating_sub(cache_read))
                .saturating_add(tokens("/toolUsePromptTokenCount")),
            output: tokens("/candidatesTokenCount").saturating_add(tokens("/thoughtsTokenCount")),
            cache_read,
            audio_input: uncached("AUDIO"),
            audio_cache_read: of("cacheTokensDetails", "AUDIO"),
            audio_output: written("AUDIO"),
            image_input: uncached("IMAGE"),
            image_output: written("IMAGE").saturating_add(written("VIDEO")),
            ..TokenUsage::default()
        })
    }

    fn interaction(&mut self, report: &Value) -> Option<TokenUsage> {
        let is_search = |tool: &Value| has(tool, "type", "google_search");
        self.searches = sum(report.get("grounding_tool_count"), "/count", is_search);
        let tokens = |pointer| count(report, pointer).unwrap_or(0);
        let of = |kind: &str, modality: &str| {
            let list = report.get(format!("{kind}_tokens_by_modality"));
            sum(list, "/tokens", |detail| has(detail, "modality", modality))
        };
        let uncached = |modality| of("input", modality).saturating_sub(of("cached", modality));
        let prompt = count(report, "/total_input_tokens")?;
        let prompt = prompt.saturating_add(tokens("/total_tool_use_tokens"));
        let output = tokens("/total_output_tokens").saturating_add(tokens("/total_thought_tokens"));
        let cache_read = tokens("/total_cached_tokens");
        Some(TokenUsage {
            input: prompt.saturating_sub(cache_read),
            // The total also holds "other internal tokens".
            output: output.max(tokens("/total_tokens").saturating_sub(prompt)),
            cache_read,
            audio_input: uncached("audio"),
            audio_cache_read: of("cached", "audio"),
            audio_output: of("output", "audio"),
            image_input: uncached("image"),
            image_output: of("output", "image").saturating_add(of("output", "video")),
            ..TokenUsage::default()
        })
    }

    pub fn bill(&self) -> Option<Bill> {
        let top = match (self.usage, self.metrics) {
            (Some(usage), Some(metrics)) if metrics.total() > usage.total() => {
                usage.combine(metrics, u64::max)
            }
            (usage, metrics) => usage.or(metrics)?,
        };
        let mut steps = self.steps(top);
        steps.extend(self.image.map(|usage| ModelRun::new(Model::Image, usage)));
        Some(Bill {
            runs: steps,
            tiers: self.tiers.clone(),
            searches: self.searches,
        })
    }

    /// The top-level counts leave out compactions, advisors and attempts that were declined.
    fn steps(&self, mut top: TokenUsage) -> Vec<ModelRun> {
        let fell_back = (self.iterations.iter()).any(|(kind, ..)| kind == "fallback_message");
        let may_be_free = (self.refused || fell_back) && !self.billed_refusal;
        let (mut steps, mut last) = (Vec::new(), Model::Main);
        for (kind, name, usage) in &self.iterations {
            let model = match (kind.as_str(), name.clone()) {
                ("advisor_message", Some(name)) => Model::Advisor(name),
                (_, Some(name)) if fell_back => Model::Fallback(name),
                _ => Model::Main,
            };
            let is_attempt = matches!(kind.as_str(), "message" | "fallback_message");
            if is_attempt || kind.is_empty() {
                (top, last) = (top.combine(*usage, u64::saturating_sub), model.clone());
            }
            let was_declined = kind == "message" || self.refused;
            steps.push(ModelRun {
                model,
                usage: *usage,
                is_free: may_be_free && is_attempt && was_declined && usage.output == 0,
            });
        }
        if steps.is_empty() || top.total() > 0 {
            steps.push(ModelRun {
                model: last,
                usage: top,
                is_free: may_be_free && steps.is_empty() && top.output == 0,
            });
        }
        steps
    }
}

fn anthropic(report: &Value, before: TokenUsage) -> TokenUsage {
    let or = |pointer, before| count(report, pointer).unwrap_or(before);
    TokenUsage {
        input: or("/input_tokens", before.input),
        output: or("/output_tokens", before.output),
        cache_read: or("/cache_read_input_tokens", before.cache_read),
        cache_write: or("/cache_creation_input_tokens", before.cache_write),
        cache_write_short: or(
            "/cache_creation/ephemeral_5m_input_tokens",
            before.cache_write_short,
        ),
        cache_write_long: or(
            "/cache_creation/ephemeral_1h_input_tokens",
            before.cache_write_long,
        ),
        ..before
    }
}

fn openai(report: &Value) -> Option<TokenUsage> {
    let either = |chat, responses| count(report, chat).or(count(report, responses));
    let detail = |chat: &str, responses: &str, name: &str| {
        let under = |list: &str| count(report, &format!("/{list}_tokens_details/{name}"));
        under(chat).or(under(responses)).unwrap_or(0)
    };
    let of_input = |name| detail("prompt", "input", name);
    let of_output = |name| detail("completion", "output", name);
    let prompt = either("/prompt_tokens", "/input_tokens")?;
    let (cache_read, cache_write) = (of_input("cached_tokens"), of_input("cache_write_tokens"));
    // Some compatible services count reasoning in the total alone.
    let rest = count(report, "/total_tokens").map(|total| total.saturating_sub(prompt));
    Some(TokenUsage {
        input: prompt
            .saturating_sub(cache_read)
            .saturating_sub(cache_write),
        output: either("/completion_tokens", "/output_tokens")
            .max(rest)
            .unwrap_or(0),
        cache_read,
        cache_write,
        cache_write_short: of_input("cache_write_tokens_details/ttl_30m_tokens"),
        cache_write_long: of_input("cache_write_tokens_details/ttl_12h_tokens"),
        audio_input: of_input("audio_tokens"),
        audio_cache_read: 0,
        audio_output: of_output("audio_tokens"),
        image_input: of_input("image_tokens"),
        image_output: of_output("image_tokens"),
    })
}

/// The image tool's output counts as image tokens, except for those reported as text.
fn image_tool(report: &Value) -> Option<TokenUsage> {
    let usage = openai(report).filter(|usage| usage.total() > 0)?;
    let text = count(report, "/output_tokens_details/text_tokens").unwrap_or(0);
    Some(TokenUsage {
        image_output: usage.output.saturating_sub(text),
        ..usage
    })
}

fn converse(report: &Value) -> Option<TokenUsage> {
    let either = |converse, nova| count(report, converse).or(count(report, nova)).unwrap_or(0);
    let written = |is_long: bool| {
        let is_wanted = |detail: &Value| has(detail, "ttl", "5m") != is_long;
        sum(report.get("cacheDetails"), "/inputTokens", is_wanted)
    };
    Some(TokenUsage {
        input: count(report, "/inputTokens")?,
        output: count(report, "/outputTokens")?,
        cache_read: either("/cacheReadInputTokens", "/cacheReadInputTokenCount"),
        cache_write: either("/cacheWriteInputTokens", "/cacheWriteInputTokenCount"),
        cache_write_short: written(false),
        cache_write_long: written(true),
        ..TokenUsage::default()
    })
}

fn invocation_metrics(report: &Value) -> Option<TokenUsage> {
    Some(TokenUsage {
        input: count(report, "/inputTokenCount")?,
        output: count(report, "/outputTokenCount")?,
        cache_read: count(report, "/cacheReadInputTokenCount").unwrap_or(0),
        cache_write: count(report, "/cacheWriteInputTokenCount").unwrap_or(0),
        ..TokenUsage::default()
    })
}

/// A stream's first event repeats the call's `auto`, which says nothing of how it is served.
fn set(choice: &mut Option<String>, name: Option<&Value>) {
    if let Some(name) = name.and_then(Value::as_str).filter(|name| *name != "auto") {
        *choice = Some(name.to_ascii_lowercase());
    }
}

fn sum(list: Option<&Value>, pointer: &str, is_wanted: impl Fn(&Value) -> bool) -> u64 {
    let items = list.and_then(Value::as_array).into_iter().flatten();
    let counts = (items.filter(|item| is_wanted(item))).filter_map(|item| count(item, pointer));
    counts.fold(0, u64::saturating_add)
}

fn count(report: &Value, pointer: &str) -> Option<u64> {
    report.pointer(pointer)?.as_u64()
}

fn has(object: &Value, key: &str, text: &str) -> bool {
    object.get(key).is_some_and(|value| value == text)
}
