//! Decides whether an existing policy already covers a logged request.

use super::literal::UNFIT;
use super::observed::Request;
use crate::common::body::BODY_LIMIT;
use crate::common::refusal::Refusal;
use crate::common::sandbox::{ANONYMOUS, Params};
use crate::config::{Trial, Verdict};
use crate::policy::{Caller, Condition, HostPattern, Kind, Policy, Rule};
use crate::protocols::Body;
use crate::telemetry::audit::reader::Record;

pub enum Known {
    Covered,
    /// Nothing is proposed, for this reason.
    Settled(&'static str),
    Missing {
        listed_by: Option<String>,
    },
}

pub fn ask(policy: &Policy, record: &Record, origin: &HostPattern, request: &Request) -> Known {
    let Some(trial) = request.trial(origin) else {
        return Known::Settled(UNFIT);
    };
    // If the policy lacks the record's role, the request is checked against every role.
    let roles: Vec<_> = match record.role.as_deref().and_then(|name| policy.role(name)) {
        Some(role) => vec![Some(role)],
        None if policy.roles().is_empty() => vec![None],
        None => policy.roles().iter().map(Some).collect(),
    };
    let mut known = Known::Missing { listed_by: None };
    for role in roles {
        let names = role.iter().flat_map(|role| &role.params);
        let params: Params = names.map(|name| (name.clone(), "unknown".into())).collect();
        let caller = Caller {
            role: role.map_or(ANONYMOUS, |role| &role.name),
            params: &params,
            marks: &[],
        };
        let judgement = trial.judge_as(policy, caller);
        known = match (judgement.verdict(), judgement.0) {
            (Verdict::Allow, _) => return Known::Covered,
            (_, Ok(decision)) if decision.permit().service().is_some() => {
                Known::Settled("that the policy asks about")
            }
            (_, Err(Refusal::Denied { .. } | Refusal::Blocked)) => {
                Known::Settled("that the policy denies or blocks")
            }
            (_, Err(_)) if met_conditions(policy, record, origin) => return Known::Covered,
            (_, Err(Refusal::NoRule { .. } | Refusal::HttpOnly { .. }))
                if gets_round(policy, caller, &trial) =>
            {
                Known::Settled("for which a rule would get round a narrower one of the policy")
            }
            (_, Err(refusal @ (Refusal::NoRule { .. } | Refusal::HttpOnly { .. }))) => {
                match known {
                    Known::Missing { listed_by: None } => Known::Missing {
                        listed_by: (refusal.service().filter(|name| lists(policy, name, origin)))
                            .map(str::to_owned),
                    },
                    known => known,
                }
            }
            (_, Err(_)) => Known::Settled("that the policy judges by a body, which is not logged"),
            (_, Ok(_)) => known,
        };
    }
    known
}

/// Whether a learned rule would bypass a condition of the policy. Learned rules have no conditions
/// except `git: fetch`, since the log lacks the data for them.
fn gets_round(policy: &Policy, caller: Caller, trial: &Trial) -> bool {
    match trial {
        Trial::Request(target, headers, data) => {
            let body = Body::new(headers, data, BODY_LIMIT);
            policy.has_conditions_for(caller, target)
                && policy.remedy(caller, target, headers, &body).conditions != [Condition::Fetch]
        }
        Trial::Tunnel(host, _) => policy.inspects(host),
        Trial::Unreadable(_) => false,
    }
}

/// Whether the logged request matched a conditional rule that the policy still has. The log names
/// the rule, but lacks the queries, headers, bodies and parameters needed to judge it again.
fn met_conditions(policy: &Policy, record: &Record, origin: &HostPattern) -> bool {
    let has_method = |rule: &Rule| {
        let method = record.method.as_deref().unwrap_or_default();
        let is_it = |own: &http::Method| own == method || (own == "GET" && method == "HEAD");
        (rule.request.methods()).is_none_or(|methods| methods.iter().any(is_it))
    };
    policy.rules().iter().any(|rule| {
        Some(&*rule.name) == record.rule.as_deref()
            && rule.effect.kind() == Kind::Allow
            && !(rule.fields.is_empty() && rule.params().is_empty())
            && has_method(rule)
            && lists(policy, &rule.service.name, origin)
    })
}

/// A refusal also names a service that has the host only on another port, or as a tunnel.
fn lists(policy: &Policy, name: &str, origin: &HostPattern) -> bool {
    let fits = |host: &HostPattern| (host.scheme, host.port) == (origin.scheme, origin.port);
    (policy.services().iter())
        .any(|service| &*service.name == name && !service.tunnel && service.hosts.iter().any(fits))
}
