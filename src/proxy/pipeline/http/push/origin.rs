//! Fetches from the origin the commits that a push builds on, to see whether they lead to the ref's
//! old id. The sandbox sees none of the response.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use tokio::time::timeout;

use super::worker::{BATCH, ProofWorker};
use crate::common::body::buffer::read_error;
use crate::common::{Body, Refusal, Target, Why};
use crate::protocols::git::PUSH_SUFFIX;
use crate::protocols::git::fetch::{CommitQuery, FetchResponse, UploadPack};
use crate::protocols::git_ids::RefUpdate;
use crate::proxy::authenticated::PushDetails;
use crate::proxy::pipeline::http::HttpRequest;
use crate::proxy::pipeline::identified::RequestContext;
use crate::proxy::pipeline::send_own;

const MAX_WANTS: usize = 5000;
/// For all the fetches of one push.
const MAX_FETCHES: usize = 500;
const MAX_BYTES: usize = 1 << 30;
const DEADLINE: Duration = Duration::from_secs(300);

struct OriginRepository<'a> {
    context: &'a RequestContext<'a>,
    url: String,
    /// Those of the push, which may hold the sandbox's own login.
    headers: HeaderMap,

    fetches: usize,
    bytes: usize,
}

/// After success, any update that is still open is forced.
pub async fn complete_proof(
    context: &RequestContext<'_>,
    target: &Target,
    headers: &HeaderMap,
    worker: &mut ProofWorker,
) -> Result<(), Refusal> {
    let open = worker.run(|proof| Ok(proof.open().to_vec())).await?;
    let mut origin = OriginRepository::of(context, target, headers);
    let mut server = None;
    let all = async {
        // A ref that cannot be proved may be one that the policy lets be forced.
        let mut first_failure = Ok(());
        for update in open {
            match origin.trace(&mut server, update, worker).await {
                Err(cause @ Refusal::UnprovablePush(_)) if server.is_some() => {
                    first_failure = first_failure.and(Err(cause))
                }
                other => other?,
            }
        }
        first_failure
    };
    (timeout(DEADLINE, all).await).unwrap_or_else(|_| Err(unprovable("took over 5 minutes")))
}

impl<'a> OriginRepository<'a> {
    fn of(context: &'a RequestContext<'a>, target: &Target, headers: &HeaderMap) -> Self {
        let is_about_body = |name: &http::HeaderName| {
            name.as_str().starts_with("content-")
                || [ACCEPT, EXPECT, TRANSFER_ENCODING].contains(name)
        };
        let kept = headers.iter().filter(|(name, _)| !is_about_body(name));
        let mut headers = HeaderMap::from_iter(kept.map(|(name, it)| (name.clone(), it.clone())));
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.insert("git-protocol", HeaderValue::from_static("version=2"));
        let (origin, path) = (target.origin(), target.path());
        Self {
            context,
            url: format!("{origin}{}", path.strip_suffix(PUSH_SUFFIX).unwrap_or(path)),
            headers,

            fetches: 0,
            bytes: 0,
        }
    }

    async fn trace(
        &mut self,
        server: &mut Option<UploadPack>,
        update: RefUpdate,
        worker: &mut ProofWorker,
    ) -> Result<(), Refusal> {
        loop {
            let tips = worker
                .run(move |proof| proof.missing_commits(update))
                .await?;
            if tips.is_empty() {
                return Ok(());
            }
            let server = match server {
                Some(server) => server,
                None => server.insert(self.capabilities().await?),
            };
            let known = update.old;
            let since = self
                .fetch(server, CommitQuery::Since { tips, known }, worker)
                .await;
            let Err(cause @ (Refusal::UnprovablePush(_) | Refusal::UpstreamFailed(_))) = since
            else {
                return since;
            };
            if server.drop_filter() {
                continue;
            }
            // A commit that the origin lacks may be in the push after all, as a thin delta.
            let bases = worker.run(|proof| Ok(proof.take_missing_bases())).await?;
            match self
                .fetch(server, CommitQuery::Only(bases.ok_or(cause)?), worker)
                .await
            {
                Ok(()) | Err(Refusal::UnprovablePush(_) | Refusal::UpstreamFailed(_)) => {}
                Err(refusal) => return Err(refusal),
            }
        }
    }

    async fn capabilities(&mut self) -> Result<UploadPack, Refusal> {
        let mut response = self
            .send("GET", "/info/refs?service=git-upload-pack", None)
            .await?;
        let (mut start, mut server) = (Vec::new(), None);
        while let Some(bytes) = self.next_bytes(&mut response).await? {
            if server.is_none() {
                start.extend_from_slice(&bytes);
                server = UploadPack::parse(&start).map_err(unprovable)?;
            }
        }
        let server = server.ok_or_else(|| unprovable("did not list its capabilities"))?;
        if !server.is_version_2() {
            self.headers.remove("git-protocol");
        }
        Ok(server)
    }

    async fn fetch(
        &mut self,
        server: &UploadPack,
        query: CommitQuery,
        worker: &mut ProofWorker,
    ) -> Result<(), Refusal> {
        self.fetches += 1;
        if self.fetches > MAX_FETCHES {
            return Err(unprovable(
                "would have to be asked about more than 500 refs",
            ));
        }
        if query.wants().len() > MAX_WANTS {
            return Err(unprovable(
                "would have to be asked for more than 5,000 objects at once",
            ));
        }
        let mut response = self
            .send("POST", "/git-upload-pack", Some(server.request(&query)))
            .await?;
        worker
            .run(|proof| {
                proof.next_pack();
                Ok(())
            })
            .await?;
        let mut packets = FetchResponse::default();
        loop {
            let mut pack = Vec::new();
            while pack.len() < BATCH
                && let Some(bytes) = self.next_bytes(&mut response).await?
            {
                packets.feed(&bytes, &mut pack).map_err(unprovable)?;
            }
            let has_ended = pack.len() < BATCH;
            let is_proved = worker.run(move |proof| {
                proof.feed(&pack)?;
                has_ended.then(|| proof.end_pack()).transpose()?;
                Ok(proof.open().is_empty())
            });
            match is_proved.await {
                Ok(is_proved) if is_proved || has_ended => return Ok(()),
                Ok(_) => {}
                Err(Refusal::UnreadableBody(_)) => return Err(unprovable("sent no whole pack")),
                Err(refusal) => return Err(refusal),
            }
        }
    }

    async fn send(
        &mut self,
        method: &str,
        path: &str,
        body: Option<Vec<u8>>,
    ) -> Result<Body, Refusal> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.headers = self.headers.clone();
        let target = |method, path| {
            Target::from_url(method, &format!("{}{path}", self.url), &HeaderMap::new())
        };
        let handshake = target("GET", "/info/refs?service=git-receive-pack")?;
        let target = target(method, path)?;
        head.method = target.method().clone();
        if let Some(body) = &body {
            head.headers.extend([
                (CONTENT_LENGTH, body.len().into()),
                (
                    CONTENT_TYPE,
                    HeaderValue::from_static("application/x-git-upload-pack-request"),
                ),
                (
                    ACCEPT,
                    HeaderValue::from_static("application/x-git-upload-pack-result"),
                ),
            ]);
        }
        let body = Body::new(Full::from(body.unwrap_or_default()).map_err(Into::into));
        let id = self.context.id();
        let request = HttpRequest {
            push: Some(Arc::new(PushDetails::Query { id, handshake })),
            ..HttpRequest::new(target, head, body)
        };
        let response = send_own(self.context, request).await?;
        match response.status() {
            StatusCode::OK => Ok(response.into_body()),
            status => Err(unprovable(format!(
                "answered the gateway's fetch with {status}"
            ))),
        }
    }

    async fn next_bytes(&mut self, response: &mut Body) -> Result<Option<Bytes>, Refusal> {
        let frame = response.frame().await.transpose().map_err(read_error)?;
        let bytes = frame.map(|frame| frame.into_data().unwrap_or_default());
        self.bytes += bytes.as_ref().map_or(0, Bytes::len);
        match self.bytes > MAX_BYTES {
            true => Err(unprovable("sent over 1 GiB without a commit that shows it")),
            false => Ok(bytes),
        }
    }
}

fn unprovable(why: impl Into<Why>) -> Refusal {
    Refusal::UnprovablePush(why.into())
}
