//! What to mask for one secret. A replaced value may still be valid, so it stays masked.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::mask::{Live, Needles};
use crate::secret::Secret;

const MAX_VALUES: usize = 16;

#[derive(Default)]
pub struct Masks {
    pub live: Live,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    values: VecDeque<Secret>,
    /// Basic authentication encodes the value together with a user name.
    users: Vec<Arc<str>>,
}

impl Masks {
    pub fn add_value(&self, value: &Secret) {
        let mut known = self.known.lock();
        if known.values.front() != Some(value) {
            known.values.retain(|old| old != value);
            known.values.push_front(value.clone());
            known.values.truncate(MAX_VALUES);
            self.publish(&known);
        }
    }

    pub fn add_user(&self, user: &Arc<str>) {
        let mut known = self.known.lock();
        if !known.users.contains(user) {
            known.users.push(user.clone());
            self.publish(&known);
        }
    }

    #[expect(clippy::disallowed_methods, reason = "to be masked")]
    fn publish(&self, known: &Known) {
        let mut values = Vec::from(known.values.clone());
        for user in &known.users {
            values.extend(
                known
                    .values
                    .iter()
                    .map(|value| Secret::new(format!("{user}:{}", value.expose()))),
            );
        }
        self.live.store(Arc::new(Needles::new(&values)));
    }
}
