//! What `login`, `logout`, `secret` and `check` share: the store, and a policy's secrets in it.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use super::flags::{NetworkFlags, PolicyFlags, StateFlags};
use super::{Outcome, runtime};
use crate::app::admin::AdminEndpointFile;
use crate::app::merge_rules;
use crate::common::text::printable;
use crate::config::Config;
use crate::sandbox::files::private_folder;
use crate::secrets::{
    LeaseStore, Revocation, SecretSignal, SecretUnset, StoreBinding, StoredEntry, StoredKind,
    StoredSecrets, sign_out,
};
use crate::store::{Store, StoreLocation};

#[derive(clap::Args)]
pub struct StoreFlags {
    /// The gateway's store: embedded, or a redis:// or rediss:// URL as `serve` takes it
    #[arg(long, env = "KEYSTILE_STORE", value_name = "URL")]
    #[arg(default_value = "embedded", hide_env_values = true)]
    pub store: StoreLocation,
    #[command(flatten)]
    pub state: StateFlags,
}

impl StoreFlags {
    /// Opens the store for `work`, and closes it afterwards.
    pub fn with_store<T>(
        &self,
        work: impl AsyncFnOnce(&Arc<LeaseStore>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let folder = self.state.dir()?;
        if !folder.is_dir() {
            private_folder(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        runtime::block_on(NonZeroUsize::MIN, async {
            let store = Store::open(&self.store, &folder).await?;
            store.enable_recovery(&folder, merge_rules(), None).await?;
            let done = work(&Arc::new(LeaseStore::new(store.clone(), &folder))).await;
            store.close().await;
            done
        })
    }

    /// The policy's secrets that lack a value, as far as that shows without a network. A policy can
    /// be checked without its store, so one that cannot be opened adds nothing.
    pub fn unset_secrets(&self, config: &Config) -> Vec<SecretUnset> {
        let bindings = Vec::from_iter(config.secrets.bindings());
        if bindings.is_empty() || matches!(self.store, StoreLocation::Redis(_)) {
            return Vec::new();
        }
        if !self.state.dir().is_ok_and(|folder| folder.is_dir()) {
            let bindings = bindings.into_iter();
            return (bindings.filter_map(StoredSecrets::unset_without_store)).collect();
        }
        let unset = self.with_store(async |store| {
            let mut unset = Vec::new();
            for binding in bindings {
                let error = StoredSecrets(store).read(binding).await.err();
                unset.extend(error.and_then(|error| error.downcast::<SecretUnset>().ok()));
            }
            Ok(unset)
        });
        unset.unwrap_or_default()
    }

    /// Gives running gateways the time to see a change, so that a script can rely on it.
    pub fn wait_for_gateways(&self) {
        let runs_here = (self.state.dir()).is_ok_and(|it| AdminEndpointFile::find(&it).is_some());
        if runs_here || matches!(self.store, StoreLocation::Redis(_)) {
            std::thread::sleep(SecretSignal::POLL * 2);
        }
    }
}

/// The name is not repeated in an error, since it may be a value that was typed in its place.
pub fn find_binding<'a>(
    config: &'a Config,
    name: &str,
    kinds: &[StoredKind],
) -> anyhow::Result<&'a StoreBinding> {
    let of_kind = || (config.secrets.bindings()).filter(|it| kinds.contains(&it.kind));
    if let Some(binding) = of_kind().find(|binding| *binding.name == *name) {
        return Ok(binding);
    }
    let source = match kinds {
        [StoredKind::Login] => "login: { mcp: URL }",
        _ => "stored: true",
    };
    if let Some(spec) = config.secrets.secrets.get(name) {
        let key = spec.source.policy_key();
        match &spec.binding {
            Some(other) => bail!("`{name}` is a `{key}` secret; see `{}`", other.command()),
            None => bail!(
                "the policy takes `{name}` from `{key}`; to keep it in the store, change that to \
                 `{name}: {{ {source} }}`"
            ),
        }
    }
    let names = Vec::from_iter(of_kind().map(|binding| &*binding.name));
    match names.is_empty() {
        true => bail!("the policy has no such secret; add `NAME: {{ {source} }}` to `secrets`"),
        false => bail!(
            "the policy has no such secret; name one of: {}",
            names.join(", ")
        ),
    }
}

/// Says what a new value will be bound to, before the user gives it.
pub fn announce_destinations(binding: &StoreBinding) -> anyhow::Result<()> {
    let name = &binding.name;
    ensure!(
        !binding.destinations.is_empty(),
        "a value is stored for the hosts that it is sent to, and this policy sends `{name}` \
         nowhere; first give a service `secret: {name}`"
    );
    eprintln!("`{name}` will be usable only for:");
    for destination in &binding.destinations {
        eprintln!("  {}", printable(destination));
    }
    Ok(())
}

/// The flags of `logout` and `secret remove`.
#[derive(clap::Args)]
pub struct Removal {
    /// The secret's name in the policy
    name: String,
    /// Remove the value with this id in `secret list`, whatever its policy
    #[arg(long, env = "KEYSTILE_ID", value_name = "ID")]
    id: Option<String>,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten, next_help_heading = "To revoke a login")]
    network: NetworkFlags,
}

impl Removal {
    pub fn run(&self, kinds: &[StoredKind]) -> anyhow::Result<Outcome> {
        let config = (self.id.is_none().then(|| self.policy.source().load())).transpose()?;
        let binding = (config.as_ref()).map(|config| find_binding(config, &self.name, kinds));
        let binding = binding
            .transpose()
            .context("without --id, the policy says which value to remove")?;
        let dialer = self.network.dialer()?;
        let outcome = self.store.with_store(async |store| {
            let stored = StoredSecrets(store);
            let Some(entry) = self.find(stored, binding, kinds).await? else {
                eprintln!("there is nothing to remove; see `keystile secret list`");
                return Ok(Outcome::No);
            };
            let name = printable(&entry.value.name);
            let policy = entry.value.policy.as_deref().map(printable);
            let of = policy.map_or(String::new(), |policy| format!(" of {policy}"));
            if entry.value.kind == StoredKind::Stored {
                stored.remove(&entry, binding).await?;
                println!("Removed `{name}`{of}.");
                return Ok(Outcome::Yes);
            }
            let revocation = sign_out(stored, &entry, binding, &dialer).await?;
            println!("Removed the login `{name}`{of}.");
            match revocation {
                Revocation::Revoked => println!("The server has revoked it."),
                Revocation::Unsupported => println!(
                    "The server has no revocation endpoint; end the grant in your account there."
                ),
                Revocation::Failed(error) => {
                    let why = printable(&format!("{error:#}"));
                    eprintln!("It was not revoked, so end the grant in your account there: {why}");
                    return Ok(Outcome::No);
                }
            }
            Ok(Outcome::Yes)
        })?;
        self.store.wait_for_gateways();
        Ok(outcome)
    }

    async fn find(
        &self,
        stored: StoredSecrets<'_>,
        binding: Option<&StoreBinding>,
        kinds: &[StoredKind],
    ) -> anyhow::Result<Option<StoredEntry>> {
        let Some(binding) = binding else {
            return Ok(stored.list().await?.into_iter().find(|entry| {
                Some(&entry.key) == self.id.as_ref()
                    && *entry.value.name == *self.name
                    && kinds.contains(&entry.value.kind)
            }));
        };
        match stored.find(binding).await {
            Err(error) if error.is::<SecretUnset>() => stored.own(binding).await,
            found => found.map(Some),
        }
    }
}
