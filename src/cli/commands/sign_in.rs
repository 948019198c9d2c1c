//! `keystile sign-in`: gets an operator's token from the gateway's OpenID Connect issuer.

use std::time::Duration;

use anyhow::{Context, ensure};
use http::Method;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use crate::cli::Outcome;
use crate::cli::admin_client::{AdminClient, run_and_print};
use crate::cli::flags::AdminFlags;
use crate::cli::output::listing::field;
use crate::secrets::{CodeRequest, RedirectListener};

const TIMEOUT: Duration = Duration::from_secs(600);

/// Sign in as an operator by OpenID Connect, and print the token
///
/// Use it as `export KEYSTILE_ADMIN_TOKEN=$(keystile sign-in)`. The token lasts as long as the
/// issuer says.
#[derive(clap::Args)]
pub struct SignInArgs {
    /// Where the issuer sends the browser back to [default: http://127.0.0.1:PORT/callback, on a free port]
    #[arg(long, env = "KEYSTILE_REDIRECT_URL", value_name = "URL")]
    redirect_url: Option<String>,
    /// Only print the address to open
    #[arg(long, env = "KEYSTILE_NO_BROWSER", value_parser = clap::builder::BoolishValueParser::new())]
    no_browser: bool,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(Deserialize)]
struct Settings {
    issuer: Option<String>,
    authorization_endpoint: String,
    client_id: String,
    scope: String,
}

pub fn run(args: SignInArgs) -> anyhow::Result<Outcome> {
    let client = args.admin.client_without_token()?;
    run_and_print(async {
        let token = tokio::time::timeout(TIMEOUT, args.sign_in(&client)).await;
        token.context("nobody signed in within 10 minutes")?
    })
}

impl SignInArgs {
    async fn sign_in(&self, client: &AdminClient) -> anyhow::Result<String> {
        let settings = client.call(Method::GET, "/v1/oidc", None).await?;
        let settings = Settings::deserialize(settings)
            .ok()
            .context("the gateway has no --oidc-issuer")?;
        let listener = RedirectListener::bind(self.redirect_url.as_deref()).await?;
        let endpoint = Url::parse(&settings.authorization_endpoint)?;
        ensure!(
            endpoint.scheme() == "https",
            "the issuer's address is not an https URL"
        );
        let scope = vec![("scope", settings.scope)];
        let request = CodeRequest::new(endpoint, settings.issuer, scope)?;
        let redirect_uri = listener.url.clone();
        let url = request.url(&settings.client_id, &redirect_uri);
        eprintln!("Sign in at {url}");
        if !self.no_browser {
            let _ = open::that_detached(url.as_str());
        }

        let (code, verifier) = (request.code(&listener.receive().await?)?, request.verifier);
        let grant =
            json!({ "code": code, "code_verifier": verifier, "redirect_uri": redirect_uri });
        Ok(field(&client.post("/v1/oidc/token", grant).await?, "token") + "\n")
    }
}
