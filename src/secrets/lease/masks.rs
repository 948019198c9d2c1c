//! A set of values to mask, each for as long as it may be valid.
//!
//! The values are kept in tiers, each much smaller than the one before. A new value rebuilds only
//! the smallest, so adding one stays cheap among thousands, and a response is searched only a few
//! times. For the same reason, secrets that are searched for together also feed a union set.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;

use crate::common::Secret;
use crate::scan::mask::{self, LivePatterns, SecretPatterns};

const TIER_RATIO: usize = 16;

pub type SecretDigest = Box<[u8]>;

#[derive(Default)]
pub struct MaskSet {
    pub live: LivePatterns,
    state: Mutex<MaskSetState>,
}

#[derive(Default)]
struct MaskSetState {
    values: HashMap<SecretDigest, (Secret, MaskPeriod)>,
    tiers: Vec<(Vec<SecretDigest>, SecretPatterns)>,
    /// Basic authentication encodes the value together with the text before and after it.
    affixes: Vec<(String, String)>,
    /// The union sets to which every change is copied.
    unions: Vec<Arc<MaskSet>>,
}

/// Leases and supplied values may have one value in common, and neither may end it for the other.
#[derive(Clone, Copy)]
struct MaskPeriod {
    until: SystemTime,
    is_pinned: bool,
}

impl MaskSet {
    /// A set that follows all of `parts` for as long as the result is held.
    pub fn union(parts: &[&Self]) -> Option<LivePatterns> {
        if parts.len() < 2 {
            return parts.first().map(|only| only.live.clone());
        }
        let union = Arc::new(Self::default());
        let live = union.live.clone();
        for part in parts {
            let mut state = part.state.lock();
            // Prune only when the list is full, or a secret in many unions takes quadratic time.
            if state.unions.len() == state.unions.capacity() {
                state.drop_unused_unions();
            }
            state.unions.push(union.clone());
            state.copy_to(&union);
        }
        Some(live)
    }

    /// Masks `value` from now until at least `until`.
    pub fn mask_until(&self, value: &Secret, until: SystemTime) {
        self.extend(
            value,
            MaskPeriod {
                until,
                is_pinned: false,
            },
        );
    }

    /// Masks `value` until `unpin`.
    pub fn pin(&self, value: &Secret) {
        self.extend(
            value,
            MaskPeriod {
                until: SystemTime::UNIX_EPOCH,
                is_pinned: true,
            },
        );
    }

    pub fn unpin(&self, value: &Secret) {
        self.change(value, &|period| period.is_pinned = false);
    }

    fn extend(&self, value: &Secret, period: MaskPeriod) {
        let key = digest_of(value);
        let mut state = self.state.lock();
        if let Some((_, kept)) = state.values.get_mut(&key) {
            kept.until = period.until.max(kept.until);
            kept.is_pinned |= period.is_pinned;
        } else if mask::why_unmaskable(value).is_none() {
            state.values.insert(key.clone(), (value.clone(), period));
            let mut keys = vec![key];
            while let Some((more, _)) =
                (state.tiers).pop_if(|(tier, _)| tier.len() <= keys.len() * TIER_RATIO)
            {
                keys.extend(more);
            }
            self.add_tier(&mut state, keys);
        }
        state.update_unions(value, |union, form| union.extend(form, period));
    }

    /// Brings forward the end of masking for a revoked value.
    pub fn shorten(&self, value: &Secret, until: SystemTime) {
        self.change(value, &|period| period.until = until);
    }

    fn change(&self, value: &Secret, change: &dyn Fn(&mut MaskPeriod)) {
        let mut state = self.state.lock();
        if let Some((_, kept)) = state.values.get_mut(&digest_of(value)) {
            change(kept);
        }
        state.update_unions(value, |union, form| union.change(form, change));
    }

    /// Also masks each value as it is sent between `before` and `after`.
    pub fn add_affixes(&self, before: &str, after: &str) {
        let affixes = (before.to_owned(), after.to_owned());
        let mut state = self.state.lock();
        if !state.affixes.contains(&affixes) {
            state.affixes.push(affixes);
            let keys = state.tiers.drain(..).flat_map(|(keys, _)| keys).collect();
            self.add_tier(&mut state, keys);
            state.unions.iter().for_each(|union| state.copy_to(union));
        }
    }

    /// Also drops the values in `keys` that have expired.
    fn add_tier(&self, state: &mut MaskSetState, mut keys: Vec<SecretDigest>) {
        let now = SystemTime::now();
        let mut values = Vec::new();
        keys.retain(|key| match state.values.get(key) {
            Some((value, period)) if period.is_pinned || now < period.until => {
                values.extend(state.as_sent(value));
                true
            }
            _ => {
                state.values.remove(key);
                false
            }
        });
        let patterns = SecretPatterns::new(&values);
        // Build the index now, so that requests do not wait for it. At startup there are no
        // requests, and most tiers are replaced before they are searched.
        if self.live.load().is_indexed() {
            patterns.build_index();
        }
        state.tiers.push((keys, patterns));
        let tiers = state.tiers.iter().map(|(_, patterns)| patterns);
        self.live.store(Arc::new(SecretPatterns::join(tiers)));
    }
}

impl MaskSetState {
    /// The value alone, and between each pair of affixes.
    #[expect(clippy::disallowed_methods, reason = "to be masked")]
    fn as_sent(&self, value: &Secret) -> impl Iterator<Item = Secret> {
        let pair = |(before, after): &(String, String)| {
            Secret::new(format!("{before}{}{after}", value.expose()))
        };
        // An unmaskable pair is still caught by the value in it, alone or inside base64.
        let is_maskable = |pair: &Secret| mask::why_unmaskable(pair).is_none();
        let pairs = self.affixes.iter().map(pair).filter(is_maskable);
        pairs.chain([value.clone()])
    }

    fn copy_to(&self, union: &MaskSet) {
        for (value, period) in self.values.values() {
            (self.as_sent(value)).for_each(|form| union.extend(&form, *period));
        }
    }

    fn update_unions(&mut self, value: &Secret, update: impl Fn(&MaskSet, &Secret)) {
        self.drop_unused_unions();
        for union in &self.unions {
            self.as_sent(value).for_each(|form| update(union, &form));
        }
    }

    /// A union lives while a masker holds it, even one from an earlier policy.
    fn drop_unused_unions(&mut self) {
        (self.unions).retain(|union| Arc::strong_count(&union.live) > 1);
    }
}

#[expect(clippy::disallowed_methods, reason = "hashed, to be found again")]
pub fn digest_of(value: &Secret) -> SecretDigest {
    digest(&SHA256, value.expose().as_bytes()).as_ref().into()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::scan::mask::Masker;

    fn value(n: usize) -> String {
        format!("token-{n:06}-{:06}", n * 7)
    }

    fn keep(masks: &MaskSet, n: usize) {
        let later = SystemTime::now() + Duration::from_secs(3600);
        masks.mask_until(&Secret::new(value(n)), later);
    }

    fn is_masked(masks: &MaskSet, n: usize) -> bool {
        let masker: Masker = [masks.live.clone()].into_iter().collect();
        masker.mask_text(&value(n)) != value(n)
    }

    #[test]
    fn a_thousand_values_are_all_masked_by_a_few_tiers() {
        let masks = MaskSet::default();
        let mut rebuilt = 0;
        for n in 0..1000 {
            keep(&masks, n);
            let state = masks.state.lock();
            assert!(state.tiers.len() <= 3);
            rebuilt += state.tiers.last().unwrap().0.len();
        }
        assert!(rebuilt < 40 * 1000, "{rebuilt} values were indexed");
        assert!((0..1000).all(|n| is_masked(&masks, n)));
        assert!(!is_masked(&masks, 1000));
    }

    #[test]
    fn a_union_follows_its_parts_for_as_long_as_it_is_held() {
        let (a, b, apart) = (MaskSet::default(), MaskSet::default(), MaskSet::default());
        keep(&a, 0);
        let union: Masker = MaskSet::union(&[&a, &b]).into_iter().collect();
        assert!(union.finds_secret(value(0).as_bytes()));

        keep(&b, 1);
        keep(&apart, 2);
        let found = [0, 1, 2].map(|n| union.finds_secret(value(n).as_bytes()));
        assert_eq!(found, [true, true, false]);
        assert!(!is_masked(&a, 1));

        b.add_affixes("bot:", "");
        keep(&b, 3);
        let with_user = |n| format!("bot:{}", value(n));
        let hides_user = |n| !union.mask_text(&with_user(n)).contains("bot");
        assert_eq!([0, 1, 3].map(hides_user), [false, true, true]);

        drop(union);
        keep(&b, 4);
        assert!(b.state.lock().unions.is_empty());
    }

    #[test]
    fn values_are_indexed_ahead_only_once_the_set_is_searched() {
        let masks = MaskSet::default();
        keep(&masks, 0);
        assert!(!masks.live.load().is_indexed());
        assert!(is_masked(&masks, 0));
        keep(&masks, 1);
        assert!(masks.live.load().is_indexed());
    }

    #[test]
    fn unpinning_a_value_leaves_it_masked_for_its_lease() {
        let (leased, supplied) = (MaskSet::default(), MaskSet::default());
        let union: Masker = MaskSet::union(&[&leased, &supplied]).into_iter().collect();
        keep(&leased, 0);
        (0..3).for_each(|n| supplied.pin(&Secret::new(value(n))));
        (0..2).for_each(|n| supplied.unpin(&Secret::new(value(n))));
        keep(&leased, 3);
        let found = [0, 1, 2].map(|n| union.finds_secret(value(n).as_bytes()));
        assert_eq!(found, [true, false, true]);
    }

    #[test]
    fn a_value_is_dropped_only_once_it_expires() {
        let masks = MaskSet::default();
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        masks.mask_until(&Secret::new(value(0)), now + hour);
        masks.mask_until(&Secret::new(value(0)), now - hour);
        masks.mask_until(&Secret::new(value(1)), now + hour);
        masks.shorten(&Secret::new(value(1)), now - hour);
        masks.mask_until(&Secret::new(value(2)), now + hour);
        assert_eq!([0, 1, 2].map(|n| is_masked(&masks, n)), [true, false, true]);
        assert_eq!(masks.state.lock().values.len(), 2);
    }
}
