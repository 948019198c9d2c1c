//! Compares all that is not a rule: services, roles, limits and the policy's own keys.

use std::sync::Arc;

use super::SameSecret;
use super::outcome::{AccessLevel, RequestOutcome};
use crate::common::limit::Limit;
use crate::net::upstream;
use crate::policy::{Auth, Credential, Identify, Policy, PolicySettings, Role, Service, Strip};
use crate::scan::leak::Mode;

#[derive(Clone, Copy)]
pub struct PolicyPair<'a> {
    pub old: &'a Policy,
    pub new: &'a Policy,
    pub same_secret: SameSecret<'a>,
}

/// One way in which the new policy is more open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WideningReason {
    /// Whether an example request with this reason proves that the policy has widened.
    pub is_sure: bool,
    pub text: &'static str,
}

pub const fn sure(text: &'static str) -> WideningReason {
    let is_sure = true;
    WideningReason { is_sure, text }
}

pub const fn maybe(text: &'static str) -> WideningReason {
    let is_sure = false;
    WideningReason { is_sure, text }
}

fn reasons_that_hold<const N: usize>(reasons: [(bool, WideningReason); N]) -> Vec<WideningReason> {
    let holding = reasons.into_iter().filter(|(holds, _)| *holds);
    holding.map(|(_, reason)| reason).collect()
}

impl PolicyPair<'_> {
    pub fn of_policy(self) -> Vec<WideningReason> {
        let Policy {
            // Compared request by request.
            services: _,
            rules: _,
            roles: _,
            blocked: _,
            // Derived from those.
            by_role: _,
            anonymous_index: _,
            role_index: _,
            claims: _,
            secrets: _,
            after_services: _,
            reads_bodies: _,
            has_service_checks: _,
            settings:
                PolicySettings {
                    unmatched: _,
                    approvals,
                    prices,
                    canaries,
                },
        } = self.new;
        let old = &self.old.settings;
        let is_kept = |old: &Arc<str>| canaries.iter().any(|new| (self.same_secret)(old, new));
        let mut hook_secrets =
            (approvals.webhook.iter()).flat_map(|hook| [&hook.url].into_iter().chain(&hook.secret));
        reasons_that_hold([
            (
                *approvals != old.approvals
                    || hook_secrets.any(|name| !(self.same_secret)(name, name)),
                maybe("`approvals` or the source of its secrets differs"),
            ),
            (
                format!("{prices:?}") != format!("{:?}", old.prices),
                maybe("`prices` differs, so a limit on spend may last longer"),
            ),
            (
                !old.canaries.iter().all(is_kept),
                maybe("a canary is gone or has another source"),
            ),
        ])
    }

    pub fn of_role(self, name: &str) -> Vec<WideningReason> {
        let (old, new) = match (self.old.role(name), self.new.role(name)) {
            (Some(old), Some(new)) => (old, new),
            (None, Some(_)) => return vec![sure("the role is new")],
            _ if self.old.roles.is_empty() => return Vec::new(),
            _ => return vec![sure("`roles` is gone, so a client needs no identity")],
        };
        let Role {
            name: _,
            // Compared request by request.
            services: _,
            limits: _,
            params,
            lifetime,
            identify,
        } = &**new;
        let is_known = |new: &Identify| {
            old.identify.iter().any(|old| match (old, new) {
                (Identify::Token { secret: old }, Identify::Token { secret: new }) => {
                    (self.same_secret)(old, new)
                }
                (Identify::Network(old), Identify::Network(new)) => old.contains(new),
                _ => old == new,
            })
        };
        reasons_that_hold([
            (
                !identify.iter().all(is_known),
                maybe("`identify` has a new or changed entry"),
            ),
            (
                (old.lifetime).is_some_and(|old| lifetime.is_none_or(|new| new > old)),
                maybe("`lifetime` is longer"),
            ),
            (
                !old.params.iter().all(|name| params.contains(name)),
                maybe("a parameter is no longer needed"),
            ),
        ])
    }

    pub fn of_request(self, old: &RequestOutcome, new: &RequestOutcome) -> Vec<WideningReason> {
        if new.level == AccessLevel::Deny {
            return Vec::new();
        }
        if new.level > old.level {
            return vec![sure(match (old.level, new.level) {
                (_, AccessLevel::Tunnel) => "a tunnel opens, in which no rule applies",
                (AccessLevel::Ask, _) => "nobody is asked any more",
                (_, AccessLevel::Ask) => "a person can now let this through",
                _ => "newly allowed",
            })];
        }
        let mut reasons = reasons_that_hold([
            (
                new.auth == Auth::Inject && old.auth != Auth::Inject,
                sure("a secret is newly attached"),
            ),
            (
                new.auth == Auth::Keep && old.auth != Auth::Keep,
                sure("the sandbox's own credentials newly pass"),
            ),
            (
                is_looser(&old.limits, &new.limits),
                maybe("a limit is higher, gone or counted afresh"),
            ),
        ]);
        match (&old.service, &new.service) {
            (Some(before), Some(after)) => {
                let injects = old.auth == Auth::Inject && new.auth == Auth::Inject;
                reasons.extend(self.of_service(before, after, injects));
            }
            (Some(_), None) => reasons.push(maybe("no service's settings apply any more")),
            (None, Some(after)) if after.upstream != upstream::UpstreamSettings::default() => {
                reasons.push(maybe("`upstream` settings now apply"));
            }
            (None, _) => {}
        }
        reasons
    }

    /// For a request that both services let out; `injects` if both attach their secret.
    pub fn of_service(self, old: &Service, new: &Service, injects: bool) -> Vec<WideningReason> {
        let Service {
            index: _,
            // Compared request by request.
            hosts: _,
            tunnel: _,
            limits: _,
            // A sandbox can send any text without being given it.
            placeholders: _,
            // It changes no verdict, and comes only with a preset's rules.
            optional_requests: _,
            name,
            literal_slash,
            credential,
            strip:
                Strip {
                    headers,
                    query,
                    body,
                },
            cookies,
            upstream:
                upstream::UpstreamSettings {
                    address,
                    networks,
                    roots,
                    client,
                    timeouts: _,
                },
            meter,
            vendor_fetch,
            mask_fields,
            max_body,
            leak_guard,
        } = new;
        let (same_source, same_place) = match (&old.credential, credential) {
            (Some(old), Some(Credential { secret, inject })) => (
                (self.same_secret)(&old.secret, secret),
                old.inject == *inject,
            ),
            (old, _) => (true, old.is_none()),
        };
        let strength = |mode: Option<Mode>| match mode {
            None => 0,
            Some(Mode::Record) => 1,
            Some(Mode::Refuse) => 2,
        };
        let was = &old.upstream;
        let watched = &self.old.after_services;
        reasons_that_hold([
            (
                injects && !same_source,
                sure("the secret has another source"),
            ),
            (
                injects && !same_place,
                sure("the secret goes in another part of the request"),
            ),
            (
                !injects && !same_place,
                maybe("`inject` no longer names the place that was cleared of credentials"),
            ),
            (
                *address != was.address,
                sure("`upstream.address` sends it elsewhere"),
            ),
            (
                !(networks.iter()).all(|new| was.networks.iter().any(|old| old.contains(new))),
                sure("`upstream.networks` lets it reach more addresses"),
            ),
            (
                !roots.iter().all(|root| was.roots.contains(root)),
                sure("another certificate authority is trusted"),
            ),
            (
                client.is_some() && *client != was.client,
                sure("another client certificate is shown"),
            ),
            (
                !old.strip.headers.iter().all(|name| headers.contains(name))
                    || !old.strip.query.iter().all(|name| query.contains(name))
                    || !old.strip.body.iter().all(|name| body.contains(name)),
                sure("`strip` removes less"),
            ),
            (
                match (&old.vendor_fetch, vendor_fetch) {
                    (Some(old), Some(new)) => !new.iter().all(|names| names.is_within(old)),
                    (old, _) => old.is_some(),
                },
                sure("`vendor_fetch` lets the vendor contact more hosts"),
            ),
            (
                !old.mask_fields
                    .iter()
                    .all(|name| mask_fields.contains(name)),
                sure("`mask_fields` hides less"),
            ),
            (*cookies && !old.cookies, sure("cookies newly pass")),
            (
                *literal_slash != old.literal_slash,
                maybe("`%2F` in a path is read differently"),
            ),
            (
                old.meter.is_some() && *meter != old.meter,
                maybe("tokens are counted differently"),
            ),
            (
                *max_body > old.max_body,
                maybe("larger bodies are read and let through"),
            ),
            (
                strength(*leak_guard) < strength(old.leak_guard),
                maybe("the leak guard is weaker"),
            ),
            (
                *name != old.name && (watched.contains(name) || watched.contains(&old.name)),
                maybe("it leaves another mark for `after`"),
            ),
        ])
    }
}

/// Whether some old limit has no new one on the same counter that is at least as strict.
pub fn is_looser(old: &[Arc<Limit>], new: &[Arc<Limit>]) -> bool {
    !old.iter().all(|old| {
        new.iter().any(|new| {
            let Limit {
                on: _,
                measure,
                amount,
                per,
                shared,
                ceiling,
                counter,
            } = &**new;
            (counter, *measure, *per, *shared) == (&old.counter, old.measure, old.per, old.shared)
                && *amount <= old.amount
                && *ceiling >= old.ceiling
        })
    })
}
