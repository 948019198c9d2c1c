//! Compares all that is not a rule: services, roles, limits and the policy's own keys.

use std::sync::Arc;

use super::SameSecret;
use super::outcome::{AccessLevel, PolicyOutcome};
use crate::common::limit::Limit;
use crate::net::upstream;
use crate::policy::{Auth, Identify, Injection, Policy, PolicySettings, Role, Service, Strip};
use crate::scan::leak::Mode;

#[derive(Clone, Copy)]
pub struct PolicyPair<'a> {
    pub old: &'a Policy,
    pub new: &'a Policy,
    pub same_secret: SameSecret<'a>,
    /// `old` is a boundary, so only what it refuses counts.
    pub only_refusals: bool,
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

fn present<const N: usize>(reasons: [Option<WideningReason>; N]) -> Vec<WideningReason> {
    reasons.into_iter().flatten().collect()
}

impl PolicyPair<'_> {
    pub fn of_policy(self) -> Vec<WideningReason> {
        let Policy {
            // Compared request by request.
            services: _,
            rules: _,
            roles: _,
            blocked: _,
            // The caller compares these, each as a policy.
            boundaries: _,
            // Indexes and flags that are computed from the four fields above.
            by_role: _,
            anonymous_index: _,
            role_index: _,
            listed_by: _,
            secrets: _,
            after_services: _,
            reads_bodies: _,
            sets_prices: _,
            has_service_checks: _,
            settings:
                PolicySettings {
                    unmatched: _,
                    is_anonymous: _,
                    deciders,
                    approvals,
                    prices,
                    canaries,
                    connectors,
                    signing_key,
                },
        } = self.new;
        let old = &self.old.settings;
        let is_kept = |old: &Arc<str>| canaries.iter().any(|new| (self.same_secret)(old, new));
        let mut hook_secrets =
            (approvals.webhook.iter()).flat_map(|hook| [&hook.url].into_iter().chain(&hook.secret));
        let approvals_differ =
            *approvals != old.approvals || hook_secrets.any(|name| !(self.same_secret)(name, name));
        let prices_differ = format!("{prices:?}") != format!("{:?}", old.prices);
        let lost_canary = !old.canaries.iter().all(is_kept);
        let moved_decider = (deciders.iter().filter(|it| old.deciders.contains(it)))
            .any(|it| !(self.same_secret)(&it.url, &it.url));
        let is_same =
            |old: Option<&Arc<str>>, new| old.is_some_and(|old| (self.same_secret)(old, new));
        let new_connector =
            (connectors.iter()).any(|(name, token)| !is_same(old.connectors.get(name), token));
        let new_signer = (signing_key.iter()).any(|key| !is_same(old.signing_key.as_ref(), key));
        present([
            new_connector.then_some(maybe("a connector is new, or its token has another source")),
            new_signer.then_some(sure(
                "`run.sign` lets the command sign commits with a new key",
            )),
            moved_decider.then_some(maybe("a decider's URL has another source")),
            approvals_differ.then_some(maybe("`approvals` or the source of its secrets differs")),
            prices_differ.then_some(maybe(
                "`prices` differs, so a limit on spend may last longer",
            )),
            lost_canary.then_some(maybe("a canary is gone or has another source")),
        ])
    }

    pub fn of_role(self, name: &str) -> Vec<WideningReason> {
        let (old, new) = match (self.old.role(name), self.new.role(name)) {
            (Some(old), Some(new)) => (old, new),
            (None, Some(_)) => return vec![sure("the role is new")],
            _ if self.old.is_anonymous() => return Vec::new(),
            _ => return vec![sure("`roles` is gone, so a client needs no identity")],
        };
        let Role {
            name: _,
            // Compared request by request.
            services: _,
            limits: _,
            is_enforced: _,
            team: _,
            children,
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
        let has_new_entry = !identify.iter().all(is_known);
        let lasts_longer = (old.lifetime).is_some_and(|old| lifetime.is_none_or(|new| new > old));
        present([
            has_new_entry.then_some(maybe("`identify` has a new or changed entry")),
            has_extra(children, &old.children).then_some(sure("`children` has a new role")),
            lasts_longer.then_some(maybe("`lifetime` is longer")),
            has_extra(&old.params, params).then_some(maybe("a parameter is no longer needed")),
        ])
    }

    pub fn of_request(self, old: &PolicyOutcome, new: &PolicyOutcome) -> Vec<WideningReason> {
        if new.level == AccessLevel::Deny {
            return Vec::new();
        }
        if self.only_refusals {
            let is_refused = old.level == AccessLevel::Deny
                || (new.level == AccessLevel::Tunnel && old.level != AccessLevel::Tunnel);
            return present([is_refused.then_some(sure("it is refused"))]);
        }
        if new.level > old.level {
            return vec![sure(match (old.level, new.level) {
                (_, AccessLevel::Tunnel) => "a tunnel opens, in which no rule applies",
                (AccessLevel::Ask, _) => "nobody is asked any more",
                (_, AccessLevel::Ask) => "a person can now let this through",
                _ if new.is_observed && new.service.is_some() => "it is not enforced",
                _ => "newly allowed",
            })];
        }
        let becomes = |auth| new.auth == auth && old.auth != auth;
        let looser_limits = is_looser(&old.limits, &new.limits);
        let has_certificate = (new.service.iter()).any(|it| it.upstream.client.is_some());
        let mut reasons = present([
            has_extra(&old.deciders, &new.deciders)
                .then_some(sure("a decider is no longer asked, or has other settings")),
            (old.is_observed && !new.is_observed && has_certificate)
                .then_some(sure("a client certificate is newly shown")),
            becomes(Auth::Inject).then_some(sure("a secret is newly attached")),
            becomes(Auth::Keep).then_some(sure("the sandbox's own credentials newly pass")),
            looser_limits.then_some(maybe("a limit is higher, gone or counted afresh")),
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
            team: _,
            line: _,
            // Compared request by request.
            is_enforced: _,
            auth_without_rule: _,
            hosts: _,
            tunnel: _,
            limits: _,
            // A sandbox can send any text without being given it.
            placeholders: _,
            // It changes no verdict, and comes only with a preset's rules.
            optional_requests: _,
            name,
            postgres,
            literal_slash,
            // Compared below, place by place.
            credential: _,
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
                    via,
                    networks,
                    roots,
                    client,
                    // No policy sets it.
                    bypasses_parent: _,
                    timeouts: _,
                },
            meter,
            vendor_fetch,
            mask_fields,
            max_body,
            leak_guard,
        } = new;
        let (before, after) = (old.injections(), new.injections());
        let same_secret =
            |old: &Injection, new: &Injection| (self.same_secret)(&old.secret, &new.secret);
        let same_source =
            after.iter().all(
                |new| match before.iter().find(|old| old.inject == new.inject) {
                    Some(old) => same_secret(old, new),
                    None => before.is_empty() || before.iter().any(|old| same_secret(old, new)),
                },
            );
        let has_place =
            |list: &[Injection], it: &Injection| list.iter().any(|x| x.inject == it.inject);
        let keeps_places = before.iter().all(|old| has_place(after, old));
        let adds_place = injects && !after.iter().all(|new| has_place(before, new));
        let strength = |mode: Option<Mode>| match mode {
            None => 0,
            Some(Mode::Record) => 1,
            Some(Mode::Refuse) => 2,
        };
        let was = &old.upstream;
        let watched = &self.old.after_services;
        let other_place = match adds_place {
            true if postgres.is_some() => sure("it logs in as another user"),
            true => sure("the secret goes in another part of the request"),
            false => maybe("`inject` no longer names the place that was cleared of credentials"),
        };
        let was_reachable = |new| was.networks.iter().any(|old| old.contains(new));
        let reaches_more = !networks.iter().all(was_reachable);
        let other_client = client.is_some() && *client != was.client;
        let strips_less = has_extra(&old.strip.headers, headers)
            || has_extra(&old.strip.query, query)
            || has_extra(&old.strip.body, body);
        let fetches_more = match (&old.vendor_fetch, vendor_fetch) {
            (Some(old), Some(new)) => !new.iter().all(|names| names.is_within(old)),
            (old, _) => old.is_some(),
        };
        let masks_less = (old.mask_fields.iter()).any(|name| !mask_fields.contains(name));
        let drops_tls = (old.postgres.as_ref().zip(postgres.as_ref()))
            .is_some_and(|(old, new)| old.tls && !new.tls);
        let other_slash = *literal_slash != old.literal_slash;
        let other_meter = old.meter.is_some() && *meter != old.meter;
        let weaker_guard = strength(*leak_guard) < strength(old.leak_guard);
        let other_mark =
            *name != old.name && (watched.contains_key(name) || watched.contains_key(&old.name));
        present([
            (injects && !same_source).then_some(sure("the secret has another source")),
            (adds_place || !keeps_places).then_some(other_place),
            (*address != was.address).then_some(sure("`upstream.address` sends it elsewhere")),
            (*via != was.via).then_some(sure("`upstream.via` sends it through another network")),
            reaches_more.then_some(sure("`upstream.networks` lets it reach more addresses")),
            has_extra(roots, &was.roots)
                .then_some(sure("another certificate authority is trusted")),
            other_client.then_some(sure("another client certificate is shown")),
            drops_tls.then_some(sure("the database is reached without TLS")),
            strips_less.then_some(sure("`strip` removes less")),
            fetches_more.then_some(sure("`vendor_fetch` lets the vendor contact more hosts")),
            masks_less.then_some(sure("`mask_fields` hides less")),
            (*cookies && !old.cookies).then_some(sure("cookies newly pass")),
            other_slash.then_some(maybe("`%2F` in a path is read differently")),
            other_meter.then_some(maybe("tokens are counted differently")),
            (*max_body > old.max_body).then_some(maybe("larger bodies are read and let through")),
            weaker_guard.then_some(maybe("the leak guard is weaker")),
            other_mark.then_some(maybe("it leaves another mark for `after`")),
        ])
    }
}

fn has_extra<T: PartialEq>(list: &[T], other: &[T]) -> bool {
    !list.iter().all(|item| other.contains(item))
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
