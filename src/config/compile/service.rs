//! Compiles one service, except its rules: hosts, limits and upstream settings.

use super::limits::LimitOwner;
use super::{CompileContext, FileKind, connectors, credential, postgres, secrets};
use crate::common::limit::Measure;
use crate::common::spanned::{Diagnostic, Position, Spanned, Text};
use crate::common::{BODY_LIMIT, Host, Scheme, parse_authority};
use crate::config::presets::Inherited;
use crate::config::settings::{
    AuthSyntax, EncodedSlashSyntax, MaySet, PlaceholderSyntax, ServiceSyntax, StripSyntax,
};
use crate::config::values::{self, optional};
use crate::net::upstream::{UpstreamSettings, UpstreamTimeouts};
use crate::policy::{Auth, HostPattern, NamePattern, OptionalRequest, Placeholder, Service, Strip};
use crate::scan::mask::MaskedFieldNames;
use crate::secrets::SecretSpecs;

pub fn compile(
    index: usize,
    name: &Spanned<String>,
    typed: &ServiceSyntax,
    preset: &Inherited,
    context: &mut CompileContext,
) -> Result<Service, Diagnostic> {
    let tunnel = is_set(&typed.tunnel);
    if tunnel || typed.postgres.is_some() {
        check_not_http(typed)?;
    }
    if typed.hosts.at.is_none() {
        return Err(name.error(match typed.preset {
            Some(_) => {
                "this preset has rules but no hosts; add `hosts:` with the ones that you use"
            }
            None => "a service needs `hosts`, or a `preset` that has them",
        }));
    }
    let full_name = context
        .kind
        .service_name(name.read(|name| values::name(name))?);
    let optional_requests = preset.quiet.iter().map(|text| OptionalRequest::parse(text));
    Ok(Service {
        index,
        name: full_name.as_str().into(),
        team: context.kind.team(),
        line: name.at.line,
        is_enforced: typed.enforce.as_deref() != Some(&false),
        auth_without_rule: match typed.auth.as_deref() {
            Some(AuthSyntax::Keep) => Auth::Keep,
            None if !typed.has_secret() => Auth::Keep,
            _ => Auth::None,
        },
        hosts: typed.hosts.read_each(|text| host(text, typed))?,
        tunnel,
        postgres: typed.postgres.as_ref().map(postgres::access).transpose()?,
        literal_slash: typed.encoded_slash.as_deref() == Some(&EncodedSlashSyntax::Literal),
        credential: credential::compile(typed, context)?,
        strip: (typed.strip.as_deref().map(strip).transpose()?).unwrap_or_default(),
        cookies: is_set(&typed.cookies),
        placeholders: (typed.placeholder.items.iter().map(placeholder))
            .collect::<Result<_, _>>()?,
        upstream: upstream(typed, context)?,
        limits: context
            .limits
            .compile(LimitOwner::Service(&full_name), &typed.limits)?,
        meter: typed.meter.as_deref().copied(),
        vendor_fetch: vendor_fetch(typed)?,
        mask_fields: MaskedFieldNames::new(
            typed.mask_fields.read_each(field_name)?,
            typed.mask_fields.items.len() - preset.mask_fields,
        ),
        max_body: granted_max_body(typed.max_body.as_ref(), context.kind)?,
        leak_guard: typed.leak_guard.as_deref().copied(),
        optional_requests: name.read(|_| optional_requests.collect())?,
    })
}

fn granted_max_body(typed: Option<&Spanned<Text>>, kind: FileKind) -> Result<usize, Diagnostic> {
    let Some(typed) = typed else {
        return Ok(BODY_LIMIT);
    };
    match (typed.read(max_body)?, kind) {
        (size, FileKind::Team(team)) if size > BODY_LIMIT && !team.grants.may_set.contains(&MaySet::MaxBody) => Err(typed.error(
            "all teams share that memory, so the policy's `include` must give this file `may_set: [max_body]`",
        )),
        (size, _) => Ok(size),
    }
}

pub fn check_secret_hosts(service: &Service, specs: &SecretSpecs) -> Result<(), String> {
    service.injections().iter().try_for_each(|injection| {
        secrets::hosts::check_service(specs, &injection.secret, &service.hosts, &service.upstream)
    })
}

/// Refuses the keys that a tunnel or a database has no use for.
fn check_not_http(typed: &ServiceSyntax) -> Result<(), Diagnostic> {
    fn at<T>(key: &Option<Spanned<T>>) -> Option<Position> {
        key.as_ref().map(|value| value.at)
    }
    let upstream = typed.upstream.as_ref();
    let (tunnel, database) = (is_set(&typed.tunnel), at(&typed.postgres));
    let in_tunnel = |at: Option<Position>| at.filter(|_| tunnel);
    let keys = [
        ("postgres", in_tunnel(database)),
        ("preset", at(&typed.preset)),
        ("secret", in_tunnel(at(&typed.secret))),
        ("inject", at(&typed.inject)),
        ("placeholder", in_tunnel(typed.placeholder.at)),
        ("auth", at(&typed.auth)),
        ("strip", at(&typed.strip)),
        ("cookies", at(&typed.cookies)),
        ("insecure_http", at(&typed.insecure_http)),
        ("encoded_slash", at(&typed.encoded_slash)),
        ("meter", at(&typed.meter)),
        ("vendor_fetch", typed.vendor_fetch.at),
        ("mask_fields", typed.mask_fields.at),
        ("max_body", at(&typed.max_body)),
        ("leak_guard", at(&typed.leak_guard)),
        ("allow", typed.allow.at),
        ("also_allow", typed.also_allow.at.filter(|_| !tunnel)),
        ("ask", typed.ask.at),
        ("enforce", at(&typed.enforce)),
        ("deny", typed.deny.at),
        ("ca_file", in_tunnel(upstream.and_then(|u| at(&u.ca_file)))),
        (
            "client_cert",
            in_tunnel(upstream.and_then(|u| at(&u.client_cert))),
        ),
    ];
    match keys.into_iter().find_map(|(key, at)| Some((key, at?))) {
        Some((key, at)) if !tunnel => Err(at.error(format!(
            "`{key}` is for HTTP, so a `postgres` service has none; the database's grants decide \
             what a statement may do"
        ))),
        Some((key, at)) => Err(at.error(format!(
            "the gateway cannot see into a tunnel, so it has no `{key}`; remove it or `tunnel`"
        ))),
        None => Ok(()),
    }
}

fn host(text: &str, typed: &ServiceSyntax) -> Result<HostPattern, String> {
    let host = HostPattern::parse(text)?;
    let (secret, plain) = (typed.has_secret(), host.scheme == Scheme::Http);
    let why = if secret && host.names == NamePattern::All {
        "a lone `**` cannot have a secret, which would go to any host; name the hosts"
    } else if typed.postgres.is_some() {
        return postgres::host(text, host);
    } else if secret && plain && !is_set(&typed.insecure_http) {
        "the secret would travel unencrypted; use HTTPS, or set `insecure_http: true`"
    } else if plain && is_set(&typed.tunnel) {
        "a tunnel has no scheme; write `HOST:PORT`"
    } else {
        return Ok(host);
    };
    Err(why.into())
}

fn max_body(size: &Text) -> Result<usize, &'static str> {
    (usize::try_from(Measure::Upload.parse(&size.0)?).ok())
        .filter(|size| (1..=1 << 30).contains(size))
        .ok_or("expected a size from 1 byte to 1GiB")
}

/// A `meter` marks the service as a model vendor, which turns this restriction on.
fn vendor_fetch(typed: &ServiceSyntax) -> Result<Option<Vec<NamePattern>>, Diagnostic> {
    let pattern = |text: &str| match text.contains('/') {
        true => Err("`vendor_fetch` takes host names, without scheme, port or path".into()),
        false => NamePattern::parse(text),
    };
    let hosts = typed.vendor_fetch.read_each(pattern)?;
    let is_on = typed.vendor_fetch.at.is_some() || typed.meter.is_some();
    Ok(Some(hosts).filter(|hosts| is_on && !hosts.contains(&NamePattern::All)))
}

fn field_name(text: &str) -> Result<String, &'static str> {
    if !(1..=128).contains(&text.len()) || text.starts_with('/') || text.contains('*') {
        return Err("expected a JSON key, such as `client_secret`, or `parent.key`");
    }
    Ok(text.to_owned())
}

fn strip(typed: &StripSyntax) -> Result<Strip, Diagnostic> {
    let parameter = |name: &str| values::parameter(name).map(str::to_owned);
    Ok(Strip {
        headers: typed.headers.read_each(values::header)?,
        query: typed.query.read_each(parameter)?,
        body: typed.body.read_each(parameter)?,
    })
}

fn placeholder(typed: &Spanned<PlaceholderSyntax>) -> Result<Placeholder, Diagnostic> {
    let env = (typed.env).read_each(|name| values::variable(name).map(str::to_owned))?;
    if env.is_empty() {
        return Err(typed.error("a placeholder needs a variable in `env`"));
    }
    let value = match &typed.value.value {
        Some(value) if value.is_empty() || value.contains(char::is_control) => {
            return Err(value.error("a placeholder's value is one line of text"));
        }
        Some(value) => value.value.clone(),
        None => "keystile-placeholder".to_owned(),
    };
    Ok(Placeholder { env, value })
}

fn upstream(
    typed: &ServiceSyntax,
    context: &mut CompileContext,
) -> Result<UpstreamSettings, Diagnostic> {
    let mut settings = UpstreamSettings::default();
    if typed.postgres.is_some() {
        settings.timeouts.idle = postgres::IDLE_TIMEOUT;
    }
    if let Some(upstream) = &typed.upstream {
        settings.networks = upstream.networks.read_each(values::network)?;
        settings.address = optional(&upstream.address, address)?;
        settings.via = (upstream
            .via
            .as_ref()
            .map(|name| connectors::via(upstream, name, context)))
        .transpose()?;
        settings.roots = context.files.roots(upstream.ca_file.as_ref())?;
        settings.client = match (&upstream.client_cert, &upstream.client_key) {
            (Some(cert), Some(key)) => Some(context.files.client_identity(cert, key)?),
            (Some(one), None) | (None, Some(one)) => {
                return Err(one.error("give both `client_cert` and `client_key`"));
            }
            (None, None) => None,
        };
    }
    let nested = typed.upstream.as_ref().and_then(|u| u.timeouts.as_ref());
    if let (Some(_), Some(second)) = (nested, &typed.timeouts) {
        return Err(second.error("`upstream` has `timeouts` too; keep only those"));
    }
    if let Some(typed) = nested.or(typed.timeouts.as_ref()) {
        let read = |text, default| optional(text, values::duration).map(|d| d.unwrap_or(default));
        settings.timeouts = UpstreamTimeouts {
            connect: read(&typed.connect, settings.timeouts.connect)?,
            response: read(&typed.response, settings.timeouts.response)?,
            idle: read(&typed.idle, settings.timeouts.idle)?,
        };
    }
    Ok(settings)
}

fn address(text: &str) -> Result<(Host, u16), &'static str> {
    match parse_authority(text) {
        Ok((host, Some(port))) => Ok((host, port)),
        _ => Err("expected `HOST:PORT`, such as `10.0.0.7:8443`"),
    }
}

fn is_set(flag: &Option<Spanned<bool>>) -> bool {
    flag.as_deref() == Some(&true)
}
