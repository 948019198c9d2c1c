//! Discovers, caches and refreshes the public keys (JWKS) of the policy's JWT issuers.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION};
use http::{HeaderValue, Request, Uri};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header};
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::common::runtime::tasks;
use crate::common::{Refusal, text, text_file};
use crate::net::upstream::{ApiClient, Dialer};
use crate::policy::JwtRule;
use crate::telemetry::metrics::Metrics;

/// Older keys are fetched again before use, so that a withdrawn one stops working.
const REFRESH_AFTER: Duration = Duration::from_secs(5 * 60);
/// How long cached keys stay valid while their issuer cannot be reached.
const MAX_AGE: Duration = Duration::from_secs(60 * 60);
/// The minimum time between fetches, which any client can trigger with an unknown key id.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(5);
/// How long a login waits for a refresh when the old keys would do.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_FILE: u64 = 1024 * 1024;
const MAX_KEYS: usize = 100;

pub struct JwksCache {
    dialer: Arc<Dialer>,
    fetches: IntCounterVec,
    sources: Mutex<Vec<Arc<JwksSource>>>,
}

/// The key cache shared by all rules with the same issuer and key location as `rule`.
struct JwksSource {
    rule: Arc<JwtRule>,
    state: watch::Sender<JwksState>,
}

#[derive(Default)]
struct JwksState {
    keys: Option<Arc<KeySet>>,
    fetching: bool,
    /// When the last fetch ended.
    tried: Option<Instant>,
}

pub struct KeySet {
    keys: Vec<(Jwk, DecodingKey)>,
    fetched: Instant,
}

impl JwksCache {
    pub fn new(dialer: Arc<Dialer>, metrics: &Metrics) -> prometheus::Result<Self> {
        let help = "Reads of a JWT issuer's keys.";
        Ok(Self {
            dialer,
            fetches: metrics.counters("issuer_key_fetches_total", help, &["issuer", "result"])?,
            sources: Mutex::default(),
        })
    }

    /// The keys to try on a token with this header.
    pub async fn keys(&self, rule: &Arc<JwtRule>, header: &Header) -> Result<Arc<KeySet>, Refusal> {
        let source = self.source(rule);
        let refresh = match rule.jwks_file {
            Some(_) => MIN_FETCH_INTERVAL,
            None => REFRESH_AFTER,
        };
        match source.keys() {
            Some(keys) if keys.matching(header).next().is_none() => self.refresh(&source).await,
            Some(keys) if keys.fetched.elapsed() < refresh => return Ok(keys),
            Some(_) => drop(timeout(REFRESH_TIMEOUT, self.refresh(&source)).await),
            None => self.refresh(&source).await,
        }
        let why = "the keys of the JWT's issuer cannot be fetched";
        source.keys().ok_or(Refusal::UpstreamFailed(why.into()))
    }

    fn source(&self, rule: &Arc<JwtRule>) -> Arc<JwksSource> {
        let mut sources = self.sources.lock();
        if let Some(source) = sources.iter().find(|source| source.matches(rule)) {
            return source.clone();
        }
        // Evict the caches that earlier policies left.
        sources
            .retain(|source| (source.state.borrow().tried).is_none_or(|at| at.elapsed() < MAX_AGE));
        let source = Arc::new(JwksSource {
            rule: rule.clone(),
            state: watch::Sender::default(),
        });
        sources.push(source.clone());
        source
    }

    /// Waits for the fetch that is under way, starting one if it is not too soon.
    async fn refresh(&self, source: &Arc<JwksSource>) {
        let starts_fetch = source.state.send_if_modified(|state| {
            let has_waited = |at: Instant| at.elapsed() > MIN_FETCH_INTERVAL;
            let is_due = !state.fetching && state.tried.is_none_or(has_waited);
            state.fetching |= is_due;
            is_due
        });
        if starts_fetch {
            // In a task of its own, so that a client's hang-up does not cancel it.
            let (dialer, fetches) = (self.dialer.clone(), self.fetches.clone());
            tasks::spawn("issuer keys", source.clone().update(dialer, fetches));
        }
        let mut state = source.state.subscribe();
        let _ = state.wait_for(|state| !state.fetching).await;
    }
}

impl JwksSource {
    fn matches(&self, rule: &JwtRule) -> bool {
        let own = &self.rule;
        (&own.issuer, &own.jwks_url, &own.jwks_file)
            == (&rule.issuer, &rule.jwks_url, &rule.jwks_file)
            && (&own.token_file, &own.roots) == (&rule.token_file, &rule.roots)
    }

    fn keys(&self) -> Option<Arc<KeySet>> {
        (self.state.borrow().keys.clone()).filter(|keys| keys.fetched.elapsed() < MAX_AGE)
    }

    async fn update(self: Arc<Self>, dialer: Arc<Dialer>, fetches: IntCounterVec) {
        let issuer = self.rule.issuer.as_str();
        let fetched = self.fetch(&dialer).await.inspect_err(|error| {
            let cause = text::printable(&format!("{error:#}"));
            tracing::warn!("cannot read the keys of the issuer {issuer}: {cause}");
        });
        let result = if fetched.is_ok() { "ok" } else { "error" };
        fetches.with_label_values(&[issuer, result]).inc();
        self.state.send_modify(|state| {
            state.keys = fetched.map(Arc::new).ok().or(state.keys.take());
            state.fetching = false;
            state.tried = Some(Instant::now());
        });
    }

    async fn fetch(&self, dialer: &Arc<Dialer>) -> anyhow::Result<KeySet> {
        let set = match (&self.rule.jwks_file, &self.rule.jwks_url) {
            (Some(path), _) => serde_json::from_str(&read(path).await?)
                .with_context(|| format!("{} is not JSON", path.display()))?,
            (None, Some(url)) => self.get(dialer, url).await?,
            (None, None) => self.get(dialer, &self.discover(dialer).await?).await?,
        };
        KeySet::parse(&set)
    }

    /// OpenID Connect Discovery 1.0 §4.
    async fn discover(&self, dialer: &Arc<Dialer>) -> anyhow::Result<String> {
        let issuer = &self.rule.issuer;
        let base = issuer.trim_end_matches('/');
        let url = format!("{base}/.well-known/openid-configuration");
        let document = self.get(dialer, &url).await?;
        let field = |name| document.get(name).and_then(Value::as_str);
        ensure!(field("issuer") == Some(issuer), "{url} is another issuer's");
        let keys = field("jwks_uri").with_context(|| format!("{url} has no `jwks_uri`"))?;
        ensure!(
            keys.starts_with("https://"),
            "its `jwks_uri` is not an https URL"
        );
        Ok(keys.into())
    }

    #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
    async fn get(&self, dialer: &Arc<Dialer>, url: &str) -> anyhow::Result<Value> {
        let get = async {
            let url: Uri = url.parse()?;
            let api = ApiClient::new(dialer.clone(), &url, self.rule.roots.clone())?;
            let mut request =
                (Request::get(url)).header(ACCEPT, "application/json, application/jwk-set+json");
            if let Some(path) = &self.rule.token_file {
                let bearer = format!("Bearer {}", read(path).await?.trim());
                let mut bearer = HeaderValue::try_from(bearer).context("`token_file`")?;
                bearer.set_sensitive(true);
                request = request.header(AUTHORIZATION, bearer);
            }
            let response = api.call(request.body(Bytes::new())?).await?;
            let status = response.status();
            ensure!(status.is_success(), "answered {status}");
            serde_json::from_slice(response.body()).context("the reply is not JSON")
        };
        get.await.with_context(|| url.to_owned())
    }
}

impl KeySet {
    /// Skips symmetric keys, encryption keys and unknown key types (RFC 7517 §5).
    fn parse(set: &Value) -> anyhow::Result<Self> {
        let usable = |jwk: &Value| {
            let jwk: Jwk = serde_json::from_value(jwk.clone()).ok()?;
            let key = DecodingKey::from_jwk(&jwk).ok()?;
            let key_use = &jwk.common.public_key_use;
            let signs = matches!(key_use, None | Some(PublicKeyUse::Signature));
            (signs && key.family() != AlgorithmFamily::Hmac).then_some((jwk, key))
        };
        let listed = set.get("keys").and_then(Value::as_array);
        let listed = listed.context("it is not a JWK Set: there is no list of `keys`")?;
        ensure!(listed.len() <= MAX_KEYS, "it has over {MAX_KEYS} keys");
        Ok(Self {
            keys: listed.iter().filter_map(usable).collect(),
            fetched: Instant::now(),
        })
    }

    pub fn matching<'a>(&'a self, header: &'a Header) -> impl Iterator<Item = &'a DecodingKey> {
        let is_match = |(jwk, key): &&(Jwk, DecodingKey)| {
            let ids = header.kid.as_ref().zip(jwk.common.key_id.as_ref());
            ids.is_none_or(|(wanted, id)| wanted == id)
                && key.family() == header.alg.family()
                && (jwk.common.key_algorithm).is_none_or(|only| only == header.alg.into())
        };
        self.keys.iter().filter(is_match).map(|(_, key)| key)
    }
}

async fn read(path: &Path) -> anyhow::Result<String> {
    let owned = path.to_owned();
    let read = tokio::task::spawn_blocking(move || text_file::read(&owned, MAX_FILE)).await?;
    read.with_context(|| format!("cannot read {}", path.display()))
}
