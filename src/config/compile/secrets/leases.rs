//! Refuses a credential whose parts would come from different leases, and so never match.

use crate::secrets::{SecretSpec, SecretSpecs, SourceSpec, VaultPath};

/// Checks references that are sent together as one credential.
pub fn check_one_lease(specs: &SecretSpecs, parts: &[&str]) -> Result<(), String> {
    let entries = Vec::from_iter(parts.iter().filter_map(|part| specs.resolve(part)));
    for (position, (first, one, _)) in entries.iter().enumerate() {
        for (second, other, _) in entries.iter().skip(position + 1) {
            if first != second && are_separate_leases(one, other) {
                return Err(format!(
                    "`{first}` and `{second}` are fetched apart, so their values would not belong \
                     together; list the parts in the `fields` of one secret, and name each as \
                     `NAME.FIELD`"
                ));
            }
        }
    }
    Ok(())
}

fn are_separate_leases(one: &SecretSpec, other: &SecretSpec) -> bool {
    match (&one.source, &other.source) {
        (SourceSpec::Vault(one), SourceSpec::Vault(other)) => {
            let path = |read: &VaultPath| read.path.to_string().trim_matches('/').to_owned();
            path(one) == path(other) && one.data == other.data && is_dynamic(one)
        }
        (SourceSpec::Command(first), SourceSpec::Command(second)) => {
            (&first.program, &first.arguments) == (&second.program, &second.arguments)
                && !one.fields.is_empty()
                && !other.fields.is_empty()
        }
        _ => false,
    }
}

/// Only Vault knows a mount's engine, so this goes by the engines' paths, `MOUNT/creds/ROLE` and
/// `MOUNT/sts/ROLE`, outside the usual names of a KV mount. The fetch catches the rest.
fn is_dynamic(read: &VaultPath) -> bool {
    let path = read.path.to_string();
    let segments = Vec::from_iter(path.trim_matches('/').split('/'));
    let is_kv = |segment: &&str| {
        let mut words = segment.split(['-', '_']);
        words.any(|word| ["secret", "secrets", "kv", "kv1", "kv2", "data"].contains(&word))
    };
    read.data.is_some()
        || matches!(&segments[..], [mount @ .., "creds" | "sts", _]
            if !mount.is_empty() && !mount.iter().any(is_kv))
}
