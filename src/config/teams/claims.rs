//! What only one file may have: a name, or a way of logging in. Of two that want the same, the
//! policy itself wins, then the file that had it before, then the file that it is named after. If
//! that leaves doubt, neither has it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ipnet::IpNet;

use crate::common::spanned::{Diagnostic, Spanned};
use crate::policy::{Identify, Team, ValuePattern};

/// For each claim, as `Display` writes it, the file that has it. The store keeps this.
pub type Owners = BTreeMap<String, Arc<str>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Claim {
    Service(Arc<str>),
    Role(Arc<str>),
    Token(Arc<str>),
    Network(IpNet),
    /// The subjects that start with `start`, or only that one.
    Subject {
        issuer: String,
        start: String,
        is_exact: bool,
    },
}

pub struct FileClaim {
    pub team: Team,
    pub claim: Spanned<Claim>,
}

impl Claim {
    pub fn of_login(method: &Identify) -> Vec<Self> {
        match method {
            Identify::Token { secret } => vec![Self::Token(secret.clone())],
            Identify::Network(network) => vec![Self::Network(*network)],
            Identify::Jwt(rule) => {
                let subject = rule.claims.iter().take(1).map(|(_, pattern)| pattern);
                subject
                    .flat_map(|it| Self::subjects(&rule.issuer, it))
                    .collect()
            }
            Identify::Certificate(rule) => Self::subjects("a client certificate", &rule.name),
        }
    }

    fn subjects(issuer: &str, pattern: &ValuePattern) -> Vec<Self> {
        let claim = |(start, whole): (&str, &String)| Self::Subject {
            issuer: issuer.into(),
            start: start.into(),
            is_exact: start == whole,
        };
        pattern
            .prefixes()
            .zip(pattern.alternatives())
            .map(claim)
            .collect()
    }

    /// Whether it can overlap a claim that is not equal to it.
    pub fn is_range(&self) -> bool {
        matches!(self, Self::Network(_) | Self::Subject { .. })
    }

    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Network(outer), Self::Network(inner)) => outer.contains(inner),
            (
                Self::Subject {
                    issuer,
                    start,
                    is_exact: false,
                },
                Self::Subject {
                    issuer: same,
                    start: inner,
                    ..
                },
            ) => issuer == same && inner.starts_with(start),
            _ => self == other,
        }
    }

    /// The length of the file's name, or of its folder's, that this starts with; else 0. So
    /// `payments.yaml` is the natural owner of `payments` and `payments-ci`.
    fn prefix_from(&self, file: &str) -> usize {
        let (Self::Service(name) | Self::Role(name)) = self else {
            return 0;
        };
        let is_prefix = |stem: &&str| {
            let rest = name.strip_prefix(stem);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['-', '_', '.']))
        };
        let stems = (Path::new(file).ancestors().take(2)).filter_map(|it| it.file_stem()?.to_str());
        stems.filter(is_prefix).map(str::len).max().unwrap_or(0)
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Service(name) => write!(f, "the service `{name}`"),
            Self::Role(name) => write!(f, "the role `{name}`"),
            Self::Token(name) => write!(f, "the login by `{name}`"),
            Self::Network(network) => write!(f, "the login from {network}"),
            Self::Subject {
                issuer,
                start,
                is_exact,
            } => {
                let rest = if *is_exact { "" } else { "*" };
                write!(f, "the login as `{start}{rest}` of {issuer}")
            }
        }
    }
}

/// An error for each claim that its team loses. `absent` are the teams that are included but not
/// compiled, and which keep what they had.
pub fn lost(claims: &[FileClaim], owners: &Owners, absent: &[&str]) -> Vec<Diagnostic> {
    let rank = |it: &FileClaim| match &it.team {
        None => usize::MAX,
        Some(team) if owners.get(&it.claim.to_string()) == Some(team) => usize::MAX - 1,
        Some(team) => it.claim.prefix_from(team),
    };
    let ranked = Vec::from_iter(claims.iter().map(|it| (it, rank(it))));
    let ranges = Vec::from_iter(ranked.iter().filter(|(it, _)| it.claim.is_range()));
    let mut by_claim = HashMap::<&Claim, Vec<_>>::new();
    for entry in &ranked {
        by_claim.entry(&entry.0.claim).or_default().push(entry);
    }
    let mut lost = Vec::new();
    for &(own, own_rank) in ranked.iter().filter(|(it, _)| it.team.is_some()) {
        let claim = &own.claim;
        let rivals = match claim.is_range() {
            true => &ranges,
            false => by_claim.get(&**claim).unwrap_or(&ranges),
        };
        let rival = rivals.iter().find(|(other, rank)| {
            let overlaps = || other.claim.covers(claim) || claim.covers(&other.claim);
            other.team != own.team && *rank >= own_rank && overlaps()
        });
        let kept = (owners.get(&claim.to_string())).filter(|owner| absent.contains(&&***owner));
        let (what, file) = match (rival, kept) {
            (Some((other, _)), _) => (
                &*other.claim,
                other.team.as_deref().unwrap_or("the policy itself"),
            ),
            (None, Some(owner)) => (&**claim, &**owner),
            (None, None) => continue,
        };
        lost.push(claim.error(match what == &**claim {
            true => format!("{what} is defined twice: {file} has it too"),
            false => format!("this overlaps {what} in {file}, and a client can have only one role"),
        }));
    }
    lost
}

/// The owners after a load in which every one of `claims` was granted.
pub fn owners(claims: &[FileClaim], before: &Owners, absent: &[&str]) -> Owners {
    let mut owners = before.clone();
    owners.retain(|_, team| absent.contains(&&**team));
    owners.extend((claims.iter()).filter_map(|it| Some((it.claim.to_string(), it.team.clone()?))));
    owners
}
