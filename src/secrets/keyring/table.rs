//! Builds the entries of a policy's secrets, reusing those that a reload leaves unchanged.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::entry::SecretEntry;
use crate::policy::{BasicAuth, Inject, Injection, Policy};
use crate::scan::mask::LivePatterns;
use crate::secrets::lease::{
    ActiveSecrets, Dependency, FieldUse, LeaseManager, MaskSet, RefreshConfig, SecretSource,
    SlotSummary, SourceDependencies, VAULT_TOKEN,
};
use crate::secrets::source::{self, LocalSources, VaultSession};
use crate::secrets::{SecretName, SecretSpec, SecretSpecs, SourceSpec, resolve};

pub struct SecretTable {
    pub leases: Arc<LeaseManager>,
    pub entries: HashMap<SecretName, Arc<SecretEntry>>,
    pub vault: Option<Arc<VaultSession>>,
}

impl SecretTable {
    pub fn new(
        leases: &Arc<LeaseManager>,
        specs: &SecretSpecs,
        policy: &Policy,
        old: Option<&Self>,
    ) -> Self {
        let injections = || policy.services().iter().flat_map(|s| s.injections());
        let mut builder = SecretTableBuilder {
            specs,
            injected: fields_named(specs, injections().map(|it| &*it.secret)),
            logins: injections()
                .filter_map(|it| login_fields(specs, it))
                .collect(),
            key_ids: fields_named(specs, specs.secrets.values().filter_map(access_key_id)),
            local: &LocalSources::new(specs, policy),
            old,
            reused: HashSet::new(),
            table: Self {
                leases: leases.clone(),
                entries: HashMap::new(),
                vault: None,
            },
        };
        for name in specs.secrets.keys() {
            builder.add(name);
        }
        let table = builder.table;
        for injection in injections() {
            let (before, after) = match &injection.inject {
                Inject::Basic(BasicAuth::User(user)) => (format!("{user}:"), String::new()),
                Inject::Basic(BasicAuth::Password(text)) => (String::new(), format!(":{text}")),
                _ => continue,
            };
            if let Some((entry, _)) = table.find(&injection.secret) {
                entry.config.masks.add_affixes(&before, &after);
            }
        }
        table
    }

    /// The entry that `NAME` or `NAME.FIELD` refers to, and the field.
    pub fn find<'a>(&self, reference: &'a str) -> Option<(&SecretEntry, Option<&'a str>)> {
        resolve(reference, |name| self.entries.get(name).map(|it| &**it))
    }

    pub fn masks<'a>(&self, names: impl Iterator<Item = &'a SecretName>) -> Option<LivePatterns> {
        let entries = names.filter_map(|name| self.find(name));
        let mut sets: Vec<_> = entries.map(|(entry, _)| &*entry.config.masks).collect();
        sets.dedup_by(|one, other| std::ptr::eq(*one, *other));
        MaskSet::union(&sets)
    }
}

impl ActiveSecrets for SecretTable {
    fn source(&self, name: &str) -> Option<&dyn SecretSource> {
        match name {
            VAULT_TOKEN => Some(&*self.vault.as_ref()?.login.source),
            _ => Some(&*self.entries.get(name)?.config.source),
        }
    }

    fn summaries(&self) -> Vec<(&str, SlotSummary)> {
        let entries = self.entries.iter();
        Vec::from_iter(entries.map(|(name, entry)| (&**name, entry.summary())))
    }
}

/// For each entry, the fields that some references name. `None` is the entry as a whole.
type NamedFields<'a> = HashMap<&'a str, HashSet<Option<&'a str>>>;

fn fields_named<'a>(
    specs: &'a SecretSpecs,
    references: impl Iterator<Item = &'a str>,
) -> NamedFields<'a> {
    let mut named = NamedFields::new();
    for (name, _, field) in references.filter_map(|reference| specs.resolve(reference)) {
        named.entry(name).or_default().insert(field);
    }
    named
}

/// For a Basic login that takes both parts from one secret: its name, and the two fields.
fn login_fields<'a>(
    specs: &'a SecretSpecs,
    injection: &'a Injection,
) -> Option<(&'a str, (&'a str, &'a str))> {
    let Inject::Basic(BasicAuth::UserField(user)) = &injection.inject else {
        return None;
    };
    let (name, _, password) = specs.resolve(&injection.secret)?;
    Some((&**name, (&**user, password?)))
}

fn access_key_id(spec: &SecretSpec) -> Option<&str> {
    match &spec.source {
        SourceSpec::Aws(aws) => Some(&aws.keys.as_ref()?.access_key_id),
        _ => None,
    }
}

struct SecretTableBuilder<'a> {
    specs: &'a SecretSpecs,
    injected: NamedFields<'a>,
    /// What `aws` secrets use as an access key id.
    key_ids: NamedFields<'a>,
    logins: Vec<(&'a str, (&'a str, &'a str))>,
    local: &'a LocalSources,
    old: Option<&'a SecretTable>,
    /// The entries that carry over from `old`.
    reused: HashSet<SecretName>,
    table: SecretTable,
}

impl SecretTableBuilder<'_> {
    /// Adds a secret after the secrets that it depends on.
    fn add(&mut self, name: &SecretName) {
        let spec = self.specs.secrets.get(name);
        let Some(spec) = spec.filter(|_| !self.table.entries.contains_key(name)) else {
            return;
        };
        spec.needs.iter().for_each(|need| self.add(need));
        let injected = self.injected.contains_key(&**name);
        let field_use = self.field_use(name, spec);
        let old = self.old.and_then(|old| old.entries.get(name));
        let unchanged = |old: &&Arc<SecretEntry>| {
            old.spec == *spec
                && old.config.is_injected == injected
                && old.config.field_use == field_use
                && (old.config.is_login_token
                    || !self.local.is_login_token(name)
                    || !matches!(spec.source, SourceSpec::File(_)))
                && spec.needs.iter().all(|need| self.reused.contains(need))
                && (!matches!(spec.source, SourceSpec::Vault(_)) || self.reusable_vault().is_some())
        };
        let entry = match old.filter(unchanged) {
            Some(old) => {
                if matches!(spec.source, SourceSpec::Vault(_)) {
                    self.vault();
                }
                self.reused.insert(name.clone());
                old.clone()
            }
            None => Arc::new(self.entry(name, spec, injected, old.map(|old| &**old))),
        };
        self.table.entries.insert(name.clone(), entry);
    }

    fn entry(
        &mut self,
        name: &SecretName,
        spec: &SecretSpec,
        injected: bool,
        replaced: Option<&SecretEntry>,
    ) -> SecretEntry {
        let leases = self.table.leases.clone();
        let needs = self.needs(spec.needs.iter());
        let local = self.local;
        let config = Arc::new(RefreshConfig {
            is_login_token: local.is_login_token(name),
            name: name.clone(),
            source: source::build_source(name, spec, &needs, local, &leases, || self.vault()),
            needs,
            field_use: self.field_use(name, spec),
            ttl: spec.ttl,
            is_injected: injected,
            // The replaced secret's values may still be valid, so they stay masked.
            masks: replaced.map_or_else(Arc::default, |old| old.config.masks.clone()),
            leases: leases.clone(),
            tasks: leases.refresh_tasks.clone(),
        });
        let parents = (spec.needs.iter()).filter_map(|need| self.table.entries.get(need));
        let inherited = parents.flat_map(|parent| &parent.supplied);
        let own = (spec.source == SourceSpec::Supplied).then_some(name);
        SecretEntry::new(spec, inherited.chain(own).cloned().collect(), config)
    }

    /// A user name and an access key id appear in ordinary responses, so they are not masked,
    /// unless a service sends one as its secret.
    fn field_use(&self, name: &str, spec: &SecretSpec) -> FieldUse {
        let has = |named: &NamedFields, field: Option<&str>| {
            (named.get(name)).is_some_and(|fields| fields.iter().any(|it| *it == field))
        };
        let unnamed = (spec.fields.iter()).filter(|field| !has(&self.injected, Some(field)));
        let is_public = |field: &&String| *field == "username" || has(&self.key_ids, Some(field));
        let logins = self.logins.iter().filter(|(entry, _)| *entry == name);
        FieldUse {
            logins: (logins.map(|&(_, (user, password))| (user.into(), password.into()))).collect(),
            public: unnamed.clone().filter(is_public).cloned().collect(),
            unsent: match has(&self.injected, None) {
                true => BTreeSet::new(),
                false => unnamed.cloned().collect(),
            },
        }
    }

    fn vault(&mut self) -> Arc<VaultSession> {
        let vault = self.table.vault.clone().or_else(|| self.reusable_vault());
        let vault = vault.unwrap_or_else(|| {
            let settings = &self.specs.vault;
            let needs = self.needs(settings.needs().into_iter());
            Arc::new(VaultSession::start(settings, needs, &self.table.leases))
        });
        self.table.vault.insert(vault).clone()
    }

    fn reusable_vault(&self) -> Option<Arc<VaultSession>> {
        let settings = &self.specs.vault;
        let same_need = (settings.needs().and_then(|it| self.specs.resolve(it)))
            .is_none_or(|(name, ..)| self.reused.contains(name));
        (self.old?.vault.clone()).filter(|vault| vault.settings == *settings && same_need)
    }

    fn needs<'a>(&self, names: impl Iterator<Item = &'a SecretName>) -> SourceDependencies {
        let entries = names.filter_map(|reference| {
            let (name, ..) = self.specs.resolve(reference)?;
            let entry: Arc<dyn Dependency> = self.table.entries.get(name)?.clone();
            Some((name.clone(), entry))
        });
        SourceDependencies(entries.collect())
    }
}
