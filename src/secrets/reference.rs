//! References to secrets, as `NAME` or `NAME.FIELD`, and the ways that a value travels between them.

use std::collections::BTreeSet;

use super::spec::{SecretName, SecretSpec, SecretSpecs, SourceSpec};

/// Finds the entry that a reference names, and its field. Names may hold dots, so the longest wins.
pub fn resolve<T>(reference: &str, find: impl Fn(&str) -> Option<T>) -> Option<(T, Option<&str>)> {
    let whole = find(reference).map(|entry| (entry, None));
    whole.or_else(|| {
        reference.rmatch_indices('.').find_map(|(dot, _)| {
            let (name, field) = (reference.get(..dot)?, reference.get(dot + 1..)?);
            Some((find(name)?, Some(field)))
        })
    })
}

impl SecretSpecs {
    /// The entry that a reference names, and its field.
    pub fn resolve<'a>(
        &self,
        reference: &'a str,
    ) -> Option<(&SecretName, &SecretSpec, Option<&'a str>)> {
        let ((name, spec), field) = resolve(reference, |name| self.secrets.get_key_value(name))?;
        Some((name, spec, field))
    }

    /// The entry that a reference names, and all that its value is derived from. A credential that
    /// only reads a value from a store is not among them.
    pub fn origins(&self, reference: &str) -> BTreeSet<&SecretName> {
        let mut found = BTreeSet::new();
        let mut pending = vec![reference];
        while let Some(reference) = pending.pop() {
            if let Some((name, spec, _)) = self.resolve(reference)
                && found.insert(name)
                && !matches!(
                    spec.source,
                    SourceSpec::Vault(_) | SourceSpec::SecretsManager(_)
                )
            {
                pending.extend(spec.needs.iter().map(|need| &**need));
            }
        }
        found
    }

    /// The URLs at which a source uses the secrets that it needs. `None` stands for a server that
    /// the policy does not name.
    pub fn servers<'a>(&'a self, source: &'a SourceSpec) -> Vec<Option<&'a str>> {
        match source {
            SourceSpec::Env(_) | SourceSpec::File(_) | SourceSpec::Command(_) => Vec::new(),
            SourceSpec::Vault(_) => vec![self.vault.address.as_deref()],
            SourceSpec::OAuth2(oauth2) => {
                let revocation = oauth2.revocation_url.as_deref().map(Some);
                Vec::from_iter([oauth2.token_url.as_deref()].into_iter().chain(revocation))
            }
            SourceSpec::Stored | SourceSpec::Supplied => Vec::new(),
            SourceSpec::Login(login) => {
                let others = [&login.device_url, &login.revocation_url].into_iter();
                let urls = others.filter(|url| url.is_some()).chain([&login.token_url]);
                urls.map(Option::as_deref).collect()
            }
            SourceSpec::GithubApp(app) => vec![Some(&app.api.url)],
            SourceSpec::Registry(registry) => vec![Some(&registry.realm.url)],
            SourceSpec::Aws(aws) if aws.assume_role.is_none() && aws.web_identity.is_none() => {
                Vec::new()
            }
            SourceSpec::Aws(aws) => vec![Some(&aws.sts.url)],
            SourceSpec::SecretsManager(manager) => vec![Some(&manager.endpoint.url)],
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_longest_name_wins_and_the_rest_is_the_field() {
        let find = |name: &str| ["a", "a.b", "tls"].into_iter().find(|it| *it == name);
        for (reference, expected) in [
            ("a.b", Some(("a.b", None))),
            ("a.b.Key", Some(("a.b", Some("Key")))),
            ("tls.ca.crt", Some(("tls", Some("ca.crt")))),
            ("b.a", None),
        ] {
            assert_eq!(super::resolve(reference, find), expected);
        }
    }
}
