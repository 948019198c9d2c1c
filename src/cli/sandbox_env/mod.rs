//! The environment variables that point a sandbox's tools at the gateway.

mod proxy_url;
#[cfg(test)]
mod tests;

pub use proxy_url::ProxyUrl;

use std::path::Path;

use anyhow::{Context, ensure};

use crate::cli::output::shell_quote;
use crate::common::text::printable;
use crate::net::tls::JAVA_STORE_FILE;
use crate::policy::Placeholder;

/// curl and wget read some of these only in lower case, and other clients only in upper.
const PROXY_VARIABLES: &[&str] = &[
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "ALL_PROXY",
    "all_proxy",
    // Yarn from version 2 reads none of the above.
    "YARN_HTTPS_PROXY",
    "YARN_HTTP_PROXY",
];

/// Most of these replace the client's own roots, which is why the bundle holds the system's too.
const BUNDLE_VARIABLES: &[&str] = &[
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "HTTPLIB2_CA_CERTS",
    "CONDA_SSL_VERIFY",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NIX_SSL_CERT_FILE",
];

/// Names and values, each name once. `bundle` is the path that the sandbox sees, and `direct` the
/// hosts that it reaches without the gateway.
pub fn variables<'a>(
    proxy: &ProxyUrl,
    direct: &[&str],
    bundle: &Path,
    placeholders: impl IntoIterator<Item = &'a Placeholder>,
) -> anyhow::Result<Vec<(String, String)>> {
    ensure!(
        bundle.is_absolute(),
        "the bundle's path must be absolute, since tools read it from any folder"
    );
    let store = bundle.with_file_name(JAVA_STORE_FILE);
    let (bundle, store) =
        (bundle.to_str().zip(store.to_str())).context("the bundle's path is not valid UTF-8")?;

    let mut all = Vec::new();
    let mut set = |names: &[&str], value: &str| {
        for &name in names {
            all.push((name.to_owned(), value.to_owned()));
        }
    };
    set(PROXY_VARIABLES, &proxy.to_string());
    // Set even if empty: an inherited one would make its hosts bypass the gateway, or be unreachable.
    set(&["NO_PROXY", "no_proxy"], &direct.join(","));
    set(&["NODE_USE_ENV_PROXY"], "1");
    if proxy.login().is_some() {
        // Saves git a 407 round trip on each connection.
        set(&["GIT_HTTP_PROXY_AUTHMETHOD"], "basic");
    }
    set(BUNDLE_VARIABLES, bundle);
    set(&["JAVA_TOOL_OPTIONS"], &java_options(proxy, direct, store));

    let own = all.len();
    for placeholder in placeholders {
        for name in &placeholder.env {
            match all.iter().position(|(taken, _)| taken == name) {
                None => all.push((name.clone(), placeholder.value.clone())),
                // Services may share a variable. Any value will do, since the gateway reads none.
                Some(index) => ensure!(
                    index >= own,
                    "{} cannot hold a placeholder: it points the sandbox at the gateway",
                    printable(name)
                ),
            }
        }
    }
    Ok(all)
}

/// The JVM reads neither proxy variables nor PEM files.
fn java_options(proxy: &ProxyUrl, direct: &[&str], store: &str) -> String {
    let mut options = Vec::new();
    for scheme in ["https", "http"] {
        options.push(format!("-D{scheme}.proxyHost={}", proxy.host));
        options.push(format!("-D{scheme}.proxyPort={}", proxy.port));
        if let Some([user, password]) = proxy.login() {
            options.push(format!("-D{scheme}.proxyUser={user}"));
            options.push(format!("-D{scheme}.proxyPassword={password}"));
        }
    }
    if proxy.login().is_some() {
        // By default the JDK will not send Basic on a CONNECT.
        options.push("-Djdk.http.auth.tunneling.disabledSchemes=".into());
        // Few clients read the login from those properties. The JVM ends an agent's path at `=`.
        if !store.contains('=') {
            options.push(format!("-javaagent:{store}={}:{}", proxy.host, proxy.port));
        }
    }
    // From version 3.9, Maven ignores the proxy properties without this.
    options.push("-Daether.connector.http.useSystemProperties=true".into());
    options.push(format!(
        "-Dhttp.nonProxyHosts={}",
        direct.join("|").replace("::1", "[::1]")
    ));
    options.push(format!("-Djavax.net.ssl.trustStore={store}"));
    options.push("-Djavax.net.ssl.trustStoreType=JKS".into());
    let quoted: Vec<_> = options.into_iter().map(java_quote).collect();
    quoted.join(" ")
}

/// The JVM splits at white space outside quotes, and has no escapes.
fn java_quote(option: String) -> String {
    if option.contains(|c: char| c.is_whitespace() || c == '"' || c == '\'') {
        format!("\"{}\"", option.replace('"', r#""'"'""#))
    } else {
        option
    }
}

// Each format quotes values so that its reader gets them unchanged.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum EnvFormat {
    /// `export` lines for a POSIX shell
    Shell,
    /// A file for --env-file in Docker or Podman
    Docker,
    /// One object, from name to value
    Json,
}

impl EnvFormat {
    pub fn render(self, variables: &[(String, String)]) -> anyhow::Result<String> {
        for (name, value) in variables {
            ensure!(
                is_name(name),
                "{} is not a variable's name",
                printable(name)
            );
            // An env file has no way to quote a line break.
            ensure!(
                !value.contains(char::is_control),
                "the value of {name} would hold a control character"
            );
        }
        let pairs = variables.iter();
        Ok(match self {
            Self::Shell => pairs
                .map(|(name, value)| format!("export {name}={}\n", shell_quote(value)))
                .collect(),
            Self::Docker => (pairs.map(|(name, value)| format!("{name}={value}\n"))).collect(),
            Self::Json => format!("{:#}\n", pairs.cloned().collect::<serde_json::Value>()),
        })
    }
}

fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
