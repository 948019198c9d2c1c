//! Refusals in the forms that git and Git LFS print.

use http::header::{CONTENT_TYPE, USER_AGENT};
use http::request::Parts;
use serde_json::json;

use super::request::{self, GitRequest};
use crate::common::Target;
use crate::protocols::{BufferedBody, RefusalBody};

/// A client that its request head identifies, whether or not a rule reads the request as git.
#[derive(Clone, Copy)]
pub enum GitClient {
    /// Prints a plain-text error body, and hides any other.
    Git,
    Lfs,
}

impl GitClient {
    pub fn detect(head: &Parts) -> Option<Self> {
        let starts = |name, prefix: &[u8]| {
            (head.headers.get(name)).is_some_and(|value| value.as_bytes().starts_with(prefix))
        };
        let query = head.uri.query().unwrap_or_default();
        if starts(USER_AGENT, b"git/") || query.starts_with("service=git-") {
            return Some(Self::Git);
        }
        starts(CONTENT_TYPE, b"application/vnd.git-lfs").then_some(Self::Lfs)
    }

    /// The content type and the body of an error response.
    pub fn error_body(self, reason: String) -> (&'static str, String) {
        match self {
            Self::Git => ("text/plain; charset=utf-8", reason),
            Self::Lfs => (
                "application/vnd.git-lfs+json",
                json!({ "message": reason }).to_string(),
            ),
        }
    }
}

/// Only a push has a form of its own: a status report that rejects each ref.
pub fn refusal(target: &Target, body: &BufferedBody, reason: &str) -> Option<RefusalBody> {
    let Ok(GitRequest::Push(push)) = request::read(target, body) else {
        return None;
    };
    Some(RefusalBody {
        status: Some(http::StatusCode::OK),
        content_type: "application/x-git-receive-pack-result",
        bytes: push.refusal(reason),
    })
}
