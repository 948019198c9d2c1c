//! From a name to its addresses, without waiting for an address family that gets no answer.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_ok};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::lookup_ip::LookupIp;
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::RecordType;
use moka::sync::Cache;
use tokio::sync::{OnceCell, SemaphorePermit};
use tokio::time::sleep;

use super::{Failure, Tenant};
use crate::patience::timeout;
use crate::target::Host;

/// How long both families are waited for, before either will do (RFC 8305 §3).
const RESOLUTION_DELAY: Duration = Duration::from_millis(250);
/// The further wait for the other family, where all addresses are wanted.
const OTHER_FAMILY: Duration = Duration::from_millis(750);
const UNANSWERED_NAMES: u64 = 1024;
const UNANSWERED_FOR: Duration = Duration::from_secs(60);

pub struct Resolver {
    /// In place of the system's name servers.
    server: Option<SocketAddr>,
    client: OnceCell<TokioResolver>,
    /// Names that `within` has lately waited for in vain.
    unanswered: OnceLock<Cache<Host, ()>>,
}

pub struct Addresses<'a> {
    /// IPv4 and IPv6 by turns, so that one dead family delays the other but little.
    pub known: Vec<IpAddr>,
    /// Gives the others, if one family has yet to answer.
    pub rest: Option<BoxFuture<'a, Result<Vec<IpAddr>, Failure>>>,
}

impl Resolver {
    pub fn new(server: Option<SocketAddr>) -> Self {
        Self {
            server,
            client: OnceCell::new(),
            unanswered: OnceLock::new(),
        }
    }

    pub async fn lookup<'a>(
        &'a self,
        host: &'a Host,
        tenant: &'a Tenant,
    ) -> Result<Addresses<'a>, Failure> {
        match host.ip() {
            Some(ip) => Ok(Addresses::all(vec![ip])),
            None => self.query(host, tenant.lookups.acquire().await.ok()).await,
        }
    }

    /// As many of a name's addresses as can be had in that time, which may be none.
    pub async fn within(&self, patience: Duration, host: &Host, tenant: &Tenant) -> Vec<IpAddr> {
        let unanswered = self.unanswered.get_or_init(|| {
            let cache = Cache::builder().max_capacity(UNANSWERED_NAMES);
            cache.time_to_live(UNANSWERED_FOR).build()
        });
        let is_known_silent = unanswered.contains_key(host);
        let patience = match is_known_silent {
            true => patience.min(RESOLUTION_DELAY),
            false => patience,
        };
        // Outside the timeout, or a tenant could dodge the lookup by keeping its turns busy.
        let turn = tenant.lookups.acquire().await.ok();
        let Ok(found) = timeout(patience, self.query(host, turn)).await else {
            if !is_known_silent {
                unanswered.insert(host.clone(), ());
            }
            return Vec::new();
        };
        let Addresses { mut known, rest } = found.unwrap_or(Addresses::all(Vec::new()));
        if let Some(rest) = rest
            && let Ok(Ok(others)) = timeout(OTHER_FAMILY, rest).await
        {
            known.extend(others);
        }
        known
    }

    async fn query<'a>(
        &'a self,
        host: &'a Host,
        turn: Option<SemaphorePermit<'a>>,
    ) -> Result<Addresses<'a>, Failure> {
        let client = self.client.get_or_try_init(async || client(self.server));
        let client = client.await.map_err(failed)?;
        let mut both = async move {
            let _turn = turn;
            let found = client.lookup_ip(host.as_str()).await;
            found.map(by_turns).map_err(failed)
        }
        .boxed();
        // A family that has answered is in the cache by then.
        let either = async {
            sleep(RESOLUTION_DELAY).await;
            let ask = |kind| client.lookup(host.as_str(), kind).boxed();
            let (found, _) = select_ok([RecordType::A, RecordType::AAAA].map(ask)).await?;
            Ok::<_, NetError>(by_turns(found.into()))
        };
        let known = tokio::select! {
            biased;
            found = &mut both => return found.map(Addresses::all),
            Ok(known) = either => known,
        };
        let had = known.clone();
        let others = move |all: Vec<_>| all.into_iter().filter(|ip| !had.contains(ip)).collect();
        Ok(Addresses {
            known,
            rest: Some(both.map(|found| found.map(others)).boxed()),
        })
    }
}

impl Addresses<'_> {
    fn all(known: Vec<IpAddr>) -> Self {
        Self { known, rest: None }
    }
}

fn by_turns(found: LookupIp) -> Vec<IpAddr> {
    let (v4, v6): (Vec<_>, Vec<_>) = found.iter().partition(IpAddr::is_ipv4);
    let mut ranked: Vec<_> = v4
        .into_iter()
        .enumerate()
        .chain(v6.into_iter().enumerate())
        .collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, ip)| ip).collect()
}

fn failed(error: NetError) -> Failure {
    Failure::Resolve(error.to_string())
}

fn client(server: Option<SocketAddr>) -> Result<TokioResolver, NetError> {
    let mut builder = match server {
        None => TokioResolver::builder_tokio()?,
        Some(address) => {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            for connection in &mut server.connections {
                connection.port = address.port();
            }
            let config = ResolverConfig::from_name_servers(vec![server]);
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
        }
    };
    builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    builder.build()
}
