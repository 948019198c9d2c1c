//! Stage 5: the request carries its secret. Only this file can reach the connection pools.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use http::StatusCode;

use super::http::HttpRequest;
use super::masked::{InterimResponses, OriginResponse, ResponseFilters, Upgrade};
use super::recorded::Recorded;
use super::relay::Relay;
use super::tunnel::Tunnel;
use crate::common::{Body, Refusal, boxed_cold};
use crate::net::upstream::{Dialer, Pool, UpstreamSettings};
use crate::policy::{Permit, Policy};
use crate::proxy::exchange::Upload;
use crate::secrets::{self, InjectedLease};

pub struct Outbound<'c> {
    recorded: Recorded<'c, HttpRequest>,
    body: Body,
    filters: ResponseFilters,
    secret: InjectedLease,
}

/// The connections to origins: one pool for each distinct set of upstream settings.
pub struct OriginPools {
    by_settings: HashMap<UpstreamSettings, Arc<Pool>>,
    /// For each service: its pool, and one that shows no client certificate.
    by_service: Vec<[Arc<Pool>; 2]>,
    /// For hosts that no service lists.
    unlisted: Arc<Pool>,
}

impl<'c> Outbound<'c> {
    /// Injecting the secret is the last change to the request.
    pub async fn inject(mut recorded: Recorded<'c, HttpRequest>) -> Result<Self, Refusal> {
        let (context, request, permit, exchange) = recorded.parts();
        let (snapshot, sandbox) = (context.snapshot(), exchange.sandbox());
        let (body, guard) = request.take_body();
        let (target, head) = request.parts();
        let memory = context.sandbox().quota.decoder_memory();
        let mut filters = ResponseFilters::new(snapshot, target, permit, guard, memory);
        filters.ask_for_readable_response(&mut head.headers);
        let window = context.client().upload_window.get();
        let body = Upload::wrap(body, window, exchange)?;
        let (body, secret) =
            secrets::inject(permit, &snapshot.keyring, sandbox, target, head, body).await?;
        Ok(Self {
            recorded,
            body,
            filters,
            secret,
        })
    }

    /// The pool resolves the name, vets the address and verifies the origin's certificate.
    #[expect(clippy::disallowed_methods, reason = "the pipeline's way out")]
    pub async fn send(mut self, interim: &InterimResponses) -> Result<OriginResponse, Refusal> {
        let (context, request, permit, exchange) = self.recorded.parts();
        let (target, head) = request.parts();
        exchange.check()?;
        exchange.observe_latency();
        let pool = context.snapshot().pools.get(permit);
        let on_interim = |response| {
            // The sandbox may see nothing of a response before it is marked.
            if !permit.sets_marks() {
                interim.mask_and_push(response, &self.filters, exchange);
            }
        };
        let sent = pool.send(
            exchange.sender(),
            target.origin(),
            head,
            self.body,
            &on_interim,
        );
        let (response, connection) = sent
            .await
            .map_err(|failure| exchange.upstream_refusal(&failure))?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.secret.report_rejected();
        }
        // The sandbox is marked for `after` rules before it sees any of the response.
        if permit.sets_marks() {
            boxed_cold(context.sandbox().mark(context.gateway(), permit)).await?;
        }
        let (filters, exchange) = (self.filters, exchange.clone());
        Ok(OriginResponse::new(response, connection, filters, exchange))
    }
}

/// Opens the connection of an opaque tunnel.
#[expect(clippy::disallowed_methods, reason = "the pipeline's way out")]
pub async fn connect(mut recorded: Recorded<'_, Tunnel>) -> Result<Upgrade, Refusal> {
    let (context, Tunnel { host, port }, permit, exchange) = recorded.parts();
    let pool = context.snapshot().pools.get(permit);
    let connected = pool.tunnel(exchange.sender(), host, *port).await;
    let origin = connected.map_err(|failure| exchange.upstream_refusal(&failure))?;
    context.sandbox().mark(context.gateway(), permit).await?;
    exchange.record_status(StatusCode::OK);
    let relay = Relay::opaque(origin, exchange.clone());
    Ok(Upgrade::Relay(relay.into()))
}

/// The pool through which a recorded session dials its server, for its login and its cancels.
pub(super) fn database_pool<P>(recorded: &mut Recorded<'_, P>) -> Arc<Pool> {
    let (context, _, permit, _) = recorded.parts();
    context.snapshot().pools.get(permit).clone()
}

impl OriginPools {
    /// Keeps the pools of `old` whose settings are still in use.
    pub fn new(policy: &Policy, dialer: &Arc<Dialer>, old: Option<&Self>) -> Self {
        let mut by_settings = HashMap::new();
        let mut pool = |settings: &UpstreamSettings| -> Arc<Pool> {
            let kept = || old.and_then(|old| old.by_settings.get(settings)).cloned();
            let fresh = || Arc::new(Pool::new(dialer.clone(), settings.clone()));
            let entry = by_settings.entry(settings.clone());
            Arc::clone(entry.or_insert_with(|| kept().unwrap_or_else(fresh)))
        };
        let by_service = policy.services().iter().map(|service| {
            let without_certificate = UpstreamSettings {
                client: None,
                ..service.upstream.clone()
            };
            [pool(&service.upstream), pool(&without_certificate)]
        });
        Self {
            by_service: by_service.collect(),
            unlisted: pool(&UpstreamSettings::default()),
            by_settings,
        }
    }

    pub fn close_idle(&self, now: Instant) {
        self.by_settings.values().for_each(|pool| pool.sweep(now));
    }

    fn get(&self, permit: &Permit) -> &Arc<Pool> {
        let index = permit.service().map(|service| service.index);
        match index.and_then(|index| self.by_service.get(index)) {
            Some([_, without_certificate]) if permit.is_observed() => without_certificate,
            Some([own, _]) => own,
            None => &self.unlisted,
        }
    }
}
