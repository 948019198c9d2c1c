//! Flags for signing, rotating and exporting the audit log.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use http::HeaderMap;

use crate::app;
use crate::common::{text, text_file};
use crate::net::tls;
use crate::telemetry::audit::Rotation;
use crate::telemetry::otlp;

const MAX_FILE: u64 = 1024 * 1024;
const HEADERS_VARIABLE: &str = "KEYSTILE_OTLP_HEADERS";

#[derive(clap::Args)]
pub struct AuditFlags {
    /// Ed25519 key, in PEM, that signs the audit log [default: one made in the state folder]
    #[arg(long, env = "KEYSTILE_AUDIT_KEY", value_name = "FILE")]
    audit_key: Option<PathBuf>,
    /// This gateway's name in each audit record, such as its pod's
    #[arg(long, env = "KEYSTILE_GATEWAY_NAME", value_name = "NAME", value_parser = gateway_name)]
    gateway_name: Option<String>,
    /// Rotate the audit log at this size; 0 for never
    #[arg(long, env = "KEYSTILE_AUDIT_MAX_SIZE", value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    audit_max_size: u64,
    /// Delete all but this many rotated audit logs [default: delete none]
    #[arg(long, env = "KEYSTILE_AUDIT_KEEP", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    audit_keep: Option<u32>,
    /// Also send records and spans to the OTLP/HTTP collector that the OTEL_* variables describe
    #[arg(long, env = "KEYSTILE_OTLP", value_parser = clap::builder::BoolishValueParser::new())]
    otlp: bool,
    /// Also send records and spans to this OTLP/HTTP collector, such as http://localhost:4318
    #[arg(long, env = "KEYSTILE_OTLP_ENDPOINT", value_name = "URL")]
    #[arg(hide_env_values = true)]
    otlp_endpoint: Option<String>,
    /// Headers for the collector, a `Name: value` a line; or set KEYSTILE_OTLP_HEADERS
    #[arg(long, env = "KEYSTILE_OTLP_HEADERS_FILE", value_name = "FILE")]
    otlp_headers_file: Option<PathBuf>,
    /// Further CA certificates to trust for the collector
    #[arg(long, env = "KEYSTILE_OTLP_CA_FILE", value_name = "FILE")]
    otlp_ca_file: Option<PathBuf>,
}

impl AuditFlags {
    pub fn apply(&self, options: &mut app::AppOptions) -> anyhow::Result<()> {
        options.audit_key = self.audit_key.clone();
        options.gateway_name = self.gateway_name.clone();
        options.audit_rotation = Rotation {
            max_size: Some(self.audit_max_size).filter(|&size| size > 0),
            keep: self.audit_keep.map(|keep| keep as usize),
        };
        options.otlp = self.collector()?;
        Ok(())
    }

    pub fn private_files(&self) -> Vec<Option<PathBuf>> {
        let mut files = vec![self.audit_key.clone(), self.otlp_headers_file.clone()];
        if self.exports() {
            files.extend(otlp::client_key_files(&variable).into_iter().map(Some));
        }
        files
    }

    fn exports(&self) -> bool {
        self.otlp || self.otlp_endpoint.is_some()
    }

    fn collector(&self) -> anyhow::Result<Option<otlp::OtlpCollector>> {
        if !self.exports() {
            ensure!(
                self.otlp_headers_file.is_none() && self.otlp_ca_file.is_none(),
                "--otlp-headers-file and --otlp-ca-file need --otlp-endpoint or --otlp"
            );
            if otlp::has_endpoint_variable(&variable) {
                tracing::info!(
                    "the OTEL_* variables name a collector; pass --otlp to send it the audit log"
                );
            }
            return Ok(None);
        }
        let roots = self.otlp_ca_file.as_deref().map(tls::read_certificates);
        let flags = otlp::OtlpFlags {
            from_variables: self.otlp,
            endpoint: self.otlp_endpoint.clone(),
            headers: self.headers().context("the collector's headers")?,
            roots: (roots.transpose().context("--otlp-ca-file")?).unwrap_or_default(),
        };
        otlp::OtlpCollector::new(&flags, &variable)
    }

    fn headers(&self) -> anyhow::Result<HeaderMap> {
        let lines = match &self.otlp_headers_file {
            Some(path) => text_file::read(path, MAX_FILE).context(path.display().to_string())?,
            None => variable(HEADERS_VARIABLE).unwrap_or_default(),
        };
        otlp::parse_headers(&lines).map_err(anyhow::Error::msg)
    }
}

fn gateway_name(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=253).contains(&text.len()) && text::printable(text) == text;
    (is_valid.then(|| text.to_owned())).ok_or("expected 1 to 253 bytes of printable text")
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn size(text: &str) -> Result<u64, &'static str> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let scale: Option<u64> = match unit.trim() {
        "" | "B" => Some(1),
        "kB" | "KB" => Some(1_000),
        "MB" => Some(1_000_000),
        "GB" => Some(1_000_000_000),
        "K" | "KiB" => Some(1 << 10),
        "M" | "MiB" => Some(1 << 20),
        "G" | "GiB" => Some(1 << 30),
        _ => None,
    };
    (text.strip_suffix(unit))
        .and_then(|digits| digits.parse::<u64>().ok()?.checked_mul(scale?))
        .filter(|&size| size == 0 || size >= 4096)
        .ok_or("expected 0, or a size of 4KiB or more such as 100MiB")
}
