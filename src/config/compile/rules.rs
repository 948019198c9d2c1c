//! Compiles the `allow`, `ask` and `deny` lists.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::conditions::Conditions;
use super::limits::{Counters, On};
use crate::common::spanned::{At, Fault, List, Map};
use crate::config::diagnostics::suggest;
use crate::config::presets::FromPreset;
use crate::config::settings::{self, LongRule};
use crate::config::values;
use crate::config::warnings::risks;
use crate::policy::{Auth, Effect, Excuse, Grant, Kind, Limited, Place, Rule, Service};
use crate::protocols::{BodyCondition, body_syntax};

#[derive(Default)]
pub struct Rules {
    rules: Vec<Rule>,
    conditions: Conditions,
    counters: Counters,
}

/// What the rules of one list have in common.
struct Setting<'a> {
    service: &'a Arc<Service>,
    auth: Auth,
    kind: Kind,
}

impl Rules {
    pub fn add(
        &mut self,
        service: &Arc<Service>,
        typed: &settings::Service,
        preset: &FromPreset,
        warnings: &mut Vec<Fault>,
    ) -> Result<(), Fault> {
        let auth = match (&typed.auth, &service.credential) {
            (Some(auth), _) => read_auth(auth, service)?,
            (None, Some(_)) => Auth::Inject,
            (None, None) => Auth::Keep,
        };
        let lists = [
            ("allow", &preset.allow, Some(preset.name), Kind::Allow),
            ("deny", &preset.deny, Some(preset.name), Kind::Deny),
            ("allow", &typed.allow, None, Kind::Allow),
            ("also_allow", &typed.also_allow, None, Kind::Allow),
            ("ask", &typed.ask, None, Kind::Ask),
            ("deny", &typed.deny, None, Kind::Deny),
        ];
        let mut names = HashSet::new();
        for (key, list, preset, kind) in lists {
            let setting = Setting {
                service,
                auth,
                kind,
            };
            // The policy's own deny rules keep the numbers that they have in the file.
            let first = match (preset, kind) {
                (Some(_), Kind::Deny) => typed.deny.items.len(),
                _ => 0,
            };
            for (number, entry) in (first..).zip(&list.items) {
                let name = name(entry, &mut names)?;
                let name = name.map_or_else(|| format!("{key}[{number}]"), str::to_owned);
                let place = preset.map_or(Place::Line(entry.at.line), Place::Preset);
                let expanded;
                let typed = match &entry.value {
                    settings::Rule::Long(typed) => &**typed,
                    settings::Rule::Short(request) => {
                        expanded = long_form(request, entry);
                        &expanded
                    }
                };
                let name = format!("{}.{name}", service.name).into();
                let rule = self.rule(typed, name, place, &setting)?;
                if preset.is_none() {
                    risks::of_rule(&rule, entry, warnings);
                }
                let preliminaries = self.preliminaries(typed, &rule)?;
                self.rules.push(rule);
                self.rules.extend(preliminaries);
            }
        }
        Ok(())
    }

    pub fn finish(mut self, services: &[At<Arc<Service>>]) -> Result<Vec<Rule>, Fault> {
        let names: BTreeSet<_> = services.iter().map(|service| &*service.name).collect();
        let mut watched = self.conditions.watched.iter();
        if let Some(name) = watched.find(|name| !names.contains(name.as_str())) {
            let advice = suggest(name, names.iter().copied());
            return Err(name.fault(format!("there is no such service; {advice}")));
        }
        self.rules.shrink_to_fit();
        Ok(self.rules)
    }

    fn rule(
        &mut self,
        typed: &LongRule,
        name: Arc<str>,
        place: Place,
        setting: &Setting,
    ) -> Result<Rule, Fault> {
        let mut rule = Rule {
            effect: effect(typed, setting)?,
            unless: self.excuses(typed)?,
            name,
            service: setting.service.clone(),
            place,
            request: self
                .conditions
                .request(&typed.request, setting.kind.mode())?,
            fields: self.conditions.of_rule(typed, setting.kind.mode())?,
            message: typed.message.as_ref().map(|text| text.trim().into()),
            limited: None,
            plain: None,
        };
        if let Some(body) = rule.fields.body().filter(|_| setting.kind != Kind::Allow) {
            body_syntax!(typed).check_for_ask_or_deny(body)?;
        }
        if let Effect::Ask(grant) = rule.effect {
            rule.plain = Some(self.twin(typed, &rule, Effect::Allow(grant))?.into());
        }
        if let Some(first) = typed.limits.items.first() {
            if setting.kind == Kind::Deny {
                return Err(first.fault("a deny rule sends nothing, so it has no `limits`"));
            }
            rule.limited = Some(self.limited(typed, &rule)?.into());
        }
        Ok(rule)
    }

    fn limited(&mut self, typed: &LongRule, rule: &Rule) -> Result<Limited, Fault> {
        let on = match typed.name {
            Some(_) => On::Rule(&rule.name),
            None => On::UnnamedRule {
                service: &rule.service.name,
                request: rule.request.as_str(),
            },
        };
        let mut when = self.twin(
            typed,
            rule,
            Effect::Deny {
                only_websocket: false,
            },
        )?;
        when.unless = self.excuses(typed)?;
        let limits = self.counters.compile(on, &typed.limits)?;
        Ok(Limited { when, limits })
    }

    /// A client never reaches the push or tool call that an `ask` rule covers unless its handshake
    /// is allowed. So such a rule gets a companion `allow` rule for the handshake alone.
    fn preliminaries(&mut self, typed: &LongRule, rule: &Rule) -> Result<Option<Rule>, Fault> {
        let Effect::Ask(Grant { auth, .. }) = rule.effect else {
            return Ok(None);
        };
        let Some(handshake) = rule.fields.body().and_then(BodyCondition::handshake) else {
            return Ok(None);
        };
        let grant = Grant {
            auth,
            also_websocket: false,
        };
        let mut allow = self.twin(typed, rule, Effect::Allow(grant))?;
        allow.fields.content = Some(handshake.into());
        Ok(Some(allow))
    }

    /// A rule with the same conditions as `rule`, compiled in the match mode of another effect.
    fn twin(&mut self, typed: &LongRule, rule: &Rule, effect: Effect) -> Result<Rule, Fault> {
        let mode = effect.kind().mode();
        Ok(Rule {
            name: rule.name.clone(),
            service: rule.service.clone(),
            place: rule.place,
            request: self.conditions.request(&typed.request, mode)?,
            fields: self.conditions.of_rule(typed, mode)?,
            unless: Vec::new(),
            message: None,
            effect,
            limited: None,
            plain: None,
        })
    }

    fn excuses(&mut self, typed: &LongRule) -> Result<Vec<Excuse>, Fault> {
        let each = typed.unless.items.iter();
        each.map(|typed| self.conditions.excuse(typed)).collect()
    }
}

fn name<'a>(
    entry: &'a settings::Rule,
    taken: &mut HashSet<&'a str>,
) -> Result<Option<&'a str>, Fault> {
    let settings::Rule::Long(typed) = entry else {
        return Ok(None);
    };
    let read = |name: &'a String| match values::name(name) {
        Ok(name) if !name.contains('.') => (taken.insert(name).then_some(name))
            .ok_or("this service, or its preset, already has a rule of this name"),
        _ => Err("a rule's name has up to 100 letters, digits, `-` and `_`"),
    };
    typed.name.as_ref().map(|name| name.read(read)).transpose()
}

fn long_form(request: &str, entry: &At<settings::Rule>) -> LongRule {
    LongRule {
        name: None,
        request: At {
            value: request.to_owned(),
            at: entry.at,
        },
        query: Map::default(),
        headers: Map::default(),
        after: List::default(),
        json: None,
        form: None,
        git: None,
        mcp: None,
        graphql: None,
        limits: List::default(),
        websocket: None,
        auth: None,
        message: None,
        unless: List::default(),
    }
}

fn effect(typed: &LongRule, setting: &Setting) -> Result<Effect, Fault> {
    let websocket = typed.websocket == Some(true);
    let grant = || {
        let auth = typed.auth.as_ref().map(|a| read_auth(a, setting.service));
        Ok(Grant {
            auth: auth.transpose()?.unwrap_or(setting.auth),
            also_websocket: websocket,
        })
    };
    match (setting.kind, typed.unless.at, &typed.auth) {
        (Kind::Allow, Some(at), _) => {
            Err(at.fault("`unless` belongs on a deny rule or an ask rule; put the exception there"))
        }
        (Kind::Allow, ..) => grant().map(Effect::Allow),
        (Kind::Ask, ..) => grant().map(Effect::Ask),
        (Kind::Deny, _, Some(auth)) => {
            Err(auth.fault("a deny rule sends nothing, so it has no `auth`"))
        }
        (Kind::Deny, ..) => Ok(Effect::Deny {
            only_websocket: websocket,
        }),
    }
}

fn read_auth(auth: &At<settings::Auth>, service: &Service) -> Result<Auth, Fault> {
    auth.read(|auth| match auth {
        settings::Auth::Inject if service.credential.is_none() => {
            Err("`auth: inject` needs a `secret` on the service")
        }
        settings::Auth::Inject => Ok(Auth::Inject),
        settings::Auth::None => Ok(Auth::None),
        settings::Auth::Keep => Ok(Auth::Keep),
    })
}
