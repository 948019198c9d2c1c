//! Requests that an agent makes and can do without. They are judged like any other.

use http::HeaderMap;

use super::facts::Facts;
use super::view::View;
use super::{Caller, Kind, Match, Place, Policy, RequestPattern, Rule};
use crate::common::refusal::Refusal;
use crate::common::target::{Host, Target};

#[derive(Debug)]
pub struct Quiet {
    /// `None` is any, for a service that has mirrors.
    host: Option<Host>,
    request: RequestPattern,
}

impl Quiet {
    /// From `HOST/PATH-PATTERN`, where the host may be `**`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (host, path) = text.split_once('/').ok_or("expected HOST/PATH")?;
        Ok(Self {
            host: ((host != "**").then(|| Host::parse(host)).transpose())
                .map_err(|why| why.to_string())?,
            request: RequestPattern::parse(&format!("ANY /{path}"), Match::Surely)?,
        })
    }
}

impl Policy {
    /// Whether a preset of the caller's expects this refusal. Never where the policy's author has
    /// had a say: a block, or a `deny` rule of their own.
    pub fn expects(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        refusal: &Refusal,
    ) -> bool {
        let origin = target.origin();
        let listed = self.services_of(caller.role).iter().flat_map(|s| &s.quiet);
        let is_here =
            |quiet: &&Quiet| (quiet.host.as_ref()).is_none_or(|host| *host == origin.host);
        let listed: Vec<_> = listed.filter(is_here).collect();
        if listed.is_empty() || !matches!(refusal, Refusal::NoRule { .. } | Refusal::Denied { .. })
        {
            return false;
        }
        let Ok(view) = View::new(self, caller) else {
            return false;
        };
        let Ok(facts) = Facts::gather(caller, view.sites_at(origin).collect(), target, headers)
        else {
            return false;
        };
        let is_own = |rule: &Rule| {
            matches!(rule.place, Place::Line(_)) && facts.methods().any(|m| rule.covers(m, &facts))
        };
        (listed.iter()).any(|quiet| quiet.request.matches_path(&facts, false))
            && (refusal.rule().is_none() || view.first(Kind::Deny, &facts, is_own).is_none())
    }
}
