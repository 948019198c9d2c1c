//! The gateway's own AWS identity, from one profile or from the SDKs' default chain.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use aws_config::Region;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_runtime::env_config::file::EnvConfigFileKind;
use tokio::sync::Mutex;

use super::connector::SdkConnector;
use super::process;
use crate::common::Secret;
use crate::net::tls;
use crate::secrets::ambient::aws::{AwsProfiles, ProfileSource};
use crate::secrets::ambient::variable;
use crate::secrets::lease::{LeaseFields, Validity, time_until};
use crate::secrets::sigv4::AwsKeys;
use crate::secrets::source::http_client::extra_roots;
use crate::secrets::{AwsSpec, LeaseManager};

/// How often keys in a file are read. A login tool replaces them, and AWS never answers 401.
const FILE_POLL: Duration = Duration::from_secs(2);
const FILE_GRACE: Duration = Duration::from_secs(30);
const PROCESS_TTL: Duration = Duration::from_secs(600);
const MASK_AFTER_USE: Duration = Duration::from_secs(3600);

/// A refresh rewrites the SSO session's cache file, and may spend its refresh token.
static SSO_CACHE: Mutex<()> = Mutex::const_new(());

pub struct CredentialChain {
    spec: AwsSpec,
    ttl: Option<Duration>,
    /// The dummy keys that the policy gives to sandboxes.
    placeholders: Vec<String>,
    leases: Arc<LeaseManager>,
    /// The keys from which roles are assumed, so that each sandbox does not run the chain again.
    shared: Mutex<Option<(AwsKeys, Validity)>>,
    is_shared_stale: AtomicBool,
}

impl CredentialChain {
    pub fn new(
        spec: AwsSpec,
        ttl: Option<Duration>,
        placeholders: Vec<String>,
        leases: Arc<LeaseManager>,
    ) -> Self {
        Self {
            spec,
            ttl,
            placeholders,
            leases,
            shared: Mutex::default(),
            is_shared_stale: AtomicBool::new(false),
        }
    }

    /// Like `fetch`, but reuses keys until they are due. They are in no lease, so it masks them.
    pub async fn shared_keys(&self) -> anyhow::Result<(AwsKeys, Validity)> {
        let mut shared = self.shared.lock().await;
        if self.is_shared_stale.swap(false, Ordering::Relaxed) {
            *shared = None;
        }
        let is_fresh = |(_, validity): &(_, Validity)| !time_until(validity.refresh_at).is_zero();
        if let Some(fresh) = shared.clone().filter(is_fresh) {
            return Ok(fresh);
        }
        let (keys, validity) = self.fetch().await?;
        for value in LeaseFields::from(keys.clone()).values_to_mask() {
            (self.leases.masks).mask_until(&value, validity.usable_until + MASK_AFTER_USE);
        }
        Ok(shared.insert((keys, validity)).clone())
    }

    pub fn forget_shared_keys(&self) {
        self.is_shared_stale.store(true, Ordering::Relaxed);
    }

    pub async fn fetch(&self) -> anyhow::Result<(AwsKeys, Validity)> {
        let (found, is_from_process) = Box::pin(self.credentials()).await?;
        let (id, key) = (found.access_key_id(), found.secret_access_key());
        ensure!(
            !self.holds_placeholder(&found),
            "the keys are the placeholders from `keystile env`, not real ones"
        );
        ensure!(!id.is_empty() && !key.is_empty(), "a key is empty");
        let keys = AwsKeys {
            access_key_id: id.trim().into(),
            secret_access_key: Secret::new(key.trim()),
            session_token: (found.session_token().filter(|it| !it.is_empty())).map(Secret::new),
        };
        let validity = match found.expiry() {
            Some(ends) => Validity::until(ends),
            None if is_from_process => Validity::from_ttl(self.ttl.unwrap_or(PROCESS_TTL)),
            None => Validity::polled(FILE_POLL, FILE_GRACE),
        };
        Ok((keys, validity))
    }

    /// A source that is set up and fails ends the search: the next would be another identity.
    async fn credentials(&self) -> anyhow::Result<(Credentials, bool)> {
        let named = self.spec.profile.clone();
        if named.is_none()
            && let Some(found) = self.environment_keys().await
        {
            return Ok((found, false));
        }
        if named.is_none()
            && variable("AWS_ACCESS_KEY_ID").is_some_and(|id| !self.is_placeholder(&id))
        {
            require_beside("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")?;
        }
        let read = move || AwsProfiles::read(named.as_deref());
        let profiles = tokio::task::spawn_blocking(read).await??;
        let mut roots = extra_roots(&self.spec.sts)?;
        if let Some(bundle) = profiles.ca_bundle() {
            roots.extend(tls::read_certificates(&bundle)?);
        }
        let connector = SdkConnector::new(self.leases.dialer.clone(), roots);
        let region = profiles.region().unwrap_or(self.spec.region.clone());
        let config = ProviderConfig::without_region()
            .with_region(Some(Region::new(region)))
            .with_http_client(connector.clone());

        let name = profiles.selected();
        let found = self.profile_keys(&profiles, &config, &connector).await;
        if let Some(found) = found.with_context(|| format!("the AWS profile `{name}`"))? {
            let is_from_process = matches!(profiles.source(), Some((_, ProfileSource::Process(_))));
            return Ok((found, is_from_process));
        }
        ensure!(
            self.spec.profile.is_none(),
            "the AWS profile `{name}` has no credentials"
        );
        Ok((workload_keys(&config, &connector).await?, false))
    }

    /// Placeholders count as unset: a shell may have them from `keystile env`.
    async fn environment_keys(&self) -> Option<Credentials> {
        let provider = EnvironmentVariableCredentialsProvider::new();
        let found = provider.provide_credentials().await.ok();
        found.filter(|found| !self.holds_placeholder(found))
    }

    fn holds_placeholder(&self, found: &Credentials) -> bool {
        self.is_placeholder(found.access_key_id()) || self.is_placeholder(found.secret_access_key())
    }

    fn is_placeholder(&self, value: &str) -> bool {
        let plain = value.to_ascii_lowercase().replace('-', "");
        plain.starts_with("keystileplaceholder") || self.placeholders.iter().any(|it| it == value)
    }

    /// `None` if the profile names no credentials.
    async fn profile_keys(
        &self,
        profiles: &AwsProfiles,
        config: &ProviderConfig,
        connector: &SdkConnector,
    ) -> anyhow::Result<Option<Credentials>> {
        let Some((last, source)) = profiles.source() else {
            return Ok(None);
        };
        if let Some(name) = profiles.needing_mfa() {
            bail!(
                "`{name}` has `mfa_serial`, and the gateway cannot ask for a code; use a profile \
                 whose `credential_process` does"
            );
        }
        let mut provider = ProfileFileCredentialsProvider::builder();
        let (mut files, mut _sso_lock) = (profiles.files(), None);
        match source {
            ProfileSource::Process(line) => {
                let keys = process::credentials(line).await;
                let keys = keys.with_context(|| format!("the `credential_process` of `{last}`"))?;
                // `credential_source` outranks `credential_process`, so the SDK runs nothing.
                let redirect = format!("[{last}]\ncredential_source = Process\n");
                files = files.with_contents(EnvConfigFileKind::Credentials, redirect);
                provider = provider.with_custom_provider("Process", keys);
            }
            ProfileSource::Named(name) if name.eq_ignore_ascii_case("Environment") => ensure!(
                self.environment_keys().await.is_some(),
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are not set, or hold placeholders"
            ),
            ProfileSource::ConsoleLogin => bail!(
                "a session of `aws login` cannot be read; use another profile with \
                 `credential_process = aws configure export-credentials --profile {last}`"
            ),
            ProfileSource::Sso => _sso_lock = Some(SSO_CACHE.lock().await),
            _ => {}
        }
        let provider = provider.configure(config).profile_files(files.build());
        let provider = provider.profile_name(profiles.selected()).build();
        let error = match provider.provide_credentials().await {
            Ok(found) => return Ok(Some(found)),
            Err(error) => error,
        };
        // These two are about the profiles' structure, and quote only their names.
        if let CredentialsError::CredentialsNotLoaded(_)
        | CredentialsError::InvalidConfiguration(_) = error
        {
            return error.source().map_or(Ok(None), |why| Err(anyhow!("{why}")));
        }
        let call = connector.take_failure();
        let needs_login = source == ProfileSource::Sso
            && !call.as_ref().is_some_and(|call| call.was_signed)
            && causes(&error).filter_map(|it| it.downcast_ref()).any(|it| {
                use CredentialsError::{NonRecoverable, SourceExpired};
                matches!(it, NonRecoverable(_) | SourceExpired(_))
            });
        let call = call.map(|call| call.message);
        if needs_login {
            let call = call.map(|call| format!(" ({call})")).unwrap_or_default();
            bail!("the SSO session has ended{call}; run `aws sso login --profile {last}`");
        }
        Err(describe(&error, call))
    }
}

/// The SDK would pass over a source that is half set up, and take the next identity.
fn require_beside(given: &str, needed: &str) -> anyhow::Result<()> {
    ensure!(
        variable(given).is_none() || variable(needed).is_some(),
        "{given} is set, and {needed} is not"
    );
    Ok(())
}

/// The identity that a platform gives to a pod, a container or an instance.
async fn workload_keys(
    config: &ProviderConfig,
    connector: &SdkConnector,
) -> anyhow::Result<Credentials> {
    require_beside("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")?;
    let web_identity = WebIdentityTokenCredentialsProvider::builder().configure(config);
    let container = EcsCredentialsProvider::builder().configure(config);
    let instance = ImdsCredentialsProvider::builder().configure(config);
    let providers: [(_, &dyn ProvideCredentials); 3] = [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &web_identity.build()),
        ("the container's credential endpoint", &container.build()),
        ("the instance metadata service", &instance.build()),
    ];
    let call = || connector.take_failure().map(|call| call.message);
    for (name, provider) in providers {
        match provider.provide_credentials().await {
            Ok(found) => return Ok(found),
            Err(CredentialsError::CredentialsNotLoaded(_)) => {}
            Err(error) => return Err(describe(&error, call()).context(name)),
        }
    }
    let call = call().map(|call| format!(" ({call})")).unwrap_or_default();
    bail!(
        "found no AWS credentials in the variables, the profile, a web identity, a container's \
         endpoint or instance metadata{call}; run `aws configure`, or name a `profile`"
    )
}

/// Takes no text from the SDK's error, which may quote a response.
fn describe(error: &CredentialsError, failed_call: Option<String>) -> anyhow::Error {
    let unreadable = causes(error).find_map(|it| it.downcast_ref::<io::Error>());
    let is_invalid =
        |it: &CredentialsError| matches!(it, CredentialsError::InvalidConfiguration(_));
    match (failed_call, unreadable) {
        (Some(call), _) => anyhow!(call),
        (None, Some(why)) => anyhow!("cannot use its token's file: {}", why.kind()),
        _ if causes(error)
            .filter_map(|it| it.downcast_ref())
            .any(is_invalid) =>
        {
            anyhow!(
                "its URL or its token is not valid; a plain HTTP URL must be on loopback or AWS's own, \
             and a token is one line with no line break"
            )
        }
        _ => anyhow!("its source is not set up, or its reply holds no credentials"),
    }
}

fn causes(error: &CredentialsError) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(Some(error as &(dyn Error + 'static)), |&it| it.source())
}
