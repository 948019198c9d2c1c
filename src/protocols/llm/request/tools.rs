//! Classifies a tool definition: does the client or the vendor run it, and which hosts can it reach?

use super::walk::one_or_many;
use crate::common::Refusal;
use crate::protocols::Json;
use crate::protocols::json::folded;

/// Types that the client runs, or that only steer the model.
const CLIENT: [&str; 11] = [
    "apply_patch",
    "clock",
    "computer",
    "computer_use",
    "computer_use_preview",
    "custom",
    "function",
    "local_shell",
    "namespace",
    "tool_search",
    "video_read",
];

/// The same for Anthropic's types, in every dated version.
const DATED_CLIENT: [&str; 7] = [
    "bash",
    "browser_toolset",
    "computer",
    "computer_toolset",
    "memory",
    "text_editor",
    "wait",
];

/// Types that the vendor runs with no way to a host of the caller's choosing. A new version may
/// gain one, so each is named. The server of an `mcp_toolset` is judged under `mcp_servers`.
const CLOSED: [&str; 20] = [
    "advisor_20260301",
    "code_execution",
    "code_execution_20250522",
    "code_execution_20250825",
    "code_execution_20260120",
    "code_execution_20260521",
    "file_search",
    "google_maps",
    "google_search",
    "image_generation",
    "mcp_server",
    "mcp_toolset",
    "programmatic_tool_calling",
    "tool_search_tool_bm25",
    "tool_search_tool_bm25_20251119",
    "tool_search_tool_regex",
    "tool_search_tool_regex_20251119",
    "web_search_20250305",
    "web_search_20260209",
    "web_search_20260318",
];

const WEB_FETCH: [&str; 4] = [
    "web_fetch_20250910",
    "web_fetch_20260209",
    "web_fetch_20260309",
    "web_fetch_20260318",
];

/// Google and Bedrock identify a tool by its key, not by a `type`.
const CLIENT_KEYS: [&str; 5] = [
    "cachepoint",
    "computeruse",
    "function",
    "functiondeclarations",
    "toolspec",
];
/// Vendor-run tools that reach no other host than the URLs in their definition.
const CLOSED_KEYS: [&str; 8] = [
    "codeexecution",
    "enterprisewebsearch",
    "filesearch",
    "googlemaps",
    "googlesearch",
    "googlesearchretrieval",
    "mcpservers",
    "retrieval",
];
const THIRD_PARTY_KEYS: [&str; 2] = ["exaaisearch", "parallelaisearch"];

const UNKNOWN: ToolAccess = ToolAccess::AnyHost("a tool of a type that the gateway does not know");

const THIRD_PARTY: ToolAccess = ToolAccess::AnyHost("a third party's search tool");

#[derive(Clone, Copy, PartialEq)]
pub enum ToolAccess<'a> {
    Client,
    /// It contacts no host, or only the URLs in its definition.
    NoNetwork,
    /// It contacts the domains of this list, which is not empty.
    Domains(Json<'a>),
    /// It may contact any host. The text names the tool in the refusal.
    AnyHost(&'static str),
}

pub fn classify(tool: Json<'_>) -> Result<ToolAccess<'_>, Refusal> {
    let by_keys = by_keys(tool)?;
    let Some(kind) = tool.get_non_null("type")? else {
        return Ok(match by_keys {
            UNKNOWN if tool.get_non_null("name")?.is_some() => ToolAccess::Client,
            other => other,
        });
    };
    if matches!(by_keys, ToolAccess::AnyHost(_)) && by_keys != UNKNOWN {
        return Ok(by_keys);
    }
    let kind = kind.as_str().unwrap_or_default();
    let family = kind.rsplit_once('_').filter(|(_, date)| is_date(date));
    Ok(match &*kind {
        kind if CLIENT.contains(&kind) => ToolAccess::Client,
        _ if family.is_some_and(|(name, _)| DATED_CLIENT.contains(&name)) => ToolAccess::Client,
        kind if CLOSED.contains(&kind) => ToolAccess::NoNetwork,
        kind if WEB_FETCH.contains(&kind) => {
            within(Some(tool), "a `web_fetch` tool without `allowed_domains`")?
        }
        // OpenAI's search opens pages, unless it is restricted to its index.
        "web_search" | "web_search_2025_08_26" => {
            match tool
                .get_non_null("external_web_access")?
                .and_then(Json::as_bool)
            {
                Some(false) => ToolAccess::NoNetwork,
                _ => within(
                    tool.get_non_null("filters")?,
                    "a `web_search` tool without `external_web_access: false` or `allowed_domains`",
                )?,
            }
        }
        "web_search_preview" | "web_search_preview_2025_03_11" => {
            ToolAccess::AnyHost("a `web_search_preview` tool")
        }
        "url_context" => ToolAccess::AnyHost("a `url_context` tool"),
        "retrieval" => retrieval(tool)?,
        "mcp" => {
            let has = |key| tool.get_non_null(key).map(|value| value.is_some());
            match has("server_url")? && !has("connector_id")? && !has("tunnel_id")? {
                true => ToolAccess::NoNetwork,
                false => ToolAccess::AnyHost("an `mcp` tool that is not named by `server_url`"),
            }
        }
        "code_interpreter" => container(tool.get_non_null("container")?)?,
        "shell" => container(tool.get_non_null("environment")?)?,
        _ => UNKNOWN,
    })
}

/// Whether the vendor charges a fee for each web search of this tool.
pub fn is_search(tool: Json<'_>) -> Result<bool, Refusal> {
    let names_search = |name: &str| {
        let name = folded(name);
        let starts = ["websearch", "googlesearch", "enterprisewebsearch"];
        starts.iter().any(|start| name.starts_with(start))
    };
    let kind = tool.get_non_null("type")?.and_then(Json::as_str);
    Ok(kind.is_some_and(|kind| names_search(&kind))
        || (tool.members()).any(|(key, value)| !value.is_null() && names_search(&key)))
}

/// The least restricted of the tools that the keys name. A known open tool outranks an unknown key.
fn by_keys(tool: Json<'_>) -> Result<ToolAccess<'_>, Refusal> {
    let mut found = ToolAccess::Client;
    for (key, value) in tool.members().filter(|(_, value)| !value.is_null()) {
        let next = match &*folded(&key) {
            "urlcontext" => return Ok(ToolAccess::AnyHost("a `urlContext` tool")),
            key if THIRD_PARTY_KEYS.contains(&key) => {
                return Ok(THIRD_PARTY);
            }
            "systemtool" => match value
                .get_non_null("name")?
                .and_then(Json::as_str)
                .as_deref()
            {
                Some("nova_code_interpreter") => ToolAccess::NoNetwork,
                _ => return Ok(ToolAccess::AnyHost("a `systemTool`")),
            },
            key if CLIENT_KEYS.contains(&key) => continue,
            key if CLOSED_KEYS.contains(&key) => ToolAccess::NoNetwork,
            _ => UNKNOWN,
        };
        if found != UNKNOWN {
            found = next;
        }
    }
    Ok(found)
}

/// An interaction's `retrieval` searches Google's own stores, or else through a third party.
fn retrieval(tool: Json<'_>) -> Result<ToolAccess<'_>, Refusal> {
    const OWN_KEYS: [&str; 4] = [
        "type",
        "retrievaltypes",
        "ragstoreconfig",
        "vertexaisearchconfig",
    ];
    let is_own_type = |kind: Json| {
        matches!(
            kind.as_str().as_deref(),
            Some("rag_store" | "vertex_ai_search")
        )
    };
    let kinds = tool.get_non_null("retrieval_types")?;
    let is_own = kinds.into_iter().flat_map(one_or_many).all(is_own_type)
        && (tool.members())
            .all(|(key, value)| value.is_null() || OWN_KEYS.contains(&&*folded(&key)));
    Ok(if is_own {
        ToolAccess::NoNetwork
    } else {
        THIRD_PARTY
    })
}

/// OpenAI's containers have no network unless they are given a policy.
fn container<'a>(container: Option<Json<'a>>) -> Result<ToolAccess<'a>, Refusal> {
    let Some(container) = container else {
        return Ok(ToolAccess::Client);
    };
    let kind =
        |object: Json<'a>| Ok::<_, Refusal>(object.get_non_null("type")?.and_then(Json::as_str));
    let policy = container.get_non_null("network_policy")?;
    Ok(match (kind(container)?.as_deref(), policy) {
        (Some("local"), _) => ToolAccess::Client,
        (Some("auto" | "container_auto"), None) => ToolAccess::NoNetwork,
        (Some("auto" | "container_auto"), Some(policy)) => match kind(policy)?.as_deref() {
            Some("disabled") => ToolAccess::NoNetwork,
            kind => within(
                Some(policy).filter(|_| kind == Some("allowlist")),
                "a container's `network_policy` without `allowed_domains`",
            )?,
        },
        _ => ToolAccess::AnyHost("a container whose network policy was set earlier"),
    })
}

/// Vendors treat an empty `allowed_domains` as no restriction.
fn within<'a>(holder: Option<Json<'a>>, without: &'static str) -> Result<ToolAccess<'a>, Refusal> {
    let domains = holder.map(|holder| holder.get_non_null("allowed_domains"));
    let domains = domains.transpose()?.flatten();
    let domains = domains.filter(|domains| domains.items().next().is_some());
    Ok(domains.map_or(ToolAccess::AnyHost(without), ToolAccess::Domains))
}

fn is_date(text: &str) -> bool {
    text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit())
}
