//! Classifies a request to a git server by its endpoint and body.

use http::Method;

use super::push::Push;
use crate::common::refusal::Refusal;
use crate::common::target::Target;
use crate::protocols::{Body, Json, fold_case, unreadable};

pub const PUSH_SUFFIX: &str = "/git-receive-pack";

#[derive(Debug, PartialEq)]
pub enum Git {
    /// Any read, LFS downloads included.
    Fetch,
    /// A request that precedes a push. It changes nothing, but may list the refs.
    BeforePush,
    Push(Push),
    /// Storing an LFS object, or taking or releasing a lock.
    LfsUpload,
    Other,
}

/// How much of the body [`read`] has to see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Needs {
    Nothing,
    /// The commands that open a push. The pack streams.
    Commands,
    Whole,
}

#[derive(Clone, Copy, PartialEq)]
enum Endpoint {
    Refs,
    UploadPack,
    ReceivePack,
    Download,
    LfsBatch,
    LfsUpload,
    LfsVerifyLocks,
    Other,
}

pub fn needs(target: &Target) -> Needs {
    match endpoint(target) {
        Ok(Endpoint::ReceivePack) => Needs::Commands,
        Ok(Endpoint::LfsBatch) => Needs::Whole,
        _ => Needs::Nothing,
    }
}

pub fn read(target: &Target, body: &Body) -> Result<Git, Refusal> {
    Ok(match endpoint(target)? {
        Endpoint::Refs => match target.query() {
            None | Some("service=git-upload-pack") => Git::Fetch,
            Some("service=git-receive-pack") => Git::BeforePush,
            Some(_) => return Err(unreadable("its query must be one `service` of git's")),
        },
        Endpoint::UploadPack => {
            check_service("upload", target, body)?;
            Git::Fetch
        }
        Endpoint::ReceivePack => {
            check_service("receive", target, body)?;
            Push::parse(body.content()?)?.map_or(Git::BeforePush, Git::Push)
        }
        Endpoint::LfsBatch => {
            let operation = body.json_at("/operation", target.query())?;
            match operation.and_then(Json::as_str).as_deref() {
                Some("download") => Git::Fetch,
                Some("upload") => Git::LfsUpload,
                _ => return Err(unreadable("its LFS `operation` is not download or upload")),
            }
        }
        Endpoint::Download => Git::Fetch,
        Endpoint::LfsUpload => Git::LfsUpload,
        Endpoint::LfsVerifyLocks => Git::BeforePush,
        Endpoint::Other => Git::Other,
    })
}

pub fn is_smart_fetch(target: &Target) -> bool {
    (["/info/refs", "/git-upload-pack"].iter()).any(|end| target.path().ends_with(end))
}

/// Whether any reading of the path is one that a push uses.
pub fn is_push_path(target: &Target) -> bool {
    target.readings().any(|(path, _)| {
        let path = path.trim_end_matches('/').to_lowercase();
        (["/info/refs", PUSH_SUFFIX, "/info/lfs/objects/batch"].iter()).any(|e| path.ends_with(e))
    })
}

/// A server may pick the service by the query or the media type, and a REST path may happen to end
/// like git's. So the request must be just as git sends it.
fn check_service(verb: &str, target: &Target, body: &Body) -> Result<(), Refusal> {
    let (sent, right) = (
        body.media_type()?,
        format!("application/x-git-{verb}-pack-request"),
    );
    // A push may omit the type, since its commands identify it.
    let is_typed = sent == right || (verb == "receive" && sent.is_empty());
    if target.query().is_some() || !is_typed {
        let why = format!("its Content-Type must be {right}, with no query");
        return Err(unreadable(why));
    }
    Ok(())
}

/// Refuses a path whose readings name different endpoints.
fn endpoint(target: &Target) -> Result<Endpoint, Refusal> {
    let method = target.method();
    let mut all = target.readings().flat_map(|(path, _)| {
        let folded: String = fold_case(path.trim_end_matches('/')).collect();
        [route(method, path), route(method, &folded)]
    });
    match all.next() {
        Some(first) if all.all(|other| other == first) => Ok(first),
        _ => Err(Refusal::AmbiguousPath(
            "servers differ on which git endpoint the path names".into(),
        )),
    }
}

fn route(method: &Method, path: &str) -> Endpoint {
    let segments: Vec<_> = path.split('/').collect();
    let is_hex = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_hexdigit());
    match (method.as_str(), segments.as_slice()) {
        ("GET" | "HEAD", path) => match path {
            [.., "info", "refs"] => Endpoint::Refs,
            [.., "HEAD" | "head"]
            | [
                ..,
                "objects",
                "info",
                "packs" | "alternates" | "http-alternates",
            ]
            | [.., "info", "lfs", "locks"] => Endpoint::Download,
            [.., "objects", "pack", name] if name.starts_with("pack-") => Endpoint::Download,
            [.., "objects", a, b] if a.len() == 2 && is_hex(a) && is_hex(b) => Endpoint::Download,
            [.., "lfs" | "gitlab-lfs", "objects", id] if is_hex(id) => Endpoint::Download,
            _ => Endpoint::Other,
        },
        ("POST", [.., "git-upload-pack"]) => Endpoint::UploadPack,
        ("POST", [.., "git-receive-pack"]) => Endpoint::ReceivePack,
        ("POST", [.., "info", "lfs", "objects", "batch"]) => Endpoint::LfsBatch,
        ("POST", [.., "info", "lfs", "locks", "verify"]) => Endpoint::LfsVerifyLocks,
        ("POST", [.., "info", "lfs", "locks" | "verify"])
        | ("POST", [.., "info", "lfs", "locks", _, "unlock"]) => Endpoint::LfsUpload,
        ("PUT", [.., "lfs" | "gitlab-lfs", "objects", id])
        | ("PUT", [.., "lfs" | "gitlab-lfs", "objects", id, _])
            if is_hex(id) =>
        {
            Endpoint::LfsUpload
        }
        _ => Endpoint::Other,
    }
}
