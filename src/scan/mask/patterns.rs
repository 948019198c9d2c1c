//! Finds every encoded form of some secret values in a slice, including overlapping ones.
//!
//! The search samples. If each form is at least `gram + step - 1` bytes long, then one of the
//! grams taken every `step` bytes falls within the last that many bytes of any occurrence. Those
//! grams are indexed, so clean data costs one hash per step, however many forms there are. The
//! ends of forms are used because keys of one provider all begin alike.
//!
//! Values are indexed when they are first searched for, since in a large policy most never are.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::char_class::CharClass;
use super::encodings::{self, EncodedForm};
use crate::common::Secret;

/// Longer steps would grow the index for no gain: the search is bound by memory bandwidth.
const MAX_STEP: usize = 16;

/// How many samples are skipped under one bounds check.
const RUN: usize = 8;

/// Fewer than 1% of clean samples pass the filter and reach the index.
const FILTER_BITS_PER_GRAM: usize = 128;

/// The searchable forms of some secret values. It has no `Debug`, on purpose.
#[derive(Default)]
pub struct SecretPatterns(Vec<Arc<PatternGroup>>);

struct PatternGroup {
    values: Vec<Secret>,
    table: OnceLock<PatternIndex>,
}

#[derive(Default)]
struct PatternIndex {
    forms: Vec<EncodedForm>,
    gram: usize,
    step: usize,
    /// One bit per hash, set if `index` may have it.
    filter: Vec<u64>,
    /// Sorted by hash.
    index: Vec<Gram>,
    shortest: usize,
    longest: usize,
    class: CharClass,
    /// Bits that are never set in a form, repeated for eight bytes.
    foreign: u64,
}

struct Gram {
    hash: u32,
    /// From the gram's start to the form's end.
    to_end: u8,
    form: usize,
}

#[derive(Clone, Copy)]
pub enum LetterCase {
    Exact,
    Ignore,
}

pub struct PatternMatch {
    /// Where the form ends.
    pub end: u64,
    /// The range to overwrite: the form, and the base64 digits that it shares with its neighbours.
    pub span: Range<u64>,
}

impl SecretPatterns {
    pub fn new(values: &[Secret]) -> Self {
        let (values, table) = (values.to_vec(), OnceLock::new());
        Self(vec![Arc::new(PatternGroup { values, table })])
    }

    /// Joins `parts` without indexing anything again. Each part adds one pass to a search.
    pub fn join<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        Self(parts.flat_map(|part| &part.0).cloned().collect())
    }

    /// Whether any part has been indexed, by a search or by `build_index`.
    pub fn is_indexed(&self) -> bool {
        self.0.iter().any(|part| part.table.get().is_some())
    }

    /// Indexes the values now, so that no search has to wait for that.
    pub fn build_index(&self) {
        self.tables().for_each(drop);
    }

    fn tables(&self) -> impl Iterator<Item = &PatternIndex> {
        (self.0.iter()).map(|part| part.table.get_or_init(|| PatternIndex::new(&part.values)))
    }

    pub(super) fn longest(&self) -> usize {
        let each = self.tables().map(|table| table.longest);
        each.max().unwrap_or_default()
    }

    pub(super) fn class(&self) -> CharClass {
        let each = self.tables().map(|table| table.class);
        each.max().unwrap_or_default()
    }

    pub(super) fn occur_in(&self, bytes: &[u8], case: LetterCase) -> bool {
        let mut found = false;
        self.find(bytes, 0, case, |_| found = true);
        found
    }

    /// Reports each occurrence that ends at or after `from`, in no set order.
    pub(super) fn find(
        &self,
        bytes: &[u8],
        from: usize,
        case: LetterCase,
        mut report: impl FnMut(PatternMatch),
    ) {
        for table in self.tables() {
            table.find(bytes, from, case, &mut report);
        }
    }
}

impl PatternIndex {
    fn new(values: &[Secret]) -> Self {
        let forms: Vec<EncodedForm> = values.iter().flat_map(encodings::of).collect();
        let lengths = || forms.iter().map(|form| form.bytes.len());
        let (Some(shortest), Some(longest)) = (lengths().min(), lengths().max()) else {
            return Self::default();
        };
        let gram = match shortest {
            12.. => 8,
            4.. => 4,
            _ => 1,
        };
        let step = (shortest - gram + 1).min(MAX_STEP);

        let mut index = Vec::with_capacity(forms.len() * step);
        for (form, EncodedForm { bytes, .. }) in forms.iter().enumerate() {
            let last_grams = bytes.windows(gram).rev().take(step);
            index.extend(last_grams.zip(gram as u8..).map(|(bytes, to_end)| Gram {
                hash: hash(bytes),
                to_end,
                form,
            }));
        }
        index.sort_unstable_by_key(|gram| gram.hash);

        let mut filter = vec![0; index.len() * FILTER_BITS_PER_GRAM / 64];
        for gram in &index {
            let (word, bit) = filter_bit(gram.hash, filter.len());
            if let Some(word) = filter.get_mut(word) {
                *word |= bit;
            }
        }

        let class_of = |form: &EncodedForm| CharClass::of(&form.bytes).unwrap_or(CharClass::Line);
        let class = forms.iter().map(class_of).max().unwrap_or_default();
        let is_ascii = forms.iter().all(|form| form.bytes.is_ascii());
        Self {
            foreign: u64::from(is_ascii) * 0x8080_8080_8080_8080,
            shortest,
            forms,
            gram,
            step,
            filter,
            index,
            longest,
            class,
        }
    }

    fn find(
        &self,
        bytes: &[u8],
        from: usize,
        case: LetterCase,
        mut report: impl FnMut(PatternMatch),
    ) {
        if bytes.len() < self.shortest {
            return;
        }
        let mut check = |at: usize, hash: u32| {
            let first = self.index.partition_point(|gram| gram.hash < hash);
            let grams = self.index.iter().skip(first);
            for gram in grams.take_while(|gram| gram.hash == hash) {
                let end = at + usize::from(gram.to_end);
                let form = self.forms.get(gram.form).filter(|_| end >= from);
                if let Some(hit) = form.and_then(|form| confirm(form, bytes, end, case)) {
                    report(hit);
                }
            }
        };
        let start = from.saturating_sub(self.gram + self.step);
        match self.gram {
            8 => self.sample::<8>(bytes, start, &mut check),
            4 => self.sample::<4>(bytes, start, &mut check),
            1 => self.sample::<1>(bytes, start, &mut check),
            _ => {} // No forms.
        }
    }

    fn sample<const N: usize>(
        &self,
        bytes: &[u8],
        mut at: usize,
        check: &mut dyn FnMut(usize, u32),
    ) {
        // `min` changes nothing, but shows the compiler that a run stays within its bounds.
        let (filter, step) = (self.filter.as_slice(), self.step.min(MAX_STEP));
        let foreign = if N == 8 { self.foreign } else { 0 };
        let is_foreign = |gram: &[u8]| word(gram) & foreign != 0;
        while let Some(gram) = bytes.get(at..at + N) {
            if is_foreign(gram) {
                at += step;
                // Large downloads are mostly compressed, and this loop skips nearly all such data.
                while let Some(run) = bytes.get(at..at + RUN * MAX_STEP)
                    && (0..RUN).all(|n| run.get(n * step..n * step + N).is_some_and(is_foreign))
                {
                    at += RUN * step;
                }
                continue;
            }
            let hash = hash(gram);
            let (word, bit) = filter_bit(hash, filter.len());
            if filter.get(word).is_some_and(|word| word & bit != 0) {
                check(at, hash);
            }
            at += step;
        }
    }
}

fn confirm(form: &EncodedForm, bytes: &[u8], end: usize, case: LetterCase) -> Option<PatternMatch> {
    let start = end.checked_sub(form.bytes.len())?;
    let candidate = bytes.get(start..end)?;
    let equal = match case {
        LetterCase::Exact => candidate == form.bytes.as_slice(),
        LetterCase::Ignore => candidate.eq_ignore_ascii_case(&form.bytes),
    };
    let is_digit = |b: &u8| b.is_ascii_alphanumeric() || b"+/-_".contains(b);
    let digit = |at| bytes.get(at).is_some_and(is_digit);
    equal.then(|| {
        let before = form.digit_before && start.checked_sub(1).is_some_and(digit);
        let after = form.digit_after && digit(end);
        PatternMatch {
            end: end as u64,
            span: start as u64 - u64::from(before)..end as u64 + u64::from(after),
        }
    })
}

/// Hashes up to eight bytes without their case bit, so that one index serves both kinds of search.
#[inline(always)]
fn hash(gram: &[u8]) -> u32 {
    let folded = word(gram) | 0x2020_2020_2020_2020;
    (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

#[inline(always)]
fn word(gram: &[u8]) -> u64 {
    let mut word = [0; 8];
    if let Some(start) = word.get_mut(..gram.len()) {
        start.copy_from_slice(gram);
    }
    u64::from_le_bytes(word)
}

/// A hash's word and bit in the filter. The word comes from the top bits, which are mixed best.
#[inline(always)]
fn filter_bit(hash: u32, words: usize) -> (usize, u64) {
    let word = (u64::from(hash) * words as u64) >> 32;
    (word as usize, 1 << (hash & 63))
}
