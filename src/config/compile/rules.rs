//! Compiles the `allow`, `ask` and `deny` lists.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::CompileContext;
use super::conditions::ConditionCompiler;
use super::limits::{LimitCompiler, LimitOwner};
use crate::common::spanned::{Diagnostic, List, Map, Spanned};
use crate::config::diagnostics::suggest;
use crate::config::presets::Inherited;
use crate::config::settings::{AuthSyntax, LongRuleSyntax, RuleSyntax, ServiceSyntax};
use crate::config::values;
use crate::config::warnings::risks;
use crate::policy::{
    Auth, Effect, Exception, Rule, RuleGrant, RuleKind, RuleLocation, RuleTerms, Service,
};
use crate::protocols::{BodyCondition, body_syntax};

#[derive(Default)]
pub struct RuleListCompiler {
    rules: Vec<Rule>,
    conditions: ConditionCompiler,
    limits: LimitCompiler,
}

/// What the rules of one list have in common.
struct ListDefaults<'a> {
    service: &'a Arc<Service>,
    context: &'a CompileContext<'a, 'a>,
    auth: Auth,
    kind: RuleKind,
}

impl RuleListCompiler {
    pub fn add(
        &mut self,
        service: &Arc<Service>,
        typed: &ServiceSyntax,
        preset: &Inherited,
        context: &CompileContext,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<(), Diagnostic> {
        self.conditions.service_prefix = context.kind.service_name("");
        let auth = match (&typed.auth, &service.credential) {
            (Some(auth), _) => read_auth(auth, service)?,
            (None, Some(_)) => Auth::Inject,
            (None, None) => Auth::Keep,
        };
        let lists = [
            ("allow", &preset.allow, Some(preset.name), RuleKind::Allow),
            ("deny", &preset.deny, Some(preset.name), RuleKind::Deny),
            ("allow", &typed.allow, None, RuleKind::Allow),
            ("also_allow", &typed.also_allow, None, RuleKind::Allow),
            ("ask", &typed.ask, None, RuleKind::Ask),
            ("deny", &typed.deny, None, RuleKind::Deny),
        ];
        let mut names = HashSet::new();
        for (key, list, preset, kind) in lists {
            let defaults = ListDefaults {
                context,
                service,
                auth,
                kind,
            };
            // The policy's own deny rules keep the numbers that they have in the file.
            let first = match (preset, kind) {
                (Some(_), RuleKind::Deny) => typed.deny.items.len(),
                _ => 0,
            };
            for (number, entry) in (first..).zip(&list.items) {
                let name = name(entry, &mut names)?;
                let name = name.map_or_else(|| format!("{key}[{number}]"), str::to_owned);
                let location =
                    preset.map_or(RuleLocation::Line(entry.at.line), RuleLocation::Preset);
                let expanded;
                let typed = match &entry.value {
                    RuleSyntax::Long(typed) => &**typed,
                    RuleSyntax::Short(request) => {
                        expanded = long_form(request, entry);
                        &expanded
                    }
                };
                let name = format!("{}.{name}", service.name).into();
                let rule = self.rule(typed, name, location, &defaults)?;
                if preset.is_none() {
                    risks::check_rule(&rule, entry, warnings);
                }
                let handshake_rule = self.handshake_rule(typed, &rule)?;
                self.rules.push(rule);
                self.rules.extend(handshake_rule);
            }
        }
        Ok(())
    }

    pub fn finish(mut self, services: &[Spanned<Arc<Service>>]) -> Result<Vec<Rule>, Diagnostic> {
        let names: BTreeSet<_> = services.iter().map(|service| &*service.name).collect();
        let mut watched = self.conditions.after_names.iter();
        if let Some(name) = watched.find(|name| !names.contains(name.as_str())) {
            let advice = suggest(name, names.iter().copied());
            return Err(name.error(format!("there is no such service; {advice}")));
        }
        self.rules.shrink_to_fit();
        Ok(self.rules)
    }

    fn rule(
        &mut self,
        typed: &LongRuleSyntax,
        name: Arc<str>,
        location: RuleLocation,
        defaults: &ListDefaults,
    ) -> Result<Rule, Diagnostic> {
        let mode = defaults.kind.mode();
        let mut rule = Rule {
            effect: effect(typed, defaults)?,
            unless: self.exceptions(typed)?,
            name,
            service: defaults.service.clone(),
            location,
            request: self.conditions.request(&typed.request, mode)?,
            conditions: self.conditions.of_rule(typed, mode)?,
            message: typed.message.as_ref().map(|text| text.trim().into()),
            terms: None,
            as_allow: None,
        };
        if defaults.kind != RuleKind::Allow
            && let Some(body) = rule.conditions.body()
        {
            body_syntax!(typed).check_for_ask_or_deny(body)?;
        }
        if let Effect::Ask(grant) = rule.effect {
            rule.as_allow = Some(self.with_effect(typed, &rule, Effect::Allow(grant))?.into());
        }
        if defaults.kind == RuleKind::Deny {
            if let Some(first) = typed.limits.items.first() {
                return Err(first.error("a deny rule sends nothing, so it has no `limits`"));
            }
            if let Some(name) = &typed.decide {
                return Err(name.error("a decider can only refuse, so a deny rule has no `decide`"));
            }
        }
        if !typed.limits.items.is_empty() || typed.decide.is_some() {
            rule.terms = Some(self.rule_terms(typed, &rule, defaults.context)?.into());
        }
        Ok(rule)
    }

    fn rule_terms(
        &mut self,
        typed: &LongRuleSyntax,
        rule: &Rule,
        context: &CompileContext,
    ) -> Result<RuleTerms, Diagnostic> {
        let on = match typed.name {
            Some(_) => LimitOwner::Rule(&rule.name),
            None => LimitOwner::UnnamedRule {
                service: &rule.service.name,
                request: rule.request.as_str(),
            },
        };
        let deny = Effect::Deny {
            only_websocket: false,
        };
        let mut when = self.with_effect(typed, rule, deny)?;
        when.unless = self.exceptions(typed)?;
        let limits = self.limits.compile(on, &typed.limits)?;
        let decider = typed.decide.as_ref().map(|name| context.decider(name));
        Ok(RuleTerms {
            when,
            limits,
            decider: decider.transpose()?,
        })
    }

    /// A client never reaches the push or tool call that an `ask` rule covers unless its handshake
    /// is allowed. So such a rule gets a companion `allow` rule for the handshake alone.
    fn handshake_rule(
        &mut self,
        typed: &LongRuleSyntax,
        rule: &Rule,
    ) -> Result<Option<Rule>, Diagnostic> {
        let Effect::Ask(RuleGrant { auth, .. }) = rule.effect else {
            return Ok(None);
        };
        let Some(handshake) = rule.conditions.body().and_then(BodyCondition::handshake) else {
            return Ok(None);
        };
        let grant = RuleGrant {
            auth,
            also_websocket: false,
        };
        let mut allow = self.with_effect(typed, rule, Effect::Allow(grant))?;
        allow.conditions.body = Some(handshake.into());
        Ok(Some(allow))
    }

    /// A rule with the same conditions as `rule`, compiled in the match mode of another effect.
    fn with_effect(
        &mut self,
        typed: &LongRuleSyntax,
        rule: &Rule,
        effect: Effect,
    ) -> Result<Rule, Diagnostic> {
        let mode = effect.kind().mode();
        Ok(Rule {
            name: rule.name.clone(),
            service: rule.service.clone(),
            location: rule.location,
            request: self.conditions.request(&typed.request, mode)?,
            conditions: self.conditions.of_rule(typed, mode)?,
            unless: Vec::new(),
            message: None,
            effect,
            terms: None,
            as_allow: None,
        })
    }

    fn exceptions(&mut self, typed: &LongRuleSyntax) -> Result<Vec<Exception>, Diagnostic> {
        let each = typed.unless.items.iter();
        each.map(|typed| self.conditions.exception(typed)).collect()
    }
}

fn name<'a>(
    entry: &'a RuleSyntax,
    taken: &mut HashSet<&'a str>,
) -> Result<Option<&'a str>, Diagnostic> {
    let RuleSyntax::Long(typed) = entry else {
        return Ok(None);
    };
    let read = |name: &'a String| match values::name(name) {
        Ok(name) if !name.contains('.') => (taken.insert(name).then_some(name))
            .ok_or("this service, or its preset, already has a rule of this name"),
        _ => Err("a rule's name has up to 100 letters, digits, `-` and `_`"),
    };
    typed.name.as_ref().map(|name| name.read(read)).transpose()
}

fn long_form(request: &str, entry: &Spanned<RuleSyntax>) -> LongRuleSyntax {
    LongRuleSyntax {
        name: None,
        request: Spanned {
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
        decide: None,
        websocket: None,
        auth: None,
        message: None,
        unless: List::default(),
    }
}

fn effect(typed: &LongRuleSyntax, defaults: &ListDefaults) -> Result<Effect, Diagnostic> {
    let websocket = typed.websocket == Some(true);
    let grant = || {
        let auth = typed.auth.as_ref().map(|a| read_auth(a, defaults.service));
        Ok(RuleGrant {
            auth: auth.transpose()?.unwrap_or(defaults.auth),
            also_websocket: websocket,
        })
    };
    match (defaults.kind, typed.unless.at, &typed.auth) {
        (RuleKind::Allow, Some(at), _) => {
            Err(at.error("`unless` belongs on a deny rule or an ask rule; put the exception there"))
        }
        (RuleKind::Allow, ..) => grant().map(Effect::Allow),
        (RuleKind::Ask, ..) => grant().map(Effect::Ask),
        (RuleKind::Deny, _, Some(auth)) => {
            Err(auth.error("a deny rule sends nothing, so it has no `auth`"))
        }
        (RuleKind::Deny, ..) => Ok(Effect::Deny {
            only_websocket: websocket,
        }),
    }
}

fn read_auth(auth: &Spanned<AuthSyntax>, service: &Service) -> Result<Auth, Diagnostic> {
    auth.read(|auth| match auth {
        AuthSyntax::Inject if service.credential.is_none() => {
            Err("`auth: inject` needs a `secret` on the service")
        }
        AuthSyntax::Inject => Ok(Auth::Inject),
        AuthSyntax::None => Ok(Auth::None),
        AuthSyntax::Keep => Ok(Auth::Keep),
    })
}
