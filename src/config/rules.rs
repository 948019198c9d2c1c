//! Compiles the `allow`, `ask` and `deny` lists.

use std::collections::HashSet;
use std::sync::Arc;

use super::error::Fault;
use super::file::{self, LongRule, Text};
use super::service::FromPreset;
use super::yaml::{At, List, Map};
use super::{risks, values};
use crate::policy::{
    Auth, Effect, Excuse, Fields, Grant, Kind, Match, Place, RequestPattern, Rule, Service,
    ValuePattern,
};

/// `{a,b}` multiplies a pattern, so the size of the file does not bound that of the patterns.
const MAX_WEIGHT: usize = 128 << 20;

#[derive(Default)]
pub struct Rules {
    rules: Vec<Rule>,
    weight: usize,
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
        typed: &file::Service,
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
                let rule = self.compile(entry, &name, place, &setting)?;
                if preset.is_none() {
                    risks::of_rule(&rule, entry, warnings);
                }
                self.rules.push(rule);
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<Rule> {
        self.rules.shrink_to_fit();
        self.rules
    }

    fn compile(
        &mut self,
        entry: &At<file::Rule>,
        name: &str,
        place: Place,
        setting: &Setting,
    ) -> Result<Rule, Fault> {
        let expanded;
        let typed = match &entry.value {
            file::Rule::Long(typed) => &**typed,
            file::Rule::Short(request) => {
                expanded = long_form(request, entry);
                &expanded
            }
        };
        let mode = setting.kind.mode();
        let unless = typed.unless.items.iter().map(|typed| self.excuse(typed));
        Ok(Rule {
            effect: effect(typed, setting)?,
            unless: unless.collect::<Result<_, _>>()?,
            name: format!("{}.{name}", setting.service.name).into(),
            service: setting.service.clone(),
            place,
            request: self.request(&typed.request, mode)?,
            fields: self.fields(&typed.query, &typed.headers, mode)?,
            message: typed.message.as_ref().map(|text| text.trim().into()),
        })
    }

    fn excuse(&mut self, typed: &At<file::Unless>) -> Result<Excuse, Fault> {
        let fields = self.fields(&typed.query, &typed.headers, Match::Surely)?;
        let request = match &typed.request {
            Some(request) => Some(self.request(request, Match::Surely)?),
            None if fields.is_empty() => {
                let why = "this would excuse every request; give `request`, `query` or `headers`";
                return Err(typed.at.fault(why));
            }
            None => None,
        };
        Ok(Excuse { request, fields })
    }

    fn request(&mut self, text: &At<String>, mode: Match) -> Result<RequestPattern, Fault> {
        let pattern = text.read(|text| RequestPattern::parse(text, mode))?;
        text.read(|_| self.spend(pattern.weight()))?;
        Ok(pattern)
    }

    fn fields(
        &mut self,
        query: &Map<At<Text>>,
        headers: &Map<At<Text>>,
        mode: Match,
    ) -> Result<Fields, Fault> {
        let mut fields = Fields::default();
        for (name, value) in &query.0 {
            let name = name.read(|name| values::parameter(name))?.to_owned();
            fields.query.push((name, self.value(value, mode)?));
        }
        for (name, value) in &headers.0 {
            let name = name.read(|name| values::header(name))?;
            fields.headers.push((name, self.value(value, mode)?));
        }
        fields.query.shrink_to_fit();
        fields.headers.shrink_to_fit();
        Ok(fields)
    }

    fn value(&mut self, text: &At<Text>, mode: Match) -> Result<ValuePattern, Fault> {
        let pattern = text.read(|text| ValuePattern::parse(&text.0, mode))?;
        text.read(|_| self.spend(pattern.weight()))?;
        Ok(pattern)
    }

    fn spend(&mut self, weight: usize) -> Result<(), &'static str> {
        self.weight += weight;
        if self.weight > MAX_WEIGHT {
            return Err("the policy's patterns spell out more than 128 MiB; use `*` for `{a,b}`");
        }
        Ok(())
    }
}

fn name<'a>(entry: &'a file::Rule, taken: &mut HashSet<&'a str>) -> Result<Option<&'a str>, Fault> {
    let file::Rule::Long(typed) = entry else {
        return Ok(None);
    };
    let read = |name: &'a String| match values::name(name) {
        Ok(name) if !name.contains('.') => (taken.insert(name).then_some(name))
            .ok_or("this service, or its preset, already has a rule of this name"),
        _ => Err("a rule's name has up to 100 letters, digits, `-` and `_`"),
    };
    typed.name.as_ref().map(|name| name.read(read)).transpose()
}

fn long_form(request: &str, entry: &At<file::Rule>) -> LongRule {
    LongRule {
        name: None,
        request: At {
            value: request.to_owned(),
            at: entry.at,
        },
        query: Map::default(),
        headers: Map::default(),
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
            Err((auth.at).fault("a deny rule sends nothing, so it has no `auth`"))
        }
        (Kind::Deny, ..) => Ok(Effect::Deny {
            only_websocket: websocket,
        }),
    }
}

fn read_auth(auth: &At<file::Auth>, service: &Service) -> Result<Auth, Fault> {
    auth.read(|auth| match auth {
        file::Auth::Inject if service.credential.is_none() => {
            Err("`auth: inject` needs a `secret` on the service")
        }
        file::Auth::Inject => Ok(Auth::Inject),
        file::Auth::None => Ok(Auth::None),
        file::Auth::Keep => Ok(Auth::Keep),
    })
}
