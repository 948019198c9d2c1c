//! The connection to one Vault server: its address, the CAs to trust and the client certificate.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use rustls::pki_types::CertificateDer;
use tokio::sync::Mutex;

use crate::common::{Host, Scheme};
use crate::net::tls;
use crate::net::upstream::{ApiClient, ClientIdentity, Dialer, UpstreamSettings};
use crate::secrets::ambient::vault::VaultAccess;
use crate::secrets::source::http_client::SourceClient;

/// How long until the certificate files are read again, since client certificates are often
/// short-lived.
const REREAD: Duration = Duration::from_secs(30);

pub struct VaultServer {
    pub access: VaultAccess,
    dialer: Arc<Dialer>,
    /// The client, and when to replace it.
    current: Mutex<Option<(Arc<SourceClient>, Instant)>>,
}

impl VaultServer {
    pub fn new(access: VaultAccess, dialer: &Arc<Dialer>) -> Self {
        Self {
            access,
            dialer: dialer.clone(),
            current: Mutex::default(),
        }
    }

    /// While the files are unusable, as halfway through a renewal, the last client stays.
    pub async fn client(&self) -> anyhow::Result<Arc<SourceClient>> {
        let url = self.access.address.as_deref();
        let url = url.context("set `vault.address` in the policy, or VAULT_ADDR")?;
        let mut current = self.current.lock().await;
        let client = match &*current {
            Some((client, until)) if Instant::now() < *until => return Ok(client.clone()),
            Some((old, _)) => (self.client_for(url).await).map_or_else(|_| old.clone(), Arc::new),
            None => Arc::new(self.client_for(url).await?),
        };
        *current = Some((client.clone(), Instant::now() + REREAD));
        Ok(client)
    }

    /// Has the next call read the files again.
    pub async fn expire(&self) {
        if let Some((_, until)) = &mut *self.current.lock().await {
            *until = Instant::now();
        }
    }

    /// A client for any node, with the same TLS settings.
    pub async fn client_for(&self, url: &str) -> anyhow::Result<SourceClient> {
        let mut origin = ApiClient::origin_of(&url.parse().context("its address is not a URL")?)?;
        let access = self.access.clone();
        let mut settings = tokio::task::spawn_blocking(move || tls_settings(&access)).await??;
        settings.address = Some((origin.host.clone(), origin.port));
        if let Some(name) = &self.access.server_name
            && origin.scheme == Scheme::Https
        {
            let invalid = |_| anyhow!("VAULT_TLS_SERVER_NAME is not a host's name");
            origin.host = Host::parse(name).map_err(invalid)?;
        }
        #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
        let api = ApiClient::with_settings(self.dialer.clone(), origin, settings);
        Ok(SourceClient::with_api(url.into(), api, &self.dialer))
    }
}

fn tls_settings(access: &VaultAccess) -> anyhow::Result<UpstreamSettings> {
    let roots = match (&access.ca_file, &access.ca_folder) {
        (Some(file), _) => tls::read_certificates(file)?,
        (None, Some(folder)) => {
            let place = || format!("VAULT_CAPATH {}", folder.display());
            let roots = certificates_under(folder).with_context(place)?;
            ensure!(!roots.is_empty(), "{} holds no certificate", place());
            roots
        }
        (None, None) => Vec::new(),
    };
    let client = match (&access.client_cert, &access.client_key) {
        (Some(cert), Some(key)) => Some(ClientIdentity::read(cert, key)?),
        (None, None) => None,
        _ => bail!("set both VAULT_CLIENT_CERT and VAULT_CLIENT_KEY"),
    };
    Ok(UpstreamSettings {
        roots,
        client,
        ..UpstreamSettings::default()
    })
}

/// Follows links to files but not to folders, and passes over files that hold no certificate.
fn certificates_under(folder: &Path) -> std::io::Result<Vec<CertificateDer<'static>>> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            found.extend(certificates_under(&entry.path())?);
        } else if entry.path().is_file() {
            found.extend(tls::read_certificates(&entry.path()).unwrap_or_default());
        }
    }
    Ok(found)
}
