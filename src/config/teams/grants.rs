//! What `include` gives a team, and the check that its file sets no more than that.

use std::collections::BTreeSet;

use crate::common::spanned::{Diagnostic, Position, Spanned};
use crate::config::settings::{LongIncludeSyntax, MaySet, TeamSyntax, UpstreamSyntax};

#[derive(Default)]
pub struct Grants {
    /// Each is `NAME` or `NAME.FIELD`.
    pub secrets: BTreeSet<String>,
    pub services: BTreeSet<String>,
    pub deciders: BTreeSet<String>,
    pub connectors: BTreeSet<String>,
    pub may_set: Vec<MaySet>,
}

impl Grants {
    pub(super) fn add(&mut self, typed: &LongIncludeSyntax) {
        let lists = [
            (&mut self.secrets, &typed.secrets),
            (&mut self.services, &typed.services),
            (&mut self.deciders, &typed.deciders),
            (&mut self.connectors, &typed.connectors),
        ];
        for (given, list) in lists {
            given.extend(list.items.iter().map(|name| name.value.clone()));
        }
        (self.may_set).extend(typed.may_set.items.iter().map(|key| key.value));
    }

    pub fn check_keys(&self, typed: &TeamSyntax) -> Result<(), Diagnostic> {
        for (_, service) in &typed.services.0 {
            if let Some(upstream) = &service.upstream {
                let UpstreamSyntax {
                    address,
                    via,
                    networks,
                    ca_file,
                    client_cert,
                    client_key,
                    timeouts: _,
                } = upstream;
                self.check(MaySet::Upstream, [at(address), networks.at, at(ca_file)])?;
                if let Some(name) = via
                    .as_ref()
                    .filter(|name| !self.connectors.contains(name.as_str()))
                {
                    return Err(name.error("the policy's `include` does not give this file such a connector in `connectors`"));
                }
                self.check(MaySet::Upstream, [at(client_cert), at(client_key)])?;
                self.check(MaySet::Files, [at(client_cert), at(client_key)])?;
            }
            let tls = (service.postgres.as_ref()).and_then(|it| it.tls.as_ref());
            let insecure = service.insecure_http.as_ref().filter(|it| it.value);
            let plain = [insecure, tls.filter(|it| !it.value)];
            self.check(MaySet::InsecureHttp, plain.map(|key| Some(key?.at)))?;
        }
        for method in (typed.roles.0.iter()).flat_map(|(_, role)| &role.identify.items) {
            self.check(MaySet::Identify, [Some(method.at)])?;
            let token_file = method.jwt.as_ref().and_then(|jwt| at(&jwt.token_file));
            self.check(MaySet::Files, [token_file])?;
        }
        Ok(())
    }

    fn check<const N: usize>(
        &self,
        needed: MaySet,
        keys: [Option<Position>; N],
    ) -> Result<(), Diagnostic> {
        let name = match needed {
            MaySet::Upstream => "upstream",
            MaySet::InsecureHttp => "insecure_http",
            MaySet::Identify => "identify",
            MaySet::Files => "files",
            MaySet::MaxBody => "max_body",
        };
        match keys.into_iter().flatten().next() {
            Some(at) if !self.may_set.contains(&needed) => Err(at.error(format!(
                "this could divert a secret, so the policy's `include` must give this file \
                 `may_set: [{name}]`"
            ))),
            _ => Ok(()),
        }
    }
}

fn at<T>(key: &Option<Spanned<T>>) -> Option<Position> {
    key.as_ref().map(|value| value.at)
}
