//! Lets a new sandbox's first connections share one write to the store. A thousand writes would
//! keep the store from everyone else.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::common::refusal::Refusal;

type Outcome = OnceCell<Result<(), Refusal>>;

/// Those under way, by the sandbox's name.
#[derive(Default)]
pub struct FirstSights(Mutex<HashMap<String, Weak<Outcome>>>);

impl FirstSights {
    /// Runs `record`, unless another caller is doing so for this name.
    pub async fn once(
        &self,
        name: &str,
        record: impl Future<Output = Result<(), Refusal>>,
    ) -> Result<(), Refusal> {
        let outcome = self.outcome(name);
        outcome.get_or_init(|| record).await.clone()
    }

    fn outcome(&self, name: &str) -> Arc<Outcome> {
        let mut all = self.0.lock();
        let known = all.get(name).and_then(Weak::upgrade);
        known.filter(|it| !it.initialized()).unwrap_or_else(|| {
            all.retain(|_, outcome| outcome.strong_count() > 0);
            let outcome = Arc::default();
            all.insert(name.to_owned(), Arc::downgrade(&outcome));
            outcome
        })
    }
}
