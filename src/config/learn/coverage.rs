//! Decides whether an existing policy already covers a logged request.

use super::literal::INEXPRESSIBLE;
use super::observed::ObservedRequest;
use crate::common::{ANONYMOUS, BODY_LIMIT, Params, Refusal};
use crate::config::{DryRun, Verdict};
use crate::policy::{Caller, HostPattern, Policy, RemedyCondition, Rule, RuleKind};
use crate::protocols::BufferedBody;
use crate::telemetry::audit::reader::ParsedRecord;

pub enum PolicyCoverage {
    Covered,
    /// Nothing is proposed, for this reason.
    Excluded(&'static str),
    Missing {
        listed_by: Option<String>,
    },
}

pub fn check(
    policy: &Policy,
    record: &ParsedRecord,
    origin: &HostPattern,
    request: &ObservedRequest,
) -> PolicyCoverage {
    let Some(dry_run) = request.dry_run(origin) else {
        return PolicyCoverage::Excluded(INEXPRESSIBLE);
    };
    // If the policy lacks the record's role, the request is checked against every role.
    let roles: Vec<_> = match record.role.as_deref().and_then(|name| policy.role(name)) {
        Some(role) => vec![Some(role)],
        None if policy.is_anonymous() => vec![None],
        None => policy.roles().iter().map(Some).collect(),
    };
    let mut coverage = PolicyCoverage::Missing { listed_by: None };
    for role in roles {
        let names = role.iter().flat_map(|role| &role.params);
        let params: Params = names.map(|name| (name.clone(), "unknown".into())).collect();
        let caller = Caller {
            enforces_all: true,
            ..Caller::new(role.map_or(ANONYMOUS, |role| &role.name), &params)
        };
        let outcome = dry_run.judge_as(policy, caller);
        coverage = match (outcome.verdict(), outcome.0) {
            (Verdict::Allow, _) => return PolicyCoverage::Covered,
            (_, Ok(decision)) if decision.permit().service().is_some() => {
                PolicyCoverage::Excluded("that the policy asks about")
            }
            (_, Err(Refusal::Denied { .. } | Refusal::Blocked)) => {
                PolicyCoverage::Excluded("that the policy denies or blocks")
            }
            (_, Err(_)) if met_conditions(policy, record, origin) => {
                return PolicyCoverage::Covered;
            }
            (_, Err(Refusal::NoRule { .. } | Refusal::HttpOnly { .. }))
                if would_bypass(policy, caller, &dry_run) =>
            {
                PolicyCoverage::Excluded(
                    "for which a rule would get round a narrower one of the policy",
                )
            }
            (_, Err(refusal @ (Refusal::NoRule { .. } | Refusal::HttpOnly { .. }))) => {
                match coverage {
                    PolicyCoverage::Missing { listed_by: None } => PolicyCoverage::Missing {
                        listed_by: (refusal
                            .service()
                            .filter(|name| service_lists_origin(policy, name, origin)))
                        .map(str::to_owned),
                    },
                    coverage => coverage,
                }
            }
            (_, Err(_)) => {
                PolicyCoverage::Excluded("that the policy judges by a body, which is not logged")
            }
            (_, Ok(_)) => coverage,
        };
    }
    coverage
}

/// Whether a learned rule would bypass a condition of the policy. Learned rules have no conditions
/// except `git: fetch`, since the log lacks the data for them.
fn would_bypass(policy: &Policy, caller: Caller, dry_run: &DryRun) -> bool {
    match dry_run {
        DryRun::Request(target, headers, data) => {
            let body = BufferedBody::new(headers, data, BODY_LIMIT);
            policy.has_conditions_for(caller, target)
                && policy.remedy(caller, target, headers, &body).conditions
                    != [RemedyCondition::Fetch]
        }
        DryRun::Tunnel(host, _) => policy.inspects(host),
        DryRun::Database(_) | DryRun::Unreadable(_) => false,
    }
}

/// Whether the logged request matched a conditional rule that the policy still has. The log names
/// the rule, but lacks the queries, headers, bodies and parameters needed to judge it again.
fn met_conditions(policy: &Policy, record: &ParsedRecord, origin: &HostPattern) -> bool {
    let has_method = |rule: &Rule| {
        let method = record.method.as_deref().unwrap_or_default();
        let is_it = |own: &http::Method| own == method || (own == "GET" && method == "HEAD");
        (rule.request.methods()).is_none_or(|methods| methods.iter().any(is_it))
    };
    policy.rules().iter().any(|rule| {
        Some(&*rule.name) == record.rule.as_deref()
            && rule.effect.kind() == RuleKind::Allow
            && !(rule.conditions.is_empty() && rule.params().is_empty())
            && has_method(rule)
            && service_lists_origin(policy, &rule.service.name, origin)
    })
}

/// A refusal also names a service that has the host only on another port, or as a tunnel.
fn service_lists_origin(policy: &Policy, name: &str, origin: &HostPattern) -> bool {
    let fits = |host: &HostPattern| (host.scheme, host.port) == (origin.scheme, origin.port);
    (policy.services().iter()).any(|service| {
        &*service.name == name && service.is_http() && service.hosts.iter().any(fits)
    })
}
