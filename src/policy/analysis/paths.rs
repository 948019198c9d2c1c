//! Finds a path for each combination of patterns that some path matches, by running all patterns as
//! one automaton whose states are built as they are reached.
//!
//! Paths with `//` or a segment that ends in a dot are left out. Only a wildcard can match there, so
//! the same path with a character put in between matches the same patterns.

use std::collections::{BTreeSet, HashSet, VecDeque};

use super::{BudgetExhausted, StepBudget};
use crate::policy::MatchMode;
use crate::protocols::matching::glob::{self, GLOBSTAR, STAR};

pub struct NfaPattern {
    tokens: Vec<PathToken>,
    /// It ignores letter case and a final slash.
    folds: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum PathToken {
    Literal(char),
    Star,
    Globstar,
    /// The `/**` that follows may match nothing.
    Optional,
    End,
    /// A slash past the end, where the pattern folds.
    FinalSlash,
}

pub struct PathClass {
    /// Positions in the list of patterns, ascending.
    pub matched: Vec<usize>,
    /// Decoded, and as short as any.
    pub path: String,
}

/// The positions that the path so far has reached, each as a pattern's index and a token's index.
type NfaState = Vec<(usize, usize)>;

impl NfaPattern {
    pub fn new(text: &str, mode: MatchMode) -> Self {
        let chars: Vec<_> = text.chars().collect();
        let (mut rest, mut tokens) = (chars.as_slice(), Vec::new());
        while let [first, after @ ..] = rest {
            if matches!(rest, ['/', GLOBSTAR] | ['/', GLOBSTAR, '/', ..]) {
                tokens.push(PathToken::Optional);
            }
            tokens.push(match *first {
                STAR => PathToken::Star,
                GLOBSTAR => PathToken::Globstar,
                other => PathToken::Literal(other),
            });
            rest = after;
        }
        tokens.extend([PathToken::End, PathToken::FinalSlash]);
        let folds = mode == MatchMode::AnyReading;
        Self { tokens, folds }
    }
}

/// Each pattern has a flag for whether it is of interest. Paths that match no flagged one may be
/// skipped.
pub fn classes(
    patterns: &[(&NfaPattern, bool)],
    budget: &mut StepBudget,
) -> Result<Vec<PathClass>, BudgetExhausted> {
    let machine = Nfa(patterns);
    let start = machine.close((0..patterns.len()).map(|pattern| (pattern, 0)).collect());
    let mut queue = VecDeque::from([(machine.step(&start, '/'), "/".to_owned())]);
    let (mut seen, mut found, mut classes) = (HashSet::new(), HashSet::new(), Vec::new());
    while let Some((state, path)) = queue.pop_front() {
        if !path.ends_with('.') {
            let matched = machine.matching_patterns(&state, &path);
            if found.insert(matched.clone()) {
                let path = path.clone();
                classes.push(PathClass { matched, path });
            }
        }
        for next in machine.alphabet(&state) {
            if next == '/' && path.ends_with(['/', '.']) {
                continue;
            }
            let after = machine.step(&state, next);
            budget.spend(16 + state.len() + 2 * after.len())?;
            let of_interest = |place: &(usize, usize)| patterns.get(place.0).is_some_and(|p| p.1);
            let ending = matches!(next, '/' | '.').then_some(next);
            if after.iter().any(of_interest) && seen.insert((after.clone(), ending)) {
                budget.spend(32 + path.len() / 4 + 4 * after.len())?;
                queue.push_back((after, format!("{path}{next}")));
            }
        }
    }
    Ok(classes)
}

struct Nfa<'a>(&'a [(&'a NfaPattern, bool)]);

impl Nfa<'_> {
    fn matching_patterns(&self, state: &NfaState, path: &str) -> Vec<usize> {
        let with_slash = match path.ends_with('/') {
            true => NfaState::new(),
            false => self.step(state, '/'),
        };
        let places = (state.iter()).chain(with_slash.iter().filter(|place| self.folds(place.0)));
        let ended =
            places.filter(|&&p| matches!(self.at(p), Some(PathToken::End | PathToken::FinalSlash)));
        let patterns: BTreeSet<_> = ended.map(|place| place.0).collect();
        patterns.into_iter().collect()
    }

    /// One character that no pattern expects next, and then each one that some pattern does.
    fn alphabet(&self, state: &NfaState) -> Vec<char> {
        let mut wanted = BTreeSet::from(['/']);
        for &place in state {
            if let Some(PathToken::Literal(c)) = self.at(place) {
                wanted.insert(c);
                if self.folds(place.0) {
                    wanted.extend(c.to_uppercase().take(1).chain((c == ' ').then_some('+')));
                }
            }
        }
        let mut others = ('x'..='z').chain('0'..='9').chain('\u{4e00}'..);
        let other = others.find(|c| !wanted.contains(c));
        // Lower case first, since it makes the likelier example.
        other.into_iter().chain(wanted.into_iter().rev()).collect()
    }

    fn step(&self, state: &NfaState, next: char) -> NfaState {
        let folded = glob::fold(next.encode_utf8(&mut [0; 4]));
        let mut folded = folded.chars();
        let mut state = self.advance(state, Some(next), folded.next().unwrap_or(next));
        for more in folded {
            state = self.advance(&state, None, more);
        }
        state
    }

    /// Without `exact`, only the patterns that fold move on.
    fn advance(&self, state: &NfaState, exact: Option<char>, folded: char) -> NfaState {
        let moved = state.iter().filter_map(|&(pattern, at)| {
            let folds = self.folds(pattern);
            let Some(next) = (if folds { Some(folded) } else { exact }) else {
                return Some((pattern, at));
            };
            match self.at((pattern, at))? {
                PathToken::Literal(c) if c == next => Some((pattern, at + 1)),
                PathToken::End if folds && next == '/' => Some((pattern, at + 1)),
                PathToken::Star if next != '/' => Some((pattern, at)),
                PathToken::Globstar => Some((pattern, at)),
                _ => None,
            }
        });
        self.close(moved.collect())
    }

    /// The epsilon closure: adds the positions after wildcards that match the empty string.
    fn close(&self, places: NfaState) -> NfaState {
        let mut closed = NfaState::with_capacity(places.len());
        for (pattern, mut at) in places {
            loop {
                closed.push((pattern, at));
                match self.at((pattern, at)) {
                    Some(PathToken::Star | PathToken::Globstar) => at += 1,
                    Some(PathToken::Optional) => {
                        closed.push((pattern, at + 1));
                        at += 3;
                    }
                    _ => break,
                }
            }
        }
        closed.sort_unstable();
        closed.dedup();
        closed
    }

    fn at(&self, (pattern, at): (usize, usize)) -> Option<PathToken> {
        self.0.get(pattern)?.0.tokens.get(at).copied()
    }

    fn folds(&self, pattern: usize) -> bool {
        self.0.get(pattern).is_some_and(|entry| entry.0.folds)
    }
}
