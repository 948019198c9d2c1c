//! Classifies a request to a git server by its endpoint and body.

use http::Method;

use super::push::Push;
use crate::common::{Refusal, Target};
use crate::protocols::{BufferedBody, Json, fold_case, unreadable};

pub const PUSH_SUFFIX: &str = "/git-receive-pack";

#[derive(Debug, PartialEq)]
pub enum GitRequest {
    /// Any read, archives and LFS downloads included.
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
pub enum GitBodyNeed {
    Nothing,
    /// The commands that open a push. The pack streams.
    Commands,
    Whole,
}

#[derive(Clone, Copy, PartialEq)]
enum GitEndpoint {
    Refs,
    UploadPack,
    UploadArchive,
    ReceivePack,
    Download,
    LfsBatch,
    LfsUpload,
    LfsVerifyLocks,
    Other,
}

pub fn body_need(target: &Target) -> GitBodyNeed {
    match endpoint(target) {
        Ok(GitEndpoint::ReceivePack) => GitBodyNeed::Commands,
        Ok(GitEndpoint::LfsBatch) => GitBodyNeed::Whole,
        _ => GitBodyNeed::Nothing,
    }
}

pub fn read(target: &Target, body: &BufferedBody) -> Result<GitRequest, Refusal> {
    Ok(match endpoint(target)? {
        GitEndpoint::Refs => match target.query() {
            None | Some("service=git-upload-pack" | "service=git-upload-archive") => {
                GitRequest::Fetch
            }
            Some("service=git-receive-pack") => GitRequest::BeforePush,
            Some(_) => return Err(unreadable("its query must be one `service` of git's")),
        },
        GitEndpoint::UploadPack => {
            check_service("upload-pack", target, body)?;
            GitRequest::Fetch
        }
        GitEndpoint::UploadArchive => {
            check_service("upload-archive", target, body)?;
            GitRequest::Fetch
        }
        GitEndpoint::ReceivePack => {
            check_service("receive-pack", target, body)?;
            match (Push::parse(body.content()?)?, body.fast_forwards) {
                (None, _) => GitRequest::BeforePush,
                (Some(push), None) => GitRequest::Push(push),
                (Some(push), Some(proven)) => GitRequest::Push(push.with_proof(proven)),
            }
        }
        GitEndpoint::LfsBatch => {
            let operation = body.json_at("/operation", target.query())?;
            match operation.and_then(Json::as_str).as_deref() {
                Some("download") => GitRequest::Fetch,
                Some("upload") => GitRequest::LfsUpload,
                _ => return Err(unreadable("its LFS `operation` is not download or upload")),
            }
        }
        GitEndpoint::Download => GitRequest::Fetch,
        GitEndpoint::LfsUpload => GitRequest::LfsUpload,
        GitEndpoint::LfsVerifyLocks => GitRequest::BeforePush,
        GitEndpoint::Other => GitRequest::Other,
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
fn check_service(service: &str, target: &Target, body: &BufferedBody) -> Result<(), Refusal> {
    let (sent, right) = (
        body.media_type()?,
        format!("application/x-git-{service}-request"),
    );
    // A push may omit the type, since its commands identify it.
    let is_typed = sent == right || (service == "receive-pack" && sent.is_empty());
    if target.query().is_some() || !is_typed {
        let why = format!("its Content-Type must be {right}, with no query");
        return Err(unreadable(why));
    }
    Ok(())
}

/// Refuses a path whose readings name different endpoints.
fn endpoint(target: &Target) -> Result<GitEndpoint, Refusal> {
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

fn route(method: &Method, path: &str) -> GitEndpoint {
    let segments: Vec<_> = path.split('/').collect();
    let is_hex = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_hexdigit());
    match (method.as_str(), segments.as_slice()) {
        ("GET" | "HEAD", path) => match path {
            [.., "info", "refs"] => GitEndpoint::Refs,
            [.., "HEAD" | "head"]
            | [
                ..,
                "objects",
                "info",
                "packs" | "alternates" | "http-alternates",
            ]
            | [.., "info", "lfs", "locks"] => GitEndpoint::Download,
            [.., "objects", "pack", name] if name.starts_with("pack-") => GitEndpoint::Download,
            [.., "objects", a, b] if a.len() == 2 && is_hex(a) && is_hex(b) => {
                GitEndpoint::Download
            }
            [.., "lfs" | "gitlab-lfs", "objects", id] if is_hex(id) => GitEndpoint::Download,
            _ => GitEndpoint::Other,
        },
        ("POST", [.., "git-upload-pack"]) => GitEndpoint::UploadPack,
        ("POST", [.., "git-upload-archive"]) => GitEndpoint::UploadArchive,
        ("POST", [.., "git-receive-pack"]) => GitEndpoint::ReceivePack,
        ("POST", [.., "info", "lfs", "objects", "batch"]) => GitEndpoint::LfsBatch,
        ("POST", [.., "info", "lfs", "locks", "verify"]) => GitEndpoint::LfsVerifyLocks,
        ("POST", [.., "info", "lfs", "locks" | "verify"])
        | ("POST", [.., "info", "lfs", "locks", _, "unlock"]) => GitEndpoint::LfsUpload,
        ("PUT", [.., "lfs" | "gitlab-lfs", "objects", id])
        | ("PUT", [.., "lfs" | "gitlab-lfs", "objects", id, _])
            if is_hex(id) =>
        {
            GitEndpoint::LfsUpload
        }
        _ => GitEndpoint::Other,
    }
}
