//! Merges a service with the preset that it names.

use crate::common::spanned::{At, Fault, List, Position};
use crate::config::preset_catalog::{self, Preset};
use crate::config::settings::{self, Rule};
use crate::config::yaml;

/// A preset's service block, which supplies the defaults for a service of the policy.
pub struct Base {
    /// The name of the preset that the policy names.
    pub name: &'static str,
    /// The service preset that this block is, or builds on.
    pub vendor: Option<&'static str>,
    pub block: settings::Service,
    /// The service is meant to have no secret.
    pub is_keyless: bool,
    /// Take the key from the first placeholder variable that is set, as the agent itself does.
    pub takes_any_variable: bool,
    pub quiet: Vec<String>,
}

impl Base {
    pub fn of(preset: &'static Preset) -> Result<Self, Fault> {
        Ok(Self {
            vendor: Some(preset.name),
            ..Self::new(preset.name, yaml::parse(preset.yaml)?)?
        })
    }

    /// A block that names a service preset is merged with it.
    pub fn new(name: &'static str, mut block: settings::Service) -> Result<Self, Fault> {
        let mut vendor = None;
        if let Some(inner) = block.preset.take() {
            let inner = Self::of(inner.read(|name| preset_catalog::find(name))?)?;
            vendor = inner.vendor;
            block = merge(block, inner.block);
        }
        Ok(Self {
            name,
            vendor,
            block,
            is_keyless: false,
            takes_any_variable: false,
            quiet: Vec::new(),
        })
    }

    /// The environment variable in which `--preset` finds the key.
    pub fn variable(&self) -> Option<&str> {
        let placeholder = self.block.placeholder.items.first();
        let names = &placeholder.filter(|_| !self.is_keyless)?.env.items;
        let is_set = |name: &&At<String>| {
            self.takes_any_variable
                && std::env::var_os(name.as_str()).is_some_and(|value| !value.is_empty())
        };
        Some(names.iter().find(is_set).or(names.first())?)
    }
}

/// What a service inherits from its preset. Rules stay separate, since they have no policy line.
#[derive(Default)]
pub struct FromPreset {
    pub name: &'static str,
    pub allow: List<Rule>,
    pub deny: List<Rule>,
    pub gave_hosts: bool,
    /// How many entries at the end of the service's `mask_fields` come from the preset.
    pub mask_fields: usize,
    pub quiet: Vec<String>,
}

/// Fills the keys that `typed` leaves out from its preset.
pub fn apply_preset(
    typed: &mut settings::Service,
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

fn merge(own: settings::Service, mut base: settings::Service) -> settings::Service {
    base.mask_fields.items.extend(own.mask_fields.items);
    let mut allow = or(own.allow, base.allow);
    allow.items.extend(own.also_allow.items);
    base.deny.items.extend(own.deny.items);
    settings::Service {
        hosts: or(own.hosts, base.hosts),
        placeholder: or(own.placeholder, base.placeholder),
        inject: own.inject.or(base.inject),
        meter: own.meter.or(base.meter),
        auth: own.auth.or(base.auth),
        strip: merge_strip(own.strip, base.strip),
        vendor_fetch: or(own.vendor_fetch, base.vendor_fetch),
        mask_fields: base.mask_fields,
        cookies: own.cookies.or(base.cookies),
        encoded_slash: own.encoded_slash.or(base.encoded_slash),
        timeouts: own.timeouts.or(base.timeouts),
        allow,
        deny: base.deny,
        ..Default::default()
    }
}

/// Each list is replaced separately, so that overriding `headers` still strips a key in the query.
fn merge_strip(
    own: Option<At<settings::Strip>>,
    base: Option<At<settings::Strip>>,
) -> Option<At<settings::Strip>> {
    match (own, base) {
        (Some(At { value: own, at }), Some(At { value: base, .. })) => {
            let value = settings::Strip {
                headers: or(own.headers, base.headers),
                query: or(own.query, base.query),
                body: or(own.body, base.body),
            };
            Some(At { value, at })
        }
        (own, base) => own.or(base),
    }
}

fn or<T>(own: List<T>, base: List<T>) -> List<T> {
    if own.at.is_some() { own } else { base }
}
