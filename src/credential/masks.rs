//! A set of values to mask, each for as long as it may be valid.
//!
//! The values lie in tiers, each much smaller than the one before. A new value rebuilds only the
//! smallest, so adding one stays cheap among thousands, and a reply is searched just a few times.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;

use crate::mask::{self, Live, Needles};
use crate::secret::Secret;

const TIER_RATIO: usize = 16;

type Digest = Box<[u8]>;

#[derive(Default)]
pub struct Masks {
    pub live: Live,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    values: HashMap<Digest, (Secret, SystemTime)>,
    tiers: Vec<(Vec<Digest>, Needles)>,
    /// Basic authentication encodes the value together with a user name.
    users: Vec<Arc<str>>,
}

impl Masks {
    /// Masks `value` from now until at least `until`.
    pub fn keep(&self, value: &Secret, until: SystemTime) {
        let key = digest_of(value);
        let mut known = self.known.lock();
        if let Some((_, kept)) = known.values.get_mut(&key) {
            *kept = until.max(*kept);
        } else if mask::unmaskable(value).is_none() {
            known.values.insert(key.clone(), (value.clone(), until));
            let mut keys = vec![key];
            while let Some((more, _)) =
                (known.tiers).pop_if(|(tier, _)| tier.len() <= keys.len() * TIER_RATIO)
            {
                keys.extend(more);
            }
            self.add_tier(&mut known, keys);
        }
    }

    /// For a value that has been revoked.
    pub fn shorten(&self, value: &Secret, until: SystemTime) {
        if let Some((_, kept)) = self.known.lock().values.get_mut(&digest_of(value)) {
            *kept = until;
        }
    }

    pub fn add_user(&self, user: &Arc<str>) {
        let mut known = self.known.lock();
        if !known.users.contains(user) {
            known.users.push(user.clone());
            let keys = known.tiers.drain(..).flat_map(|(keys, _)| keys).collect();
            self.add_tier(&mut known, keys);
        }
    }

    /// This is also where values whose time is up are let go.
    #[expect(clippy::disallowed_methods, reason = "to be masked")]
    fn add_tier(&self, known: &mut Known, mut keys: Vec<Digest>) {
        let now = SystemTime::now();
        // A pair that is not is still caught by the value in it, alone or inside base64.
        let is_maskable = |pair: &Secret| mask::unmaskable(pair).is_none();
        let mut values = Vec::new();
        keys.retain(|key| match known.values.get(key) {
            Some((value, until)) if now < *until => {
                let pair = |user| Secret::new(format!("{user}:{}", value.expose()));
                values.extend(known.users.iter().map(pair).filter(is_maskable));
                values.push(value.clone());
                true
            }
            _ => {
                known.values.remove(key);
                false
            }
        });
        known.tiers.push((keys, Needles::new(&values)));
        let tiers = known.tiers.iter().map(|(_, needles)| needles);
        self.live.store(Arc::new(Needles::join(tiers)));
    }
}

#[expect(clippy::disallowed_methods, reason = "hashed, to be found again")]
fn digest_of(value: &Secret) -> Digest {
    digest(&SHA256, value.expose().as_bytes()).as_ref().into()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::mask::Masker;

    fn value(n: usize) -> String {
        format!("token-{n:06}-{:06}", n * 7)
    }

    fn is_masked(masks: &Masks, n: usize) -> bool {
        let masker: Masker = [masks.live.clone()].into_iter().collect();
        masker.text(&value(n)) != value(n)
    }

    #[test]
    fn a_thousand_values_are_all_masked_by_a_few_tiers() {
        let masks = Masks::default();
        let later = SystemTime::now() + Duration::from_secs(3600);
        let mut rebuilt = 0;
        for n in 0..1000 {
            masks.keep(&Secret::new(value(n)), later);
            let known = masks.known.lock();
            assert!(known.tiers.len() <= 3);
            rebuilt += known.tiers.last().unwrap().0.len();
        }
        assert!(rebuilt < 40 * 1000, "{rebuilt} values were indexed");
        assert!((0..1000).all(|n| is_masked(&masks, n)));
        assert!(!is_masked(&masks, 1000));
    }

    #[test]
    fn a_value_is_let_go_only_once_its_time_is_up() {
        let masks = Masks::default();
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        masks.keep(&Secret::new(value(0)), now + hour);
        masks.keep(&Secret::new(value(0)), now - hour);
        masks.keep(&Secret::new(value(1)), now + hour);
        masks.shorten(&Secret::new(value(1)), now - hour);
        masks.keep(&Secret::new(value(2)), now + hour);
        assert_eq!([0, 1, 2].map(|n| is_masked(&masks, n)), [true, false, true]);
        assert_eq!(masks.known.lock().values.len(), 2);
    }
}
