//! Where and how to export: the gateway's flags, and under them OpenTelemetry's standard variables.
//!
//! The variables never turn the export on, since a shell often has them for some other program.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::{HeaderMap, Uri};
use rustls::pki_types::CertificateDer;

use super::{Signal, headers};
use crate::common::Origin;
use crate::net::tls;
use crate::net::upstream::{ApiClient, ClientIdentity};

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Stands for no limit, which a timeout of 0 asks for.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const PREFIX: &str = "OTEL_EXPORTER_OTLP_";
const SIGNALS: [Signal; 2] = [Signal::Logs, Signal::Traces];

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;
pub type ResourceAttributes = BTreeMap<String, String>;

/// What the gateway's own flags say. Each overrides the corresponding variables.
#[derive(Default)]
pub struct OtlpFlags {
    /// The user asked for the variables, so one that cannot be used is an error, not a warning.
    pub from_variables: bool,
    pub endpoint: Option<String>,
    pub headers: HeaderMap,
    pub roots: Vec<CertificateDer<'static>>,
}

pub struct OtlpCollector {
    pub(super) resource: ResourceAttributes,
    pub(super) exporters: Vec<ExporterSettings>,
}

pub(super) struct ExporterSettings {
    pub signal: Signal,
    pub url: Uri,
    pub headers: HeaderMap,
    pub roots: Vec<CertificateDer<'static>>,
    pub client: Option<ClientIdentity>,
    pub encoding: Encoding,
    pub gzip: bool,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Encoding {
    Json,
    Protobuf,
}

impl OtlpCollector {
    /// `None` if the variables turn every signal off.
    pub fn new(flags: &OtlpFlags, variables: Variables) -> anyhow::Result<Option<Self>> {
        let own = flags.endpoint.as_deref().map(|text| {
            let url = parse_url(text).ok().filter(|url| url.query().is_none());
            url.context(
                "--otlp-endpoint must be an http:// or https:// URL without a login or query",
            )
        });
        let own = own.transpose()?;
        // One collector's keys must not go to another.
        let is_foreign = own.as_ref().is_some_and(|own| {
            endpoints(variables)
                .any(|text| parse_url(&text).ok().and_then(|url| origin(&url)) != origin(own))
        });
        let none = |_: &str| -> Option<String> { None };
        let reader = VariableReader {
            variables: if is_foreign { &none } else { variables },
            is_strict: flags.from_variables,
        };
        if is_foreign {
            tracing::info!("the OTEL_* variables are ignored, since they name another collector");
        }
        // An export that a flag alone asks for is not turned off by a shell's variables.
        let is_disabled = (reader.get("OTEL_SDK_DISABLED")).filter(|_| flags.from_variables);
        if is_disabled.is_some_and(|text| text.eq_ignore_ascii_case("true")) {
            tracing::warn!("nothing is exported by OTLP, since OTEL_SDK_DISABLED is true");
            return Ok(None);
        }
        let mut exporters = Vec::new();
        for signal in SIGNALS
            .into_iter()
            .filter(|&signal| !flags.from_variables || reader.is_on(signal))
        {
            if let Some(url) = reader.url(signal, own.as_ref())? {
                exporters.push(reader.exporter(signal, url, flags)?);
            }
        }
        let resource = reader.resource();
        Ok((!exporters.is_empty()).then_some(Self {
            resource,
            exporters,
        }))
    }
}

pub fn has_endpoint_variable(variables: Variables) -> bool {
    endpoints(variables).next().is_some()
}

/// The private keys that the variables name.
pub fn client_key_files(variables: Variables) -> Vec<PathBuf> {
    let names = ["", "LOGS_", "TRACES_"].map(|signal| format!("{PREFIX}{signal}CLIENT_KEY"));
    let paths = names.iter().filter_map(|name| value(variables, name));
    paths.map(PathBuf::from).collect()
}

/// An empty variable counts as unset.
fn value(variables: Variables, name: &str) -> Option<String> {
    let text = variables(name)?.trim().to_owned();
    (!text.is_empty()).then_some(text)
}

fn endpoints(variables: Variables<'_>) -> impl Iterator<Item = String> {
    let signals = ["", "LOGS_", "TRACES_", "METRICS_"].into_iter();
    signals.filter_map(move |signal| value(variables, &format!("{PREFIX}{signal}ENDPOINT")))
}

fn parse_url(text: &str) -> anyhow::Result<Uri> {
    let url = text.parse::<Uri>().ok();
    url.filter(|url| origin(url).is_some())
        .context("expected an http:// or https:// URL without a login")
}

fn origin(url: &Uri) -> Option<Origin> {
    ApiClient::origin_of(url).ok()
}

fn signal_url(base: &Uri, signal: Signal) -> anyhow::Result<Uri> {
    let query = base.query().map(|query| format!("?{query}"));
    let (path, query) = (base.path().trim_end_matches('/'), query.unwrap_or_default());
    let mut parts = base.clone().into_parts();
    parts.path_and_query = Some(format!("{path}/v1/{}{query}", signal.name()).parse()?);
    Ok(Uri::from_parts(parts)?)
}

struct VariableReader<'a> {
    variables: Variables<'a>,
    is_strict: bool,
}

impl VariableReader<'_> {
    fn get(&self, name: &str) -> Option<String> {
        value(self.variables, name)
    }

    fn is_on(&self, signal: Signal) -> bool {
        let name = format!("OTEL_{}_EXPORTER", signal.name().to_ascii_uppercase());
        let has_otlp =
            |list: String| (list.split(',')).any(|it| it.trim().eq_ignore_ascii_case("otlp"));
        let is_on = self.get(&name).is_none_or(has_otlp);
        if !is_on {
            let signal = signal.name();
            tracing::warn!("{signal} are not exported, since {name} does not list `otlp`");
        }
        is_on
    }

    /// `None` for a signal that has no endpoint while another has one.
    fn url(&self, signal: Signal, own: Option<&Uri>) -> anyhow::Result<Option<Uri>> {
        let read = |name: String| {
            let url = self.get(&name).map(|text| parse_url(&text));
            url.transpose().context(name)
        };
        let specific = format!("{PREFIX}{}_ENDPOINT", signal.name().to_ascii_uppercase());
        let base = if let Some(own) = own {
            own.clone()
        } else if let Some(url) = read(specific)? {
            // As it is, except that no path means `/`.
            let mut parts = url.clone().into_parts();
            let query = url.query().map(|query| format!("?{query}"));
            let target = format!("{}{}", url.path(), query.unwrap_or_default());
            parts.path_and_query = Some(target.parse()?);
            return Ok(Some(Uri::from_parts(parts)?));
        } else if let Some(base) = read(format!("{PREFIX}ENDPOINT"))? {
            base
        } else if has_endpoint_variable(self.variables) {
            let signal = signal.name();
            tracing::warn!("{signal} are not exported, since only other signals have an endpoint");
            return Ok(None);
        } else {
            Uri::from_static(DEFAULT_ENDPOINT)
        };
        signal_url(&base, signal).map(Some)
    }

    /// Reads the signal's own form of a variable, or else the general one. No error has its value.
    fn read<T>(
        &self,
        signal: Signal,
        option: &str,
        parse: impl FnOnce(&str) -> anyhow::Result<T>,
    ) -> anyhow::Result<Option<T>> {
        let own = format!("{PREFIX}{}_{option}", signal.name().to_ascii_uppercase());
        let mut names = [own, format!("{PREFIX}{option}")].into_iter();
        let Some((text, name)) = names.find_map(|name| Some((self.get(&name)?, name))) else {
            return Ok(None);
        };
        match parse(&text) {
            Ok(parsed) => Ok(Some(parsed)),
            Err(why) if self.is_strict => Err(why.context(name)),
            Err(why) => {
                tracing::warn!("{name} is ignored for {}: {why:#}", signal.name());
                Ok(None)
            }
        }
    }

    fn exporter(
        &self,
        signal: Signal,
        url: Uri,
        flags: &OtlpFlags,
    ) -> anyhow::Result<ExporterSettings> {
        let list = |text: &str| headers::parse_list(text).map_err(|why| anyhow!("it {why}"));
        let mut headers = self.read(signal, "HEADERS", list)?.unwrap_or_default();
        headers.extend(flags.headers.clone());
        let certificates = |path: &str| anyhow::Ok(tls::read_certificates(Path::new(path))?);
        let roots = match flags.roots.is_empty() {
            true => (self.read(signal, "CERTIFICATE", certificates)?).unwrap_or_default(),
            false => flags.roots.clone(),
        };
        let mut chain = self.read(signal, "CLIENT_CERTIFICATE", |path| {
            certificates(path).map(|_| path.to_owned())
        })?;
        let client = self.read(signal, "CLIENT_KEY", |path| {
            let chain = chain.take().context("it needs a client certificate")?;
            Ok(ClientIdentity::read(Path::new(&chain), Path::new(path))?)
        })?;
        if chain.is_some() && self.is_strict {
            bail!("a client certificate needs {PREFIX}CLIENT_KEY");
        }
        let default_encoding = match flags.endpoint {
            Some(_) => Encoding::Json,
            None => Encoding::Protobuf,
        };
        Ok(ExporterSettings {
            signal,
            url,
            headers,
            roots,
            client,
            encoding: (self.read(signal, "PROTOCOL", encoding)?).unwrap_or(default_encoding),
            gzip: (self.read(signal, "COMPRESSION", is_gzip)?).unwrap_or(false),
            timeout: (self.read(signal, "TIMEOUT", timeout)?).unwrap_or(DEFAULT_TIMEOUT),
        })
    }

    fn resource(&self) -> ResourceAttributes {
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let own = [
            ("service.name", "keystile".to_owned()),
            ("service.version", env!("CARGO_PKG_VERSION").to_owned()),
            ("service.instance.id", uuid::Uuid::new_v4().to_string()),
            ("host.name", host),
        ];
        let mut resource = ResourceAttributes::from(own.map(|(key, text)| (key.to_owned(), text)));
        match headers::pairs(&self.get("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default()) {
            Ok(pairs) => resource.extend(pairs),
            Err(why) => tracing::warn!("OTEL_RESOURCE_ATTRIBUTES is ignored: it {why}"),
        }
        let name = self.get("OTEL_SERVICE_NAME");
        resource.extend(name.map(|name| ("service.name".to_owned(), name)));
        resource
    }
}

fn encoding(text: &str) -> anyhow::Result<Encoding> {
    match text.to_ascii_lowercase().as_str() {
        "http/json" => Ok(Encoding::Json),
        "http/protobuf" => Ok(Encoding::Protobuf),
        "grpc" => bail!(
            "gRPC is not supported; use `http/protobuf` and the collector's HTTP port, usually 4318"
        ),
        _ => bail!("expected `http/protobuf` or `http/json`"),
    }
}

fn is_gzip(text: &str) -> anyhow::Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "gzip" => Ok(true),
        "none" => Ok(false),
        _ => bail!("expected `gzip` or `none`"),
    }
}

fn timeout(text: &str) -> anyhow::Result<Duration> {
    match text.parse::<u64>() {
        Ok(0) => Ok(MAX_TIMEOUT),
        Ok(millis) => Ok(Duration::from_millis(millis).min(MAX_TIMEOUT)),
        Err(_) => bail!("expected a number of milliseconds"),
    }
}
