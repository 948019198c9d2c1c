//! The verdicts that must agree with a sandbox's own: each ancestor's role, and each boundary.
//! They can refuse, ask and add limits, and never allow.

use std::mem;

use super::view::CallerPolicy;
use crate::common::{Host, Origin, Refusal};
use crate::net::upstream::is_public;
use crate::policy::{ApprovalRequired, Auth, Caller, Decision, Permit, Policy, ToolFilter};

/// What a refusal gives as its service and rule if no rule of the boundary matches.
const BOUNDARY: &str = "boundary";

#[derive(Clone, Copy)]
pub enum OuterView<'a> {
    Ancestor(CallerPolicy<'a>),
    Boundary(CallerPolicy<'a>),
}

impl Policy {
    pub(super) fn outer_views<'a>(
        &'a self,
        caller: Caller<'a>,
    ) -> impl Iterator<Item = Result<OuterView<'a>, Refusal>> {
        let ancestors = caller.ancestors.iter().map(move |role| {
            CallerPolicy::new(self, Caller { role, ..caller }).map(OuterView::Ancestor)
        });
        let boundaries = self.boundaries.iter().map(move |boundary| {
            let policy = (boundary.policy.as_deref()).ok_or(Refusal::BoundaryUnavailable)?;
            CallerPolicy::new(policy, caller).map(OuterView::Boundary)
        });
        ancestors.chain(boundaries)
    }

    /// The caller's own view and the outer ones, less any that refuses everything.
    pub(super) fn views<'a>(
        &'a self,
        caller: Caller<'a>,
    ) -> impl Iterator<Item = CallerPolicy<'a>> {
        let outer = self.outer_views(caller).flatten().map(OuterView::view);
        CallerPolicy::new(self, caller).into_iter().chain(outer)
    }

    /// Gives `decide` each view in turn, and combines their verdicts on a request to `origin`.
    pub(super) fn decide_in_each_view(
        &self,
        caller: Caller,
        origin: &Origin,
        decide: impl Fn(CallerPolicy) -> Result<Decision, Refusal>,
    ) -> Result<Decision, Refusal> {
        let mut decision = decide(CallerPolicy::new(self, caller)?)?;
        for outer in self.outer_views(caller) {
            let outer = outer?;
            let verdict = decide(outer.view()).or_else(|refusal| {
                // An outer tunnel lets out whatever is sent through it.
                let permit = outer.view().allow_tunnel(&origin.host, origin.port);
                permit.map(Decision::Permit).or(Err(refusal))
            });
            decision = match verdict.map_err(|it| outer.explain(it))? {
                Decision::Permit(permit) => decision.narrowed(outer, permit)?,
                Decision::Ask(ask) => {
                    let held = outer.hold(decision, &ask, origin);
                    held.narrowed(outer, ask.permit)?
                }
            };
        }
        Ok(decision)
    }

    /// The same for a tunnel or a database session, which no rule holds for approval.
    pub(super) fn narrow_permit(
        &self,
        caller: Caller,
        mut permit: Permit,
        decide: impl Fn(CallerPolicy) -> Result<Permit, Refusal>,
    ) -> Result<Permit, Refusal> {
        for outer in self.outer_views(caller) {
            let outer = outer?;
            let other = decide(outer.view()).map_err(|it| outer.explain(it))?;
            permit.narrow(outer, other)?;
        }
        Ok(permit)
    }
}

impl<'a> OuterView<'a> {
    pub fn view(self) -> CallerPolicy<'a> {
        let (Self::Ancestor(view) | Self::Boundary(view)) = self;
        view
    }

    /// A boundary's refusal is never `no_rule`, which tools would offer to mend with a rule.
    fn explain(self, refusal: Refusal) -> Refusal {
        match (self, refusal) {
            (Self::Ancestor(view), Refusal::NoRule { service, why }) => {
                let role = view.caller.role;
                let why = format!("the role `{role}` of an ancestor must allow it too, and {why}");
                let why = why.into();
                Refusal::NoRule { service, why }
            }
            (Self::Boundary(_), Refusal::NoRule { why, .. }) => {
                past_boundary(&why.replacen("the policy", "the boundary", 1))
            }
            (_, refusal) => refusal,
        }
    }

    /// Makes `own` wait for approval. One approval then covers every rule that asks.
    fn hold(self, own: Decision, ask: &ApprovalRequired, origin: &Origin) -> Decision {
        let mut held = match own {
            Decision::Ask(held) => held,
            Decision::Permit(permit) => ApprovalRequired {
                permit: Permit {
                    rule: ask.permit.rule.clone().or(permit.rule),
                    asked: true,
                    ..permit
                },
                message: None,
                plain: true,
                outer_rules: Vec::new(),
            },
        };
        held.message = held.message.or_else(|| ask.message.clone());
        held.plain &= ask.plain;
        let rule = ask.rule().and_then(|name| self.view().policy.rule(name));
        held.outer_rules.push(match rule {
            Some(rule) => format!("{} {}", rule.name, rule.request.as_str()),
            None => origin.to_string(),
        });
        Decision::Ask(held)
    }
}

impl Decision {
    fn narrowed(mut self, outer: OuterView, other: Permit) -> Result<Self, Refusal> {
        let (Self::Permit(permit) | Self::Ask(ApprovalRequired { permit, .. })) = &mut self;
        permit.narrow(outer, other)?;
        Ok(self)
    }
}

impl Permit {
    fn narrow(&mut self, outer: OuterView, mut other: Self) -> Result<(), Refusal> {
        match outer {
            OuterView::Boundary(view) => view.check_address(self, &other)?,
            OuterView::Ancestor(_) if other.is_observed() => {
                self.observed = true;
                if self.auth == Auth::Inject {
                    self.auth = Auth::None;
                }
            }
            OuterView::Ancestor(_) => {}
        }
        self.limits.append(&mut other.limits);
        for decider in mem::take(&mut other.deciders) {
            self.add_decider(&decider);
        }
        self.tool_filter = match (self.tool_filter.take(), other.tool_filter.take()) {
            (Some(own), Some(other)) => Some(ToolFilter::both(own, other).into()),
            (own, other) => own.or(other),
        };
        self.outer = mem::take(&mut self.outer)
            .into_iter()
            .chain([other])
            .collect();
        Ok(())
    }
}

impl CallerPolicy<'_> {
    /// With `upstream.address`, a policy could send what this boundary allows to any server. So a
    /// name or a public address there must be in the same service of the boundary. So must a
    /// connector, which may be anywhere.
    fn check_address(self, own: &Permit, other: &Permit) -> Result<(), Refusal> {
        let via = |permit: &Permit| permit.service()?.upstream.via.clone();
        if via(own).is_some_and(|name| Some(name) != via(other)) {
            return Err(past_boundary(
                "its service's `upstream.via` is not in the boundary's service for that host",
            ));
        }
        let address = |permit: &Permit| permit.service()?.upstream.address.clone();
        let Some((host, port)) = address(own).filter(|it| Some(it) != address(other).as_ref())
        else {
            return Ok(());
        };
        self.policy.check_blocks(&host)?;
        let hosts = other.service().map(|service| &service.hosts);
        let is_known = (is_local(&host) && via(own).is_none())
            || (self.host_entries(&host)).any(|entry| {
                entry.pattern.port == port && Some(&entry.services.first.hosts) == hosts
            });
        let why = "its service's `upstream.address` is a server that the boundary does not list beside that host";
        is_known.then_some(()).ok_or_else(|| past_boundary(why))
    }
}

fn is_local(host: &Host) -> bool {
    host.as_str() == "localhost" || host.ip().is_some_and(|ip| !is_public(ip))
}

fn past_boundary(why: &str) -> Refusal {
    Refusal::Denied {
        service: BOUNDARY.into(),
        rule: BOUNDARY.into(),
        message: Some(format!("it goes past the boundary: {why}").into()),
    }
}
