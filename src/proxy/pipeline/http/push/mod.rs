//! Finds out which updates of a push are fast-forwards, before the push is judged.
//!
//! The pack is held until its commits prove every update, and streams from there. git puts commits
//! first, so that is usually at once. What the pack does not prove is left to `origin`.

mod origin;
mod worker;

use std::mem;
use std::sync::Arc;

use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::{BODY_TIMEOUT, HttpRequest, LATE_BODY};
use crate::common::body::buffer::read_error;
use crate::common::body::spool::Spool;
use crate::common::{BODY_LIMIT, Body, Refusal};
use crate::policy::Decision;
use crate::protocols::git::ancestry::{self, AncestryProof};
use crate::protocols::git::{self, GitRequest, Push};
use crate::protocols::git_ids::FastForwards;
use crate::proxy::authenticated::PushDetails;
use crate::proxy::pipeline::identified::{PipelineRequest, RequestContext};
use worker::{BATCH, ProofWorker};

/// The most of a push that is held before it is proved.
const MAX_HELD: u64 = 4 << 30;

impl HttpRequest {
    pub(super) fn parse_push(&self, limit: usize) -> Option<Push> {
        match git::read(&self.target, &self.buffered_body(limit)) {
            Ok(GitRequest::Push(push)) => Some(push),
            _ => None,
        }
    }

    /// Does nothing where the verdict does not depend on the proof.
    pub(super) async fn prove_push(&mut self, context: &RequestContext<'_>) -> Result<(), Refusal> {
        let updates = Vec::from_iter(self.parse_push(BODY_LIMIT).iter().flat_map(Push::unproven));
        if updates.is_empty() {
            return Ok(());
        }
        let assumed = Arc::new(PushDetails::Proof(FastForwards::assumed(&updates)));
        match (
            self.judge(context, Some(assumed.clone())),
            self.judge(context, None),
        ) {
            (Err(refusal), Err(_)) => {
                // The refusal and its suggested rule are then those of an ordinary push.
                self.push = Some(assumed);
                return Err(refusal);
            }
            (Ok(Decision::Permit(plain)), Ok(Decision::Permit(forced)))
                if plain.has_terms_of(&forced) =>
            {
                return Ok(());
            }
            _ => {}
        }

        let (gateway, sandbox) = (context.gateway(), context.sandbox());
        let (folder, owner) = (
            &gateway.settings.spool_folder,
            sandbox.sandbox().family_id(),
        );
        let mut worker = ProofWorker::new(AncestryProof::new(updates, folder, owner), sandbox)?;
        let finished = match self
            .read_pack(context, Spool::new(folder, owner), &mut worker)
            .await?
        {
            Ok(()) => {
                origin::complete_proof(context, &self.target, &self.head.headers, &mut worker).await
            }
            Err(too_large) => Err(too_large),
        };
        let proven = worker
            .run(|proof| Ok(proof.fast_forwards().clone()))
            .await?;
        self.push = Some(Arc::new(PushDetails::Proof(proven)));
        // Reading the pack took time, in which the sandbox may have been marked.
        if context.policy().uses_marks() {
            sandbox.load_marks(&gateway.store).await?;
        }
        // What is left unproved counts as forced. If that is refused, the cause says more.
        finished.or_else(|cause| {
            self.judge(context, self.push.clone())
                .map(drop)
                .or(Err(cause))
        })
    }

    fn judge(
        &self,
        context: &RequestContext<'_>,
        push: Option<Arc<PushDetails>>,
    ) -> Result<Decision, Refusal> {
        (context.sandbox()).judge(context.policy(), &self.judged_as(push), &[])
    }

    /// The inner error is a cap of the proof, after which the push can still be forwarded.
    async fn read_pack(
        &mut self,
        context: &RequestContext<'_>,
        mut held: Spool,
        worker: &mut ProofWorker,
    ) -> Result<Result<(), Refusal>, Refusal> {
        // A compressed push has been read whole.
        let inflated = {
            let body = self.buffered_body(BODY_LIMIT);
            let content = body.content()?;
            (Some(content) != self.buffered.as_deref()).then(|| content.to_vec())
        };
        if let Some(content) = inflated {
            let read = move |proof: &mut AncestryProof| {
                proof.feed(&content).and_then(|()| proof.end_pack())
            };
            return worker.run(read).await.map(Ok);
        }

        let (gateway, sandbox) = (context.gateway(), context.sandbox());
        let read = loop {
            let batch = timeout(BODY_TIMEOUT, next_batch(&mut self.body))
                .await
                .unwrap_or(Err(LATE_BODY))?;
            let has_ended = batch.len() < BATCH;
            sandbox.confirm(gateway, &gateway.snapshot.load(), self.host())?;
            let step = move |proof: &mut AncestryProof| {
                held.append(&batch)?;
                let read = proof
                    .feed(&batch)
                    .and_then(|()| if has_ended { proof.end_pack() } else { Ok(()) });
                Ok((held, read.map(|()| proof.open().is_empty())))
            };
            let is_proved;
            (held, is_proved) = worker.run(step).await?;
            match is_proved {
                Ok(is_proved) if is_proved || has_ended => break Ok(()),
                Ok(_) if held.length() > MAX_HELD => {
                    break Err(ancestry::oversized("more than 4 GiB of its pack"));
                }
                Ok(_) => {}
                Err(cap @ Refusal::BodyTooLarge(_)) => break Err(cap),
                Err(refusal) => return Err(refusal),
            }
        };
        self.body = held.followed_by(mem::take(&mut self.body))?;
        Ok(read)
    }
}

/// Less than `BATCH` only at the body's end, after which `body` is empty. git sends no trailers.
async fn next_batch(body: &mut Body) -> Result<Vec<u8>, Refusal> {
    let mut batch = Vec::new();
    while batch.len() < BATCH {
        let frame = match body.is_end_stream() {
            true => None,
            false => body.frame().await,
        };
        match frame.transpose().map_err(read_error)? {
            Some(frame) => batch.extend_from_slice(&frame.into_data().unwrap_or_default()),
            None => {
                *body = Body::default();
                break;
            }
        }
    }
    Ok(batch)
}
