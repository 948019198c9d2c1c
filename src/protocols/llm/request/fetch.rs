//! The hosts that a call asks its vendor to contact. `docs/vendor-fetch.md` has the rules.

use std::collections::HashSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::environment::{self, EnvironmentAccess};
use super::tools::{self, ToolAccess};
use super::walk::{CallMember, names_url, one_or_many, walk};
use crate::common::{Host, Refusal, Target, parse_authority};
use crate::protocols::json::folded;
use crate::protocols::{BufferedBody, Json, unreadable};

/// The last segments of paths that take a model call. Vendors read these as JSON whatever their
/// Content-Type says. Google's end in `:verb` instead.
const CALLS: [&str; 20] = [
    "batches",
    "cachedcontents",
    "compact",
    "complete",
    "completions",
    "conversations",
    "converse",
    "converse-stream",
    "count-tokens",
    "count_tokens",
    "embeddings",
    "input_tokens",
    "interactions",
    "invoke",
    "invoke-with-response-stream",
    "items",
    "messages",
    "moderations",
    "responses",
    "search",
];

/// Models that browse without being given a tool.
const BROWSING_MODELS: [&str; 3] = ["-search-preview", "-search-api", "deep-research"];

/// Google's system parameters that leave the call as it is. Others replace its body (`$req`), its
/// method or its headers.
const HARMLESS_SYSTEM_PARAMETERS: [&str; 7] = [
    "$.xgafv",
    "$alt",
    "$fields",
    "$key",
    "$prettyprint",
    "$quotauser",
    "$userproject",
];

/// Bounds the work: each domain is compared with every entry of the policy's `block`.
const MAX_DOMAINS: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum Fetch {
    Host(Host),
    /// A host and every name under it.
    Domain(Host),
    /// The text names, for the refusal, what may contact any host.
    Anywhere(&'static str),
}

/// Whether `for_each_fetch` must be given the body. Uploads of files stream.
pub fn needs_body(target: &Target, headers: &HeaderMap) -> bool {
    let says_json = |value: &http::HeaderValue| {
        let media_type = value.as_bytes().split(|&byte| byte == b';').next();
        let media_type = media_type.unwrap_or_default().to_ascii_lowercase();
        memchr::memmem::find(&media_type, b"json").is_some()
    };
    let is_upload = || (target.readings()).all(|(path, _)| path.starts_with("/upload/"));
    (is_call(target) || headers.get_all(CONTENT_TYPE).iter().any(says_json))
        && !is_upload()
        && !is_cloud_storage(target)
}

/// Cloud Storage's paths are object names and its bodies are file content, never model calls.
pub fn is_cloud_storage(target: &Target) -> bool {
    let host = target.origin().host.as_str();
    let bucket = host.strip_suffix("storage.googleapis.com");
    bucket.is_some_and(|bucket| bucket.is_empty() || bucket.ends_with('.'))
}

/// Google reads `$` parameters on every path, and with any method.
pub fn has_unknown_system_parameter(target: &Target) -> bool {
    parameters(target).any(|name| is_unknown_system_parameter(&name))
}

fn is_unknown_system_parameter(name: &str) -> bool {
    name.starts_with('$') && !HARMLESS_SYSTEM_PARAMETERS.contains(&name)
}

/// The folded names in the query string.
fn parameters(target: &Target) -> impl Iterator<Item = String> {
    let parts = target.query().unwrap_or_default().split(';');
    let pairs = parts.flat_map(|part| form_urlencoded::parse(part.as_bytes()));
    pairs.map(|(name, _)| folded(name.trim()).into_owned())
}

pub fn browses(model: &str) -> bool {
    let model = model.to_ascii_lowercase();
    BROWSING_MODELS.iter().any(|part| model.contains(part))
}

fn is_call(target: &Target) -> bool {
    target.readings().any(|(path, _)| {
        let last = path.trim_end_matches('/').rsplit('/').next();
        let last = last.unwrap_or_default().to_ascii_lowercase();
        CALLS.contains(&&*last) || last.contains(':')
    })
}

/// Calls `allow` for each fetch, and stops at the first refusal. `body` is `None` if it is not
/// needed.
pub fn for_each_fetch(
    target: &Target,
    body: Option<&BufferedBody>,
    allow: &mut dyn FnMut(Fetch) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    if target.is_websocket() {
        allow(Fetch::Anywhere("a WebSocket, whose messages are not read,"))?;
    }
    let Some(body) = body else {
        return Ok(());
    };
    if is_call(target) && parameters(target).any(|name| changes_the_call(&name)) {
        allow(Fetch::Anywhere("a query string that adds to the body"))?;
    }
    if body.is_empty() {
        return Ok(());
    }
    let call = body.model_json()?;
    // Codex's own search call, whose commands can open a page.
    let is_search = |(path, _): (&str, _)| path.to_ascii_lowercase().contains("/alpha/search");
    if target.readings().any(is_search) {
        let web_access = call.pointer("/settings/external_web_access")?;
        if web_access.and_then(Json::as_bool) != Some(false) {
            let what = "a search without `external_web_access: false`";
            allow(Fetch::Anywhere(what))?;
        }
    }
    let own = &target.origin().host;
    let is_inner = false;
    let is_interaction =
        (target.readings()).any(|(path, _)| path.to_ascii_lowercase().contains("interactions"));
    FetchFinder {
        own,
        allow,
        is_inner,
        is_interaction,
        domains: HashSet::new(),
    }
    .call(call)
}

/// Google fills a call's fields from parameters such as `contents.parts.text`.
fn changes_the_call(name: &str) -> bool {
    (name.contains('.') && name != "$.xgafv")
        || names_url(name)
        || name == "tools"
        || is_unknown_system_parameter(name)
}

struct FetchFinder<'a> {
    /// The vendor's own host.
    own: &'a Host,
    allow: &'a mut dyn FnMut(Fetch) -> Result<(), Refusal>,
    /// Whether it is reading a base64 body that is nested in the request's body.
    is_inner: bool,
    /// Whether the call is to Gemini's Interactions API.
    is_interaction: bool,
    /// The domains that have already been allowed.
    domains: HashSet<Host>,
}

impl FetchFinder<'_> {
    fn call(&mut self, call: Json) -> Result<(), Refusal> {
        walk(call, &mut |member| self.member(member))
    }

    fn member(&mut self, member: &CallMember) -> Result<(), Refusal> {
        for tool in member.tools() {
            match tools::classify(tool)? {
                ToolAccess::Client | ToolAccess::NoNetwork => {}
                ToolAccess::Domains(domains) => domains
                    .items()
                    .try_for_each(|it| self.domain(it.as_str().as_deref()))?,
                ToolAccess::AnyHost(what) => (self.allow)(Fetch::Anywhere(what))?,
            }
        }
        let value = member.value;
        let open = match (member.parent, member.key) {
            _ if member.is_url() => return one_or_many(value).try_for_each(|url| self.url(url)),
            // Some compatible services load a file from here.
            (_, "filedata") if value.as_str().is_some_and(|text| text.contains("://")) => {
                return self.url(value);
            }
            ("", "environment") if self.is_interaction => return self.environment(value),
            ("invokemodel", "body") => return self.encoded_call(value),
            (_, "websearchoptions") => "`web_search_options`",
            (_, "model") if value.as_str().is_some_and(|model| browses(&model)) => {
                "a model that browses"
            }
            ("", "agent") => "an agent that the vendor runs",
            ("prompt", "id") => "a stored prompt, which may have tools,",
            (_, "inputfileid") | ("inputconfig", "filename") => "a batch whose calls are in a file",
            _ => return Ok(()),
        };
        (self.allow)(Fetch::Anywhere(open))
    }

    fn environment(&mut self, environment: Json) -> Result<(), Refusal> {
        for access in environment::accesses(environment)? {
            match access {
                EnvironmentAccess::AnyHost(what) => (self.allow)(Fetch::Anywhere(what))?,
                EnvironmentAccess::Source(url) => {
                    self.host(url.and_then(Json::as_str).as_deref().and_then(host_of))?;
                }
                EnvironmentAccess::Allowed(name) => {
                    let name = name.and_then(Json::as_str).unwrap_or_default();
                    match name.strip_prefix("*.") {
                        Some(domain) => self.domain(Some(domain))?,
                        None => self.host(host_of(&format!("https://{name}")))?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Bedrock counts the tokens of a body that is given in base64.
    fn encoded_call(&mut self, body: Json) -> Result<(), Refusal> {
        let text = (body.as_str().filter(|_| !self.is_inner))
            .and_then(|text| STANDARD.decode(&*text).ok())
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .ok_or_else(|| unreadable("its `invokeModel.body` is not JSON in base64"))?;
        self.is_inner = true;
        self.call(Json::parse_with_lone_surrogates(&text)?)
    }

    fn url(&mut self, url: Json) -> Result<(), Refusal> {
        // An object's own `url` is visited next.
        if !url.raw().starts_with('"') && !url.is_array() {
            return Ok(());
        }
        if url.raw().starts_with("\"data:") {
            return Ok(());
        }
        match url.as_str() {
            // The id of an uploaded file, or a path in a batch.
            Some(text) if text.is_empty() || is_relative(&text) => Ok(()),
            Some(text) if is_upload_at(self.own, &text) => Ok(()),
            text => self.host(text.as_deref().and_then(host_of)),
        }
    }

    /// An entry of `allowed_domains` may have a path after the domain.
    fn domain(&mut self, domain: Option<&str>) -> Result<(), Refusal> {
        let url = domain.map(|domain| format!("https://{domain}"));
        let Some(domain) = url.as_deref().and_then(host_of) else {
            return self.host(None);
        };
        if !self.domains.insert(domain.clone()) {
            return Ok(());
        }
        if self.domains.len() > MAX_DOMAINS {
            let why = "its tools name more than 1,000 domains";
            return Err(Refusal::BodyTooLarge(why.into()));
        }
        (self.allow)(Fetch::Domain(domain))
    }

    fn host(&mut self, host: Option<Host>) -> Result<(), Refusal> {
        let unclear = Fetch::Anywhere("a URL or domain whose host is not plain");
        (self.allow)(host.map_or(unclear, Fetch::Host))
    }
}

fn is_relative(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_".contains(&byte);
    (text.starts_with("files/") || text.starts_with("/v1/")) && text.bytes().all(plain)
}

/// Gemini names an uploaded file by a URL on its own host.
fn is_upload_at(own: &Host, url: &str) -> bool {
    let path = url.strip_prefix(&format!("https://{own}/"));
    let path = path.and_then(|path| path.split_once('/'));
    path.is_some_and(|(version, file)| ["v1", "v1beta"].contains(&version) && is_relative(file))
}

/// `None` unless every URL parser finds the same host. A bucket may be a stranger's, so it counts
/// as the host that serves it.
fn host_of(url: &str) -> Option<Host> {
    let (scheme, rest) = url.split_once("://")?;
    let (authority, after) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:[]".contains(&byte);
    if !authority.bytes().all(plain) || (!after.starts_with('/') && after.contains('@')) {
        return None;
    }
    match &*scheme.to_ascii_lowercase() {
        "http" | "https" => parse_authority(authority).ok().map(|(host, _)| host),
        "gs" => Host::parse(&format!("{authority}.storage.googleapis.com")).ok(),
        "s3" => Host::parse(&format!("{authority}.s3.amazonaws.com")).ok(),
        _ => None,
    }
}
