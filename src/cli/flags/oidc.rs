//! The flags with which operators sign in by OpenID Connect.

use std::path::PathBuf;

use anyhow::{Context, ensure};

use crate::app::admin::OidcSettings;
use crate::common::{Secret, text_file};
use crate::net::tls;

const MAX_SECRET_FILE: u64 = 64 * 1024;

#[derive(clap::Args)]
pub struct OidcFlags {
    /// Let operators sign in at this OpenID Connect issuer; --operators gives groups their rights
    #[arg(long, env = "KEYSTILE_OIDC_ISSUER", value_name = "URL")]
    #[arg(requires_all = ["oidc_client_id", "operators"])]
    oidc_issuer: Option<String>,
    /// The gateway's client id there
    #[arg(
        long,
        env = "KEYSTILE_OIDC_CLIENT_ID",
        value_name = "ID",
        requires = "oidc_issuer"
    )]
    oidc_client_id: Option<String>,
    /// File with that client's secret, if it has one
    #[arg(
        long,
        env = "KEYSTILE_OIDC_CLIENT_SECRET_FILE",
        value_name = "FILE",
        requires = "oidc_issuer"
    )]
    oidc_client_secret_file: Option<PathBuf>,
    /// The scopes to ask for; some issuers give groups only with `groups`
    #[arg(
        long,
        env = "KEYSTILE_OIDC_SCOPE",
        value_name = "SCOPES",
        default_value = "openid email profile"
    )]
    oidc_scope: String,
    /// The ID token's claim that lists groups, by name or as a JSON Pointer
    #[arg(
        long,
        env = "KEYSTILE_OIDC_GROUPS_CLAIM",
        value_name = "CLAIM",
        default_value = "groups"
    )]
    oidc_groups_claim: String,
    /// Further CA certificates to trust for the issuer
    #[arg(
        long,
        env = "KEYSTILE_OIDC_CA_FILE",
        value_name = "FILE",
        requires = "oidc_issuer"
    )]
    oidc_ca_file: Option<PathBuf>,
}

impl OidcFlags {
    pub fn settings(self) -> anyhow::Result<Option<OidcSettings>> {
        let Some((issuer, client_id)) = self.oidc_issuer.zip(self.oidc_client_id) else {
            return Ok(None);
        };
        ensure!(
            issuer.starts_with("https://"),
            "--oidc-issuer must be an https URL"
        );
        let secret =
            (self.oidc_client_secret_file).map(|path| text_file::read(&path, MAX_SECRET_FILE));
        let secret = secret.transpose().context("--oidc-client-secret-file")?;
        let roots = self.oidc_ca_file.as_deref().map(tls::read_certificates);
        Ok(Some(OidcSettings {
            issuer,
            client_id,
            client_secret: secret.map(|text| Secret::new(text.trim())),
            scope: self.oidc_scope,
            groups_claim: self.oidc_groups_claim,
            roots: (roots.transpose().context("--oidc-ca-file")?).unwrap_or_default(),
        }))
    }
}
