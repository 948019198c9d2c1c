//! Visits the members of a call that the vendor acts on, and skips the caller's own data:
//! schemas, tool arguments and tool results, which may contain any key.

use std::borrow::Cow;

use crate::common::Refusal;
use crate::protocols::Json;
use crate::protocols::json::{find_member, folded};

/// Each level of nesting rereads its content, so this bounds the work. The vendors' formats need 11.
const MAX_DEPTH: usize = 20;

/// The limit on [`work`]. For a very long call, twice its length applies instead.
const MAX_WORK: usize = 64 << 20;
const KEPT_MEMBERS: usize = 32;

/// Keys whose value is the caller's data wherever they appear.
const DATA: [&str; 20] = [
    "args",
    "arguments",
    "attributes",
    "env",
    "guidedjson",
    "headers",
    "inputexamples",
    "inputschema",
    "json",
    "jsonschema",
    "labels",
    "outputschema",
    "parameterdefinitions",
    "parametersjsonschema",
    "parsed",
    "parsedarguments",
    "responsejsonschema",
    "responseschema",
    "schema",
    "toolchoice",
];

const TOOL_CALLS: [&str; 3] = ["tool_use", "server_tool_use", "mcp_tool_use"];

/// Types of an interaction's block that may name content to load.
const MEDIA_BLOCKS: [&str; 4] = ["audio", "document", "image", "video"];
/// Types of block in which an earlier turn cites a page. The vendor does not load it again.
const CITATIONS: [&str; 11] = [
    "browser_state",
    "code_interpreter_call",
    "file_citation",
    "google_maps_result",
    "place_citation",
    "url_citation",
    "url_context_result",
    "web_fetch_result",
    "web_search_call",
    "web_search_result",
    "web_search_result_location",
];
/// The lists that hold such blocks.
const BLOCK_LISTS: [&str; 5] = ["annotations", "citations", "content", "input", "output"];
/// The members of such a block that are part of the citation.
const CITATION_PARTS: [&str; 12] = [
    "action",
    "location",
    "outputs",
    "places",
    "result",
    "results",
    "reviewsnippets",
    "sources",
    "statechanges",
    "tabs",
    "urlcitation",
    "web",
];

/// Keys are in lower case, without `_` and `-`, so that every spelling counts.
pub struct CallMember<'a> {
    /// The key of the object that holds it, or of that object's list. Empty at the top.
    pub parent: &'a str,
    /// The `type` of that object.
    pub kind: Option<&'a str>,
    pub key: &'a str,
    pub value: Json<'a>,
    in_citation: bool,
}

impl CallMember<'_> {
    /// Whether it gives the vendor a URL to load from or write to, `data:` URLs included.
    pub fn is_url(&self) -> bool {
        match (self.parent, self.key) {
            (_, "url" | "sourcewebsiteurl") => !self.in_citation,
            ("annotations", "documenturi" | "imageurl") => !self.in_citation,
            // The page that the caller's browser showed in a screenshot.
            ("output", "currenturl") => false,
            (_, key) => names_url(key),
        }
    }

    /// The tool definitions that it holds.
    pub fn tools(&self) -> impl Iterator<Item = Json<'_>> {
        // OpenAI's updates to a list of tools hold each under `definition`.
        let is_update =
            |(key, _): (Cow<str>, Json)| ["add", "remove", "replace"].contains(&&*folded(&key));
        let holds_tools = match self.key {
            "tools" => self.value.is_array() || !self.value.members().all(is_update),
            key => matches!(key, "definition" | "addedtools"),
        };
        one_or_many(self.value).filter(move |tool| holds_tools && tool.is_object())
    }

    fn is_data(&self) -> bool {
        match (self.parent, self.key) {
            // The caller names a stored prompt's variables, and each may be an image.
            ("variables", _) => false,
            ("content", "input") => self.kind.is_some_and(|kind| TOOL_CALLS.contains(&kind)),
            ("tooluse", "input") => true,
            // An interaction may give a bare schema there.
            ("responseformat", "properties" | "items" | "$defs" | "anyof") => true,
            // In an interaction. A list holds blocks, and so may an object that looks like one.
            ("input", "result") if self.value.is_object() => {
                let is_block = |value: Json| {
                    let mut kinds = value.members().filter(|(key, _)| folded(key) == "type");
                    kinds.any(|(_, kind)| {
                        kind.as_str()
                            .is_some_and(|it| MEDIA_BLOCKS.contains(&&*folded(&it)))
                    })
                };
                let holds_blocks = |(key, value): (Cow<str>, Json)| {
                    ["items", "content"].contains(&&*folded(&key))
                        && one_or_many(value).any(is_block)
                };
                matches!(
                    self.kind,
                    Some("function_result" | "mcp_server_tool_result")
                ) && !is_block(self.value)
                    && !self.value.members().any(holds_blocks)
            }
            // At the top, `parameters` holds a prediction's settings.
            (parent, "parameters" | "response") => !parent.is_empty(),
            (_, key) => DATA.contains(&key) || key.contains("metadata"),
        }
    }
}

/// Matches by suffix, so that a member which a vendor adds later is judged too.
pub fn names_url(key: &str) -> bool {
    let endings = ["url", "urls", "uri", "uris", "uriprefix", "endpoint"];
    endings.iter().any(|ending| key.ends_with(ending))
}

/// The items of a list, or else the value alone, which Google takes for a list of one.
pub fn one_or_many(value: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    let alone = !value.is_array() && !value.is_null();
    value.items().chain(alone.then_some(value))
}

type MemberVisitor<'v> = dyn FnMut(&CallMember) -> Result<(), Refusal> + 'v;

pub fn walk(call: Json, visit: &mut MemberVisitor) -> Result<(), Refusal> {
    let text = call.raw().as_bytes();
    let most = MAX_WORK.max(text.len().saturating_mul(2));
    if text.len().saturating_mul(MAX_DEPTH) > most && work(text) > most {
        let why = "its JSON has too many values, nested too deep";
        return Err(Refusal::BodyTooLarge(why.into()));
    }
    descend(call, "", false, 0, visit)
}

/// Counts each byte once for each level above it. A string's plain bytes are skipped so fast that
/// they do not count, which leaves room for files and long prompts at any depth.
fn work(text: &[u8]) -> usize {
    let (mut at, mut depth, mut in_string, mut sum) = (0, 0_usize, false, 0_usize);
    while let Some(byte) = text.get(at) {
        sum = sum.saturating_add(depth.min(MAX_DEPTH));
        at += 1;
        match byte {
            b'\\' => at += 1,
            b'"' => in_string = !in_string,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if in_string {
            let rest = text.get(at..).unwrap_or_default();
            at += memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
        }
    }
    sum
}

fn descend(
    value: Json,
    parent: &str,
    in_citation: bool,
    depth: usize,
    visit: &mut MemberVisitor,
) -> Result<(), Refusal> {
    if !value.is_object() && !value.is_array() {
        return Ok(());
    }
    if depth == MAX_DEPTH {
        let why =
            format!("outside schemas and tools' data, its JSON is over {MAX_DEPTH} levels deep");
        return Err(Refusal::BodyTooLarge(why.into()));
    }
    for item in value.items() {
        descend(item, parent, in_citation, depth + 1, visit)?;
    }
    // Finding a member's end reads all of it, so that is done only once for the first few.
    let mut rest = value.members();
    let first: Vec<_> = rest.by_ref().take(KEPT_MEMBERS).collect();
    let members = first.iter().cloned().chain(rest);
    let kind = find_member(members.clone(), &["type"])?.and_then(Json::as_str);
    let kind = kind.as_deref();
    let in_citation = in_citation
        || match kind {
            Some(kind) => BLOCK_LISTS.contains(&parent) && CITATIONS.contains(&kind),
            // Bedrock's citations have no `type` member.
            None => parent == "citations",
        };
    for (key, value) in members.filter(|(_, value)| !value.is_null()) {
        let key = &*folded(&key);
        let member = CallMember {
            parent,
            kind,
            key,
            value,
            in_citation,
        };
        if !member.is_data() {
            visit(&member)?;
            let in_citation = in_citation && CITATION_PARTS.contains(&key);
            // Only the top has no parent.
            let key = if key.is_empty() { "_" } else { key };
            descend(value, key, in_citation, depth + 1, visit)?;
        }
    }
    Ok(())
}
