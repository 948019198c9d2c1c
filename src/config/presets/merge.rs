//! Merges a service with the preset that it names.

use crate::common::spanned::{Diagnostic, List, Position, Spanned};
use crate::config::preset_catalog::{self, Preset};
use crate::config::settings::{RuleSyntax, ServiceSyntax, StripSyntax};
use crate::config::yaml;

/// A preset's service block, which supplies the defaults for a service of the policy.
pub struct PresetBlock {
    /// The name of the preset that the policy names.
    pub name: &'static str,
    /// The service preset that this block is, or builds on.
    pub vendor: Option<&'static str>,
    pub block: ServiceSyntax,
    /// The service is meant to have no secret.
    pub is_keyless: bool,
    /// Take the key from the first placeholder variable that is set, as the agent itself does.
    pub takes_any_variable: bool,
    pub quiet: Vec<String>,
}

impl PresetBlock {
    pub fn of(preset: &'static Preset) -> Result<Self, Diagnostic> {
        Ok(Self {
            vendor: Some(preset.name),
            ..Self::new(preset.name, yaml::parse(preset.yaml)?)?
        })
    }

    /// A block that names a service preset is merged with it.
    pub fn new(name: &'static str, mut block: ServiceSyntax) -> Result<Self, Diagnostic> {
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
        let is_set = |name: &&Spanned<String>| {
            self.takes_any_variable
                && std::env::var_os(name.as_str()).is_some_and(|value| !value.is_empty())
        };
        Some(names.iter().find(is_set).or(names.first())?)
    }
}

/// What a service inherits from its preset. Rules stay separate, since they have no policy line.
#[derive(Default)]
pub struct Inherited {
    pub name: &'static str,
    pub allow: List<RuleSyntax>,
    pub deny: List<RuleSyntax>,
    pub inherits_hosts: bool,
    /// How many entries at the end of the service's `mask_fields` come from the preset.
    pub mask_fields: usize,
    pub quiet: Vec<String>,
}

/// Fills the keys that `typed` leaves out from its preset.
pub fn apply_preset(
    typed: &mut ServiceSyntax,
    preset: Option<PresetBlock>,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Inherited, Diagnostic> {
    let (Some(name), Some(preset)) = (&typed.preset, preset) else {
        return match typed.also_allow.at {
            Some(at) => Err(at.error("`also_allow` adds to a `preset`; without one write `allow`")),
            None => Ok(Inherited::default()),
        };
    };
    let (base, at) = (preset.block, name.at);
    fn fill<T>(key: &mut Option<Spanned<T>>, base: Option<Spanned<T>>, at: Position) {
        *key = key
            .take()
            .or(base.map(|Spanned { value, .. }| Spanned { value, at }));
    }
    // Without a secret, a placeholder would reach the origin and be taken for a wrong key.
    if typed.has_secret() {
        fill(&mut typed.inject, base.inject, at);
        if typed.placeholder.at.is_none() {
            typed.placeholder = base.placeholder;
            typed.placeholder.items.iter_mut().for_each(|p| p.at = at);
        }
    } else if base.inject.is_some() && typed.auth.is_none() && !preset.is_keyless {
        let why = "this preset has no `secret`, so a sandbox's own key passes; \
                   add `secret`, or say `auth: none` or `auth: keep`";
        warnings.push(at.error(why));
    }
    fill(&mut typed.meter, base.meter, at);
    fill(&mut typed.auth, base.auth, at);
    typed.strip = merge_strip(
        typed.strip.take(),
        base.strip.map(|strip| Spanned { at, ..strip }),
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
    let inherits_hosts = typed.hosts.at.is_none();
    if inherits_hosts {
        typed.hosts = base.hosts;
        typed.hosts.items.iter_mut().for_each(|host| host.at = at);
    }
    Ok(Inherited {
        name: preset.name,
        allow: (typed.allow.at).map_or(base.allow, |_| List::default()),
        deny: base.deny,
        inherits_hosts,
        mask_fields,
        quiet: preset.quiet,
    })
}

fn merge(own: ServiceSyntax, mut base: ServiceSyntax) -> ServiceSyntax {
    base.mask_fields.items.extend(own.mask_fields.items);
    let mut allow = own_or_base(own.allow, base.allow);
    allow.items.extend(own.also_allow.items);
    base.deny.items.extend(own.deny.items);
    ServiceSyntax {
        hosts: own_or_base(own.hosts, base.hosts),
        placeholder: own_or_base(own.placeholder, base.placeholder),
        inject: own.inject.or(base.inject),
        meter: own.meter.or(base.meter),
        auth: own.auth.or(base.auth),
        strip: merge_strip(own.strip, base.strip),
        vendor_fetch: own_or_base(own.vendor_fetch, base.vendor_fetch),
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
    own: Option<Spanned<StripSyntax>>,
    base: Option<Spanned<StripSyntax>>,
) -> Option<Spanned<StripSyntax>> {
    match (own, base) {
        (Some(Spanned { value: own, at }), Some(Spanned { value: base, .. })) => {
            let value = StripSyntax {
                headers: own_or_base(own.headers, base.headers),
                query: own_or_base(own.query, base.query),
                body: own_or_base(own.body, base.body),
            };
            Some(Spanned { value, at })
        }
        (own, base) => own.or(base),
    }
}

fn own_or_base<T>(own: List<T>, base: List<T>) -> List<T> {
    if own.at.is_some() { own } else { base }
}
