//! Runs the steps of a proof on a blocking thread, one at a time for each sandbox.

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::common::Refusal;
use crate::common::body::budget::{MEMORY, Reservation};
use crate::protocols::git::ancestry::AncestryProof;
use crate::proxy::authenticated::AuthenticatedSandbox;

/// How much of a pack is read in one step.
pub const BATCH: usize = 1 << 20;

pub struct ProofWorker {
    proof: Arc<parking_lot::Mutex<AncestryProof>>,
    turn: Arc<Mutex<()>>,
    _batch: Reservation,
}

impl ProofWorker {
    pub fn new(proof: AncestryProof, sandbox: &AuthenticatedSandbox) -> Result<Self, Refusal> {
        let mut batch = MEMORY.reserve(sandbox.sandbox().family_id());
        batch.grow(BATCH)?;
        Ok(Self {
            proof: Arc::new(proof.into()),
            turn: sandbox.quota.push_proofs.clone(),
            _batch: batch,
        })
    }

    pub async fn run<T: Send + 'static>(
        &mut self,
        step: impl FnOnce(&mut AncestryProof) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        // The step keeps the turn even if its client disconnects.
        let (turn, proof) = (self.turn.clone().lock_owned().await, self.proof.clone());
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            step(&mut proof.lock())
        });
        let failed = Refusal::Overloaded("it could not finish reading the pack".into());
        done.await.unwrap_or(Err(failed))
    }
}
