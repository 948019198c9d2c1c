//! One service: its preset, hosts, credential and upstream settings.

use std::net::IpAddr;

use ipnet::IpNet;

use super::context::Context;
use super::error::{Fault, Position};
use super::file::{self, EncodedSlash, Rule};
use super::limits::On;
use super::preset::{Base, merge_strip};
use super::values;
use super::yaml::{At, List};
use crate::common::body::BODY_LIMIT;
use crate::common::limit::Measure;
use crate::common::target::{Host, Scheme, parse_authority};
use crate::net::upstream::{Settings, Timeouts};
use crate::policy::{Credential, HostPattern, Inject, Names, Placeholder, Quiet, Service, Strip};
use crate::scan::mask::FieldNames;

/// A preset's rules, which are kept apart because their lines are not the policy's.
#[derive(Default)]
pub struct FromPreset {
    pub name: &'static str,
    pub allow: List<Rule>,
    pub deny: List<Rule>,
    pub gave_hosts: bool,
    /// How many of the service's `mask_fields`, at their end, are the preset's.
    pub mask_fields: usize,
    pub quiet: Vec<String>,
}

/// Fills the keys that `typed` leaves out from its preset.
pub fn apply_preset(
    typed: &mut file::Service,
    preset: Option<Base>,
    warnings: &mut Vec<Fault>,
) -> Result<FromPreset, Fault> {
    let (Some(name), Some(preset)) = (&typed.preset, preset) else {
        return match typed.also_allow.at {
            Some(at) => Err(at.fault("`also_allow` adds to a `preset`; without one write `allow`")),
            None => Ok(FromPreset::default()),
        };
    };
    let (base, at) = (preset.block, name.at);
    fn fill<T>(key: &mut Option<At<T>>, base: Option<At<T>>, at: Position) {
        *key = key.take().or(base.map(|At { value, .. }| At { value, at }));
    }
    // Without a secret, a placeholder would reach the origin and be taken for a wrong key.
    if typed.secret.is_some() {
        fill(&mut typed.inject, base.inject, at);
        if typed.placeholder.at.is_none() {
            typed.placeholder = base.placeholder;
            typed.placeholder.items.iter_mut().for_each(|p| p.at = at);
        }
    } else if base.inject.is_some() && typed.auth.is_none() && !preset.is_keyless {
        let why = "this preset has no `secret`, so a sandbox's own key passes; \
                   add `secret`, or say `auth: none` or `auth: keep`";
        warnings.push(at.fault(why));
    }
    fill(&mut typed.meter, base.meter, at);
    fill(&mut typed.auth, base.auth, at);
    typed.strip = merge_strip(
        typed.strip.take(),
        base.strip.map(|strip| At { at, ..strip }),
    );
    if typed.vendor_fetch.at.is_none() {
        typed.vendor_fetch = base.vendor_fetch;
    }
    let mask_fields = base.mask_fields.items.len();
    typed.mask_fields.items.extend(base.mask_fields.items);
    fill(&mut typed.cookies, base.cookies, at);
    fill(&mut typed.encoded_slash, base.encoded_slash, at);
    if typed.upstream.as_ref().is_none_or(|u| u.timeouts.is_none()) {
        fill(&mut typed.timeouts, base.timeouts, at);
    }
    let gave_hosts = typed.hosts.at.is_none();
    if gave_hosts {
        typed.hosts = base.hosts;
        typed.hosts.items.iter_mut().for_each(|host| host.at = at);
    }
    Ok(FromPreset {
        name: preset.name,
        allow: (typed.allow.at).map_or(base.allow, |_| List::default()),
        deny: base.deny,
        gave_hosts,
        mask_fields,
        quiet: preset.quiet,
    })
}

pub fn compile(
    index: usize,
    name: &At<String>,
    typed: &file::Service,
    preset: &FromPreset,
    context: &mut Context,
) -> Result<Service, Fault> {
    let tunnel = is_set(&typed.tunnel);
    if tunnel {
        check_tunnel(typed)?;
    }
    if typed.hosts.at.is_none() {
        return Err(name.at.fault(match typed.preset {
            Some(_) => {
                "this preset has rules but no hosts; add `hosts:` with the ones that you use"
            }
            None => "a service needs `hosts`, or a `preset` that has them",
        }));
    }
    Ok(Service {
        index,
        name: name.read(|name| values::name(name))?.into(),
        hosts: each(&typed.hosts, |text| host(text, typed))?,
        tunnel,
        literal_slash: typed.encoded_slash.as_deref() == Some(&EncodedSlash::Literal),
        credential: credential(typed, context)?,
        strip: (typed.strip.as_deref().map(strip).transpose()?).unwrap_or_default(),
        cookies: is_set(&typed.cookies),
        placeholders: (typed.placeholder.items.iter().map(placeholder))
            .collect::<Result<_, _>>()?,
        upstream: upstream(typed, context)?,
        limits: context.counters.compile(On::Service(name), &typed.limits)?,
        meter: typed.meter.as_deref().copied(),
        vendor_fetch: vendor_fetch(typed)?,
        mask_fields: FieldNames::new(
            each(&typed.mask_fields, field_name)?,
            typed.mask_fields.items.len() - preset.mask_fields,
        ),
        max_body: (typed.max_body.as_ref()).map_or(Ok(BODY_LIMIT), |size| size.read(max_body))?,
        leak_guard: typed.leak_guard.as_deref().copied(),
        quiet: name.read(|_| preset.quiet.iter().map(|text| Quiet::parse(text)).collect())?,
    })
}

fn check_tunnel(typed: &file::Service) -> Result<(), Fault> {
    fn at<T>(key: &Option<At<T>>) -> Option<Position> {
        key.as_ref().map(|value| value.at)
    }
    let upstream = typed.upstream.as_ref();
    let keys = [
        ("preset", at(&typed.preset)),
        ("secret", at(&typed.secret)),
        ("inject", at(&typed.inject)),
        ("placeholder", typed.placeholder.at),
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
        ("ask", typed.ask.at),
        ("deny", typed.deny.at),
        ("ca_file", upstream.and_then(|u| at(&u.ca_file))),
        ("client_cert", upstream.and_then(|u| at(&u.client_cert))),
    ];
    match keys.into_iter().find_map(|(key, at)| Some((key, at?))) {
        Some((key, at)) => Err(at.fault(format!(
            "the gateway cannot see into a tunnel, so it has no `{key}`; remove it or `tunnel`"
        ))),
        None => Ok(()),
    }
}

fn host(text: &str, typed: &file::Service) -> Result<HostPattern, String> {
    let host = HostPattern::parse(text)?;
    let (secret, plain) = (typed.secret.is_some(), host.scheme == Scheme::Http);
    let why = if secret && host.names == Names::All {
        "a lone `**` cannot have a secret, which would go to any host; name the hosts"
    } else if secret && plain && !is_set(&typed.insecure_http) {
        "the secret would travel unencrypted; use HTTPS, or set `insecure_http: true`"
    } else if plain && is_set(&typed.tunnel) {
        "a tunnel has no scheme; write `HOST:PORT`"
    } else {
        return Ok(host);
    };
    Err(why.into())
}

fn credential(typed: &file::Service, context: &mut Context) -> Result<Option<Credential>, Fault> {
    let Some(name) = &typed.secret else {
        return match &typed.inject {
            Some(inject) => Err(inject.at.fault("`inject` needs a `secret` beside it")),
            None => Ok(None),
        };
    };
    let (secret, spec) = context.secret(name)?;
    let inject = typed.inject.as_ref().map(|typed| typed.read(inject));
    let inject = inject.unwrap_or(Ok(Inject::Bearer))?;
    match (spec.is_aws(), matches!(inject, Inject::Sigv4 { .. })) {
        (true, false) => Err(name.at.fault(
            "an `aws` secret signs requests; add `inject: { sigv4: { service: S, region: R } }`",
        )),
        (false, true) => Err(name
            .at
            .fault("`sigv4` needs a secret whose source is `aws`")),
        _ => Ok(Some(Credential { secret, inject })),
    }
}

fn inject(typed: &file::Inject) -> Result<Inject, &'static str> {
    Ok(match typed {
        file::Inject::Bearer => Inject::Bearer,
        file::Inject::Header(name) => Inject::Header {
            name: values::header(name)?,
            spelling: name.as_str().into(),
        },
        file::Inject::Basic(user) if user.contains(|c: char| c == ':' || c.is_control()) => {
            return Err("`basic` takes a user name alone; the secret is the password");
        }
        file::Inject::Basic(user) => Inject::Basic {
            user: user.as_str().into(),
        },
        file::Inject::Query(name) => Inject::Query {
            name: values::parameter(name)?.into(),
        },
        file::Inject::Sigv4 { service, region } => Inject::Sigv4 {
            service: aws_name(service)?.into(),
            region: aws_name(region)?.into(),
        },
        file::Inject::Path { segment: 0, .. } => return Err("segments are counted from 1"),
        file::Inject::Path { segment, prefix } => {
            let plain = |b: u8| b.is_ascii_alphanumeric() || b"-_.~:@=".contains(&b);
            if !prefix.bytes().all(plain) {
                return Err("a `prefix` may hold only letters, digits and `-_.~:@=`");
            }
            Inject::Path {
                segment: *segment,
                prefix: prefix.as_str().into(),
            }
        }
        file::Inject::Form(name) => Inject::Form {
            name: values::parameter(name)?.into(),
        },
        file::Inject::Json(pointer) => Inject::Json {
            pointer: values::pointer(pointer)?.into(),
        },
    })
}

fn aws_name(text: &str) -> Result<&str, &'static str> {
    let valid = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
    if text.is_empty() || !text.bytes().all(valid) {
        return Err("`sigv4` takes plain names, as in `{ service: s3, region: eu-west-1 }`");
    }
    Ok(text)
}

fn max_body(size: &file::Text) -> Result<usize, &'static str> {
    (usize::try_from(Measure::Upload.parse(&size.0)?).ok())
        .filter(|size| (1..=1 << 30).contains(size))
        .ok_or("expected a size from 1 byte to 1GiB")
}

/// A `meter` says that the service is a model's vendor.
fn vendor_fetch(typed: &file::Service) -> Result<Option<Vec<Names>>, Fault> {
    let hosts = each(&typed.vendor_fetch, |text| match text.contains('/') {
        true => Err("`vendor_fetch` takes host names, without scheme, port or path".into()),
        false => Names::parse(text),
    })?;
    let is_on = typed.vendor_fetch.at.is_some() || typed.meter.is_some();
    Ok(Some(hosts).filter(|hosts| is_on && !hosts.contains(&Names::All)))
}

fn field_name(text: &str) -> Result<String, &'static str> {
    if !(1..=128).contains(&text.len()) || text.starts_with('/') || text.contains('*') {
        return Err("expected a JSON key, such as `client_secret`, or `parent.key`");
    }
    Ok(text.to_owned())
}

fn strip(typed: &file::Strip) -> Result<Strip, Fault> {
    Ok(Strip {
        headers: each(&typed.headers, values::header)?,
        query: each(&typed.query, |n| values::parameter(n).map(str::to_owned))?,
        body: each(&typed.body, |n| values::parameter(n).map(str::to_owned))?,
    })
}

fn placeholder(typed: &At<file::Placeholder>) -> Result<Placeholder, Fault> {
    let env = each(&typed.env, |name| values::variable(name).map(str::to_owned))?;
    if env.is_empty() {
        return Err(typed.at.fault("a placeholder needs a variable in `env`"));
    }
    let value = match &typed.value.value {
        Some(value) if value.is_empty() || value.contains(char::is_control) => {
            return Err(value.at.fault("a placeholder's value is one line of text"));
        }
        Some(value) => value.value.clone(),
        None => "keystile-placeholder".to_owned(),
    };
    Ok(Placeholder { env, value })
}

fn upstream(typed: &file::Service, context: &mut Context) -> Result<Settings, Fault> {
    let mut settings = Settings::default();
    if let Some(upstream) = &typed.upstream {
        settings.networks = each(&upstream.networks, network)?;
        if let Some(text) = &upstream.address {
            settings.address = Some(text.read(|text| address(text))?);
        }
        settings.roots = context.roots(upstream.ca_file.as_ref())?;
        settings.client = match (&upstream.client_cert, &upstream.client_key) {
            (Some(cert), Some(key)) => Some(context.client_identity(cert, key)?),
            (Some(one), None) | (None, Some(one)) => {
                return Err(one.at.fault("give both `client_cert` and `client_key`"));
            }
            (None, None) => None,
        };
    }
    let nested = typed.upstream.as_ref().and_then(|u| u.timeouts.as_ref());
    if let (Some(_), Some(second)) = (nested, &typed.timeouts) {
        return Err(second
            .at
            .fault("`upstream` has `timeouts` too; keep only those"));
    }
    if let Some(typed) = nested.or(typed.timeouts.as_ref()) {
        let read = |text: &Option<At<String>>, default| match text {
            Some(text) => text.read(|text| values::duration(text)),
            None => Ok(default),
        };
        settings.timeouts = Timeouts {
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

pub fn network(text: &str) -> Result<IpNet, String> {
    let network = (text.parse::<IpNet>().ok())
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
        .ok_or("expected a network such as `10.20.0.0/16`, or one address")?;
    if network != network.trunc() {
        let (whole, one) = (network.trunc(), network.addr());
        return Err(format!(
            "write `{whole}` for the whole network, or `{one}` for that address alone"
        ));
    }
    Ok(network)
}

fn each<T, E: ToString>(
    list: &List<String>,
    read: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, Fault> {
    let mut values = Vec::with_capacity(list.items.len());
    for item in &list.items {
        values.push(item.read(|text| read(text))?);
    }
    Ok(values)
}

fn is_set(flag: &Option<At<bool>>) -> bool {
    flag.as_deref() == Some(&true)
}
