//! Resolves origin names, without waiting for an address family whose queries go unanswered.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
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
use parking_lot::Mutex;
use tokio::sync::{OnceCell, SemaphorePermit};
use tokio::time::sleep;

use super::{Requester, UpstreamError};
use crate::common::Host;
use crate::common::runtime::timeout::timeout;

/// How long to wait for both address families before one is enough (RFC 8305 §3).
const RESOLUTION_DELAY: Duration = Duration::from_millis(250);
/// The extra wait for the second family, when all addresses are needed.
const OTHER_FAMILY: Duration = Duration::from_millis(750);
const UNANSWERED_NAMES: u64 = 1024;
const UNANSWERED_FOR: Duration = Duration::from_secs(60);
/// The cap on lookups that continue after `lookup_within` has timed out.
const MAX_OVERDUE: usize = 128;

pub struct OriginResolver {
    /// Replaces the system's name servers.
    server: Option<SocketAddr>,
    client: OnceCell<Arc<TokioResolver>>,
    unanswered: OnceLock<Arc<UnansweredNames>>,
}

struct UnansweredNames {
    /// Names for which `lookup_within` has recently timed out.
    names: Cache<Host, ()>,
    /// Timed-out names whose lookup is still running.
    overdue: Mutex<HashSet<Host>>,
}

type LookupResult<'a> = Result<ResolvedAddresses<'a>, NetError>;

pub struct ResolvedAddresses<'a> {
    /// IPv4 and IPv6 interleaved, so that an unreachable family causes little delay.
    pub known: Vec<IpAddr>,
    /// Yields the remaining addresses, if one family has not answered yet.
    pub rest: Option<BoxFuture<'a, Result<Vec<IpAddr>, UpstreamError>>>,
}

impl OriginResolver {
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
        requester: &'a Requester,
    ) -> Result<ResolvedAddresses<'a>, UpstreamError> {
        if let Some(ip) = host.ip() {
            return Ok(ResolvedAddresses::all(vec![ip]));
        }
        let permit = requester.lookups.acquire().await.ok();
        let client = self.client().await.map_err(resolve_error)?;
        query(client, host.clone(), permit)
            .await
            .map_err(resolve_error)
    }

    /// Returns the addresses that resolve within `max_wait`, which may be none.
    pub async fn lookup_within(
        &self,
        max_wait: Duration,
        host: &Host,
        requester: &Requester,
    ) -> Vec<IpAddr> {
        // Outside the timeout, or a requester could skip the lookup by using up its own permits.
        let _permit = requester.lookups.acquire().await.ok();
        let Ok(client) = self.client().await else {
            return Vec::new();
        };
        let unanswered = self.unanswered.get_or_init(UnansweredNames::new);
        // Read after queueing, since an earlier lookup may just have timed out on this name.
        let is_known_silent = unanswered.names.contains_key(host);
        let max_wait = match is_known_silent {
            true => max_wait.min(RESOLUTION_DELAY),
            false => max_wait,
        };
        let mut lookup = query(client, host.clone(), None).boxed();
        let Ok(found) = timeout(max_wait, &mut lookup).await else {
            unanswered.timed_out(host, is_known_silent, lookup);
            return Vec::new();
        };
        unanswered.on_lookup_end(host, &found);
        let ResolvedAddresses { mut known, rest } =
            found.unwrap_or(ResolvedAddresses::all(Vec::new()));
        if let Some(rest) = rest
            && let Ok(Ok(others)) = timeout(OTHER_FAMILY, rest).await
        {
            known.extend(others);
        }
        known
    }

    async fn client(&self) -> Result<Arc<TokioResolver>, NetError> {
        let build = async || client(self.server).map(Arc::new);
        self.client.get_or_try_init(build).await.cloned()
    }
}

impl UnansweredNames {
    fn new() -> Arc<Self> {
        let names = Cache::builder().max_capacity(UNANSWERED_NAMES);
        Arc::new(Self {
            names: names.time_to_live(UNANSWERED_FOR).build(),
            overdue: Mutex::default(),
        })
    }

    /// Lets one lookup finish in the background, so that a slow name gets the full wait again.
    fn timed_out(
        self: &Arc<Self>,
        host: &Host,
        is_known_silent: bool,
        lookup: BoxFuture<'static, LookupResult<'static>>,
    ) {
        let mut overdue = self.overdue.lock();
        if overdue.len() >= MAX_OVERDUE && !overdue.contains(host) {
            // A late answer would not be noticed, so the name must not be marked as unanswered.
            self.names.invalidate(host);
            return;
        }
        if !is_known_silent {
            self.names.insert(host.clone(), ());
        }
        if overdue.insert(host.clone()) {
            let (this, host) = (self.clone(), host.clone());
            tokio::spawn(async move {
                let found = lookup.await;
                let mut overdue = this.overdue.lock();
                this.on_lookup_end(&host, &found);
                overdue.remove(&host);
            });
        }
    }

    fn on_lookup_end(&self, host: &Host, found: &LookupResult<'_>) {
        if (found.as_ref().err()).is_none_or(NetError::is_no_records_found) {
            self.names.invalidate(host);
        }
    }
}

async fn query(
    client: Arc<TokioResolver>,
    host: Host,
    permit: Option<SemaphorePermit<'_>>,
) -> LookupResult<'_> {
    let mut both = {
        let (client, host) = (client.clone(), host.clone());
        async move {
            let _permit = permit;
            client.lookup_ip(host.as_str()).await.map(interleave)
        }
        .boxed()
    };
    // A family that has already answered is served from the cache.
    let either = async {
        sleep(RESOLUTION_DELAY).await;
        let ask = |kind| client.lookup(host.as_str(), kind).boxed();
        let (found, _) = select_ok([RecordType::A, RecordType::AAAA].map(ask)).await?;
        Ok::<_, NetError>(interleave(found.into()))
    };
    let known = tokio::select! {
        biased;
        found = &mut both => return found.map(ResolvedAddresses::all),
        Ok(known) = either => known,
    };
    let had = known.clone();
    let others = move |all: Vec<_>| all.into_iter().filter(|ip| !had.contains(ip)).collect();
    Ok(ResolvedAddresses {
        known,
        rest: Some(
            both.map(|found| found.map(others).map_err(resolve_error))
                .boxed(),
        ),
    })
}

impl ResolvedAddresses<'_> {
    fn all(known: Vec<IpAddr>) -> Self {
        Self { known, rest: None }
    }
}

fn interleave(found: LookupIp) -> Vec<IpAddr> {
    let (v4, v6): (Vec<_>, Vec<_>) = found.iter().partition(IpAddr::is_ipv4);
    let mut ranked: Vec<_> = (0..).zip(v4).chain((0..).zip(v6)).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, ip)| ip).collect()
}

fn resolve_error(error: NetError) -> UpstreamError {
    match error.is_no_records_found() {
        true => UpstreamError::NoAddress(error.to_string()),
        false => UpstreamError::Resolve(error.to_string()),
    }
}

#[expect(clippy::disallowed_methods, reason = "the dialler's resolver")]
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
